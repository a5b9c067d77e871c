/*
 * Measures what beam and window give what recall, by walking with ever wider beams. The queries are
 * rows, and each walk avoids its own, since that row's edges would give the answer away.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/graph/build.h"

/* Recall varies most at small k, which gets many shallow searches. Large k gets a few deep ones. */
#define SHALLOW_KS 5
#define SHALLOW_QUERIES 2048
#define DEEP_QUERIES 256
#define MIN_QUERIES 32
#define MIN_BEAM 12
#define MIN_ROWS_PER_NEIGHBOUR 8
#define WINDOWS 32
/* A large segment is worth more measurements. The sum of a batch's beams grows with its rows. */
#define LARGE_ROWS 200000
#define BEAMS_PER_ROW 2
/* Where windows rule out interpolation, beams grow finely until this recall is safe. */
#define USUAL_RECALL 0.98F
#define FINE_STEP 1.2
#define COARSE_STEP 1.5
/* Of the queries like the rows, this share will stretch. */
#define STRETCHING_SHARE 0.6

/* Fills rows [first_k, end_k) of the settings. */
typedef struct Trial {
    const AnnGraphBuild *build;
    AnnGraph graph;
    AnnWalk walk;
    AnnTruth truth;
    size_t first_k;
    size_t end_k;
    /* The beam before this one, and its recall with a window of k. */
    uint32_t last_beam;
    double last_recalls[ANN_CALIBRATED_KS];
    float *best_recalls;
    float margins[ANN_CALIBRATED_KS];
    float last_margins[ANN_CALIBRATED_KS];
} Trial;

static void search_piece(AnnQueue *queue, const void *context, const AnnBatch *piece, size_t first)
{
    const Trial *trial = context;
    AnnWalk walk = trial->walk;

    walk.avoided = trial->build->sample.held_out + first;
    queue->device->graph_search(queue, &trial->graph, &walk, piece);
}

/* From how far the beam reached past each k. */
static void measure_margins(Trial *trial, const AnnBatch *batch)
{
    size_t count = ANN_MIN(batch->n_queries, ANN_MARGIN_QUERIES);
    float margins[ANN_MARGIN_QUERIES];

    memcpy(trial->last_margins, trial->margins, sizeof(trial->margins));
    for (size_t i = trial->first_k; i < trial->end_k && ann_calibrated_ks[i] <= batch->k; i++) {
        for (size_t q = 0; q < count; q++) {
            const AnnHit *hits = batch->hits + q * batch->k;

            margins[q] = ann_margin_between(batch->score, hits[ann_calibrated_ks[i] - 1].key,
                                            hits[batch->k - 1].key, trial->truth.norms[q]);
        }
        trial->margins[i] = ann_choose_margin(margins, count, STRETCHING_SHARE);
    }
}

static void remove_twins(AnnHit *hits, size_t n_hits, const AnnTwins *twins)
{
    size_t count = 0;

    for (size_t i = 0; i < n_hits; i++)
        if (!ann_is_twin(twins, hits[i].row))
            hits[count++] = hits[i];
    while (count < n_hits)
        hits[count++].row = ANN_NO_ROW;
}

/* Sets each hit's key to its row's true score, or to infinity if that is no known neighbour. */
static void judge_hits(AnnHit *hits, size_t n_hits, const AnnNeighbour *neighbours, size_t count)
{
    uint16_t table[4096]; /* one more than a neighbour's number */
    size_t mask = count < 64 ? 255 : 4095;

    memset(table, 0, (mask + 1) * sizeof(table[0]));
    for (size_t i = 0; i < count; i++) {
        size_t slot = neighbours[i].row * 0x9E3779B1U >> 20 & mask;

        while (table[slot])
            slot = (slot + 1) & mask;
        table[slot] = (uint16_t)(i + 1);
    }
    for (AnnHit *hit = hits; hit < hits + n_hits; hit++) {
        size_t slot = hit->row * 0x9E3779B1U >> 20 & mask;

        while (table[slot] && neighbours[table[slot] - 1].row != hit->row)
            slot = (slot + 1) & mask;
        hit->key = table[slot] ? neighbours[table[slot] - 1].score : INFINITY;
    }
}

/* In rows scored. A candidate costs a look at its tuple, and an estimated one its vector too. */
static double cost(const Trial *trial, AnnSetting setting)
{
    double candidate_cost = ann_encoding_is_coarse(trial->graph.flat.encoding) ? 100 : 10;

    return 0.5 * trial->graph.degree * setting.breadth + candidate_cost * setting.window;
}

typedef struct Tally {
    uint32_t windows[WINDOWS];
    /* Over queries, of the neighbours found within each window. */
    double sums[WINDOWS];
    double squares[WINDOWS];
    size_t n_queries;
} Tally;

static void add_query(Tally *tally, const AnnHit *hits, float kth_score, uint32_t k)
{
    uint32_t found = 0;

    for (size_t w = 0, i = 0; w < WINDOWS; w++) {
        for (; i < tally->windows[w] && found < k; i++)
            found += hits[i].key <= kth_score;
        tally->sums[w] += found;
        tally->squares[w] += (double)found * found;
    }
    tally->n_queries++;
}

static void add_if_telling(Tally *tally, const AnnTruth *truth, size_t query, const AnnHit *hits,
                           uint32_t k)
{
    const AnnNeighbour *neighbours = ann_truth_neighbours(truth, query);
    float kth_score = fminf(neighbours[k - 1].score, truth->blurs[query].horizon);
    bool misses = false;

    /* Where ties go on beyond the neighbours known, right answers cannot be told from wrong. */
    if (neighbours[k - 1].score == neighbours[truth->n_neighbours - 1].score)
        return;
    for (size_t i = 0; i < k; i++)
        misses |= hits[i].key > kth_score;
    /* A walk that had its twins' help proves nothing by succeeding. */
    if (misses || !truth->twins[query].is_unfit)
        add_query(tally, hits, kth_score, k);
}

/* Whether so many queries could show a recall that is still missing, with a few misses to spare. */
static bool can_prove_more(const AnnSetting *settings, size_t n_queries, uint32_t k)
{
    double n = (double)n_queries;
    double best = ann_safe_recall(n * k, n * k * k, n_queries, k);

    for (size_t r = 0; r < ANN_CALIBRATED_RECALLS; r++)
        if (settings[r].breadth == 0)
            return 1 - ann_calibrated_recalls[r] >= 2 * (1 - best);
    return false;
}

/* Between two beams, the share of rows missed falls about as a power of the beam. */
static AnnSetting narrow_beam(const Trial *trial, size_t k_number, AnnSetting setting,
                              double recall, double target)
{
    double last_recall = trial->last_recalls[k_number];
    double last_margin = trial->last_margins[k_number];

    if (setting.window != ann_calibrated_ks[k_number] || last_recall <= 0 || last_recall >= target)
        return setting;

    double share = log((1 - last_recall) / (1 - target)) / log((1 - last_recall) / (1 - recall));
    double beam = trial->last_beam * pow((double)setting.breadth / trial->last_beam, share);

    return (AnnSetting){(uint32_t)ceil(beam), setting.window,
                        (float)(last_margin + share * (setting.margin - last_margin))};
}

static void offer_setting(const Trial *trial, size_t k_number, AnnSetting setting, double recall)
{
    AnnSetting *settings = trial->build->segment->info.calibration.settings[k_number];

    for (size_t r = 0; r < ANN_CALIBRATED_RECALLS && ann_calibrated_recalls[r] <= recall; r++) {
        AnnSetting narrowed =
            narrow_beam(trial, k_number, setting, recall, ann_calibrated_recalls[r]);

        if (settings[r].breadth == 0 || cost(trial, narrowed) < cost(trial, settings[r]))
            settings[r] = narrowed;
    }
}

/* Returns whether a wider beam could still do better. */
static bool choose_settings(Trial *trial, const AnnBatch *batch, size_t k_number)
{
    uint32_t k = ann_calibrated_ks[k_number];
    const AnnSetting *settings = trial->build->segment->info.calibration.settings[k_number];
    Tally tally = {};
    double missed = 0;

    if (batch->k < k)
        return true;
    ann_fill_ladder(tally.windows, WINDOWS, k, batch->k);
    for (size_t q = 0; q < batch->n_queries; q++)
        add_if_telling(&tally, &trial->truth, q, batch->hits + q * batch->k, k);
    for (size_t w = 0; w < WINDOWS && tally.n_queries > 0; w++) {
        AnnSetting setting = {trial->walk.beam, tally.windows[w], trial->margins[k_number]};
        double recall = ann_safe_recall(tally.sums[w], tally.squares[w], tally.n_queries, k);

        offer_setting(trial, k_number, setting, recall);
        if (w == 0)
            trial->last_recalls[k_number] = recall;
        missed = (double)k * (double)tally.n_queries - tally.sums[w];
        trial->best_recalls[k_number] = fmaxf(trial->best_recalls[k_number],
                                              (float)(tally.sums[w] / k / (double)tally.n_queries));
    }
    return missed > 0 && can_prove_more(settings, tally.n_queries, k);
}

static bool try_beam(Trial *trial, uint32_t beam)
{
    const AnnSample *sample = &trial->build->sample;
    ANN_SCOPED AnnScope scope = {.queue = sample->queue};
    AnnTruth truth = trial->truth;
    size_t affordable = (size_t)sample->n_rows * BEAMS_PER_ROW / beam;
    bool can_improve = false;

    truth.n_queries = (uint32_t)ANN_MIN(truth.n_queries, ANN_MAX(affordable, MIN_QUERIES));
    trial->walk = ann_graph_walk(beam, 0, trial->graph.degree);

    AnnBatch batch = ann_sample_batch(&scope, sample, truth.queries, truth.n_queries, beam);

    batch.estimates = ann_encoding_is_coarse(trial->graph.flat.encoding);
    if (ann_sample_search(sample, search_piece, trial, &batch))
        return false;
    measure_margins(trial, &batch);
#pragma omp parallel for schedule(dynamic, 8) if (batch.n_queries * beam >= 16 * ANN_PARALLEL_ROWS)
    for (size_t q = 0; q < batch.n_queries; q++) {
        if (truth.twins[q].is_unfit)
            remove_twins(batch.hits + q * beam, beam, &truth.twins[q]);
        judge_hits(batch.hits + q * beam, beam, ann_truth_neighbours(&truth, q),
                   truth.n_neighbours);
    }
    for (size_t i = trial->first_k; i < trial->end_k; i++)
        can_improve |= choose_settings(trial, &batch, i);
    trial->last_beam = beam;
    return can_improve;
}

static bool has_usual_settings(const Trial *trial)
{
    const AnnCalibration *calibration = &trial->build->segment->info.calibration;

    for (size_t i = trial->first_k; i < trial->end_k; i++)
        for (size_t r = 0; ann_calibrated_recalls[r] <= USUAL_RECALL; r++)
            if (calibration->settings[i][r].breadth == 0)
                return false;
    return true;
}

/* The widest beams cost the most, so none is tried that is less than half a step from the last. */
static uint32_t widen_beam(uint32_t beam, double step, uint32_t max_beam)
{
    return beam * step * sqrt(step) < max_beam ? (uint32_t)ceil(beam * step) : max_beam;
}

static void run_trial(const AnnGraphBuild *build, AnnTruth truth, size_t first_k, size_t end_k,
                      double step, float *best_recalls)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    Trial trial = {build, .truth = truth, .first_k = first_k, .end_k = end_k,
                   .best_recalls = best_recalls};
    uint32_t max_beam = ann_graph_max_beam(build->sample.n_rows);
    uint32_t beam = ANN_MAX(ann_calibrated_ks[first_k], MIN_BEAM);

    if (ann_truth_find(&scope, &build->sample, &build->precise, ann_calibrated_ks[end_k - 1],
                       &trial.truth))
        return;
    trial.graph = ann_graph_gate_twins(&scope, build, &trial.truth);
    while (try_beam(&trial, beam) && beam < max_beam)
        beam = widen_beam(beam, has_usual_settings(&trial) ? COARSE_STEP : step, max_beam);
}

AnnStatus ann_graph_calibrate(const AnnGraphBuild *build)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    AnnCalibration *calibration = &build->segment->info.calibration;
    uint32_t n_rows = build->sample.n_rows;
    bool is_large = n_rows >= LARGE_ROWS;
    uint32_t n_shallow = ANN_MIN(n_rows / 4, SHALLOW_QUERIES / (is_large ? 1 : 2));
    uint32_t n_deep = DEEP_QUERIES / (is_large ? 1 : 4);
    const float *queries = ann_sample_queries(&scope, &build->sample, n_shallow);
    float best_recalls[ANN_CALIBRATED_KS] = {};

    calibration->n_ks = ANN_CALIBRATED_KS;
    while (ann_calibrated_ks[calibration->n_ks - 1] * MIN_ROWS_PER_NEIGHBOUR > n_rows)
        calibration->n_ks--;
    run_trial(build, (AnnTruth){.queries = queries, .n_queries = n_shallow}, 0, SHALLOW_KS,
              is_large && ann_encoding_is_coarse(build->shape->encoding) ? FINE_STEP : COARSE_STEP,
              best_recalls);
    run_trial(build, (AnnTruth){.queries = queries, .n_queries = n_deep}, SHALLOW_KS,
              calibration->n_ks, COARSE_STEP, best_recalls);
    ann_calibration_fill_gaps(calibration, best_recalls);
    return build->queue->error.status;
}
