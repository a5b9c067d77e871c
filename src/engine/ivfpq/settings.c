/* Tallies a trial's recall on a grid of probes and windows, and picks the cheapest cells. */
#include <string.h>

#include "engine/ivfpq/trial.h"

#define RUNGS 48

typedef struct Grid {
    uint32_t probes[RUNGS];
    uint32_t windows[RUNGS];
    /* Over queries, of the neighbours found with each pair. */
    double sums[RUNGS][RUNGS];
    double squares[RUNGS][RUNGS];
    size_t n_queries;
} Grid;

/* The first rung that includes this rank, or RUNGS. */
static size_t find_rung(const uint32_t *ladder, uint32_t rank)
{
    uint32_t rung = 0;

    for (size_t i = 0; i < RUNGS; i++)
        rung += ladder[i] <= rank;
    return rung;
}

static void add_query(Grid *grid, const AnnNeighbour *neighbours, uint32_t k)
{
    int32_t first_found[RUNGS + 1][RUNGS + 1] = {};
    int32_t found[RUNGS] = {};

    for (size_t i = 0; i < k; i++)
        first_found[find_rung(grid->windows, neighbours[i].estimate_rank)]
                   [find_rung(grid->probes, neighbours[i].probe_rank)]++;
    for (size_t w = 0; w < RUNGS; w++) {
        int32_t running = 0;

        for (size_t p = 0; p < RUNGS; p++) {
            running += first_found[w][p];
            found[p] += running;
        }
        for (size_t p = 0; p < RUNGS; p++) {
            grid->sums[w][p] += found[p];
            grid->squares[w][p] += (double)found[p] * found[p];
        }
    }
    grid->n_queries++;
}

/*
 * In table lookups. Reading a candidate from the heap takes 2 microseconds, or 15 for a wide one,
 * in which a core or its share of a GPU does some 20,000 lookups each.
 */
static double cost(const AnnPqBuild *build, AnnSetting setting)
{
    double list_cost = (double)build->n_rows / build->shape->n_lists * (build->shape->pq_dim + 16);
    double candidate_cost = 40000 + 250.0 * build->dims;

    /* Each list then has tables of its own to fill. */
    if (build->shape->codebook_kind == ANN_CODEBOOK_CLUSTER)
        list_cost += build->rot_dim << build->shape->pq_bits;
    return setting.breadth * list_cost + setting.window * candidate_cost;
}

float ann_trial_choose_settings(const AnnPqBuild *build, const AnnTrial *trial, uint32_t k,
                                AnnSetting *settings)
{
    Grid grid = {};

    ann_fill_ladder(grid.probes, RUNGS, 1, trial->max_probes);
    ann_fill_ladder(grid.windows, RUNGS, k, trial->max_window);
    for (size_t q = 0; q < trial->truth.n_queries; q++) {
        const AnnNeighbour *neighbours = ann_truth_neighbours(&trial->truth, q);

        /* A query whose neighbours all tie cannot miss, and would flatter the others. */
        if (!trial->truth.twins[q].is_unfit &&
            neighbours[0].score != neighbours[trial->truth.n_neighbours - 1].score)
            add_query(&grid, neighbours, k);
    }

    memset(settings, 0, sizeof(AnnSetting) * ANN_CALIBRATED_RECALLS);
    for (size_t cell = 0; grid.n_queries > 0 && cell < (size_t)RUNGS * RUNGS; cell++) {
        size_t w = cell / RUNGS;
        size_t p = cell % RUNGS;
        AnnSetting setting = {grid.probes[p], grid.windows[w], trial->margins[grid.probes[p] - 1]};
        double recall = ann_safe_recall(grid.sums[w][p], grid.squares[w][p], grid.n_queries, k);

        for (size_t r = 0; r < ANN_CALIBRATED_RECALLS && ann_calibrated_recalls[r] <= recall; r++)
            if (settings[r].breadth == 0 || cost(build, setting) < cost(build, settings[r]))
                settings[r] = setting;
    }
    return (float)(grid.sums[RUNGS - 1][RUNGS - 1] / k / (double)ANN_MAX(grid.n_queries, 1));
}
