/* Finds how deep a search must go, in lists and in candidates, to meet each true neighbour. */
#include <stdlib.h>
#include <string.h>

#include "engine/ivfpq/trial.h"

/* The share of neighbours whose lists are not worth probing: well below any calibrated miss. */
#define UNPROBED_SHARE 2e-4
/* Of the queries like the rows, this share will stretch. */
#define STRETCHING_SHARE 0.25
#define TABLE_BITS 12
#define TABLE_SLOTS (1 << TABLE_BITS)
/* In place of a neighbour's number. */
#define TWIN UINT32_MAX

static_assert(TABLE_SLOTS >= 2 * (ANN_TRIAL_MAX_NEIGHBOURS + ANN_MAX_TWINS),
              "lookups need free slots");

/* A small map between 32-bit numbers. */
typedef struct Table {
    uint32_t keys[TABLE_SLOTS];
    uint32_t values[TABLE_SLOTS];
} Table;

static void clear_table(Table *table)
{
    memset(table->keys, 0xFF, sizeof(table->keys));
}

/* The key's slot, or the free one where it belongs, whose key is ANN_NO_ROW. */
static size_t find_slot(const Table *table, uint32_t key)
{
    size_t slot = key * 0x9E3779B1U >> (32 - TABLE_BITS);

    while (table->keys[slot] != key && table->keys[slot] != ANN_NO_ROW)
        slot = (slot + 1) % TABLE_SLOTS;
    return slot;
}

static uint32_t rank_list(const float *scores, uint32_t n_lists, uint32_t list)
{
    uint32_t rank = 0;

    for (size_t i = 0; i < list; i++)
        rank += scores[i] <= scores[list];
    for (size_t i = list; i < n_lists; i++)
        rank += scores[i] < scores[list];
    return rank;
}

/* Turns the query's products with the centroids into scores. norms2 is NULL under inner product. */
static void rank_query_lists(const AnnPqBuild *build, const AnnTrial *trial, size_t query,
                             float *scores, const float *norms2)
{
    AnnNeighbour *neighbours = ann_truth_neighbours(&trial->truth, query);
    uint32_t n_lists = build->shape->n_lists;
    float norm = trial->truth.norms[query];
    Table ranks;

    clear_table(&ranks);
    for (size_t list = 0; list < n_lists; list++)
        scores[list] = norms2 ? norm * norm + norms2[list] - 2 * scores[list] : -scores[list];
    for (size_t i = 0; i < trial->truth.n_neighbours; i++) {
        uint32_t list = build->lists[neighbours[i].row];
        size_t slot = find_slot(&ranks, list);

        if (ranks.keys[slot] != list) {
            ranks.keys[slot] = list;
            ranks.values[slot] = rank_list(scores, n_lists, list);
        }
        neighbours[i].probe_rank = ranks.values[slot];
    }
}

/* Sorts some queries' scores. */
static void measure_margins(const AnnPqBuild *build, const AnnTrial *trial, float *scores)
{
    size_t n_lists = build->shape->n_lists;
    size_t count = ANN_MIN(trial->truth.n_queries, ANN_MARGIN_QUERIES);

#pragma omp parallel for
    for (size_t q = 0; q < count; q++)
        ann_sort_floats(scores + q * n_lists, n_lists);
#pragma omp parallel for
    for (size_t rank = 0; rank < n_lists; rank++) {
        float margins[ANN_MARGIN_QUERIES];

        for (size_t q = 0; q < count; q++)
            margins[q] = ann_margin_between(ann_frame_score(build->frame), scores[q * n_lists],
                                            scores[q * n_lists + rank], trial->truth.norms[q]);
        trial->margins[rank] = ann_choose_margin(margins, count, STRETCHING_SHARE);
    }
}

static AnnStatus rank_lists(const AnnPqBuild *build, const AnnTrial *trial)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t dims = build->dims;
    size_t n_lists = build->shape->n_lists;
    size_t score_bytes = sizeof(float) * trial->truth.n_queries * n_lists;
    AnnRows centroids = ann_rows(ann_ivfpq_centroids(build), dims, nullptr);
    const float *queries = ann_scope_upload(&scope, trial->truth.queries,
                                            sizeof(float) * trial->truth.n_queries * dims);
    float *scores = ann_scope_device(&scope, score_bytes);
    float *norms2 = nullptr;

    queue->device->products(queue, ann_rows(scores, n_lists, nullptr),
                            ann_rows(queries, dims, nullptr), trial->truth.n_queries, centroids,
                            n_lists, dims);
    if (ann_frame_score(build->frame) == ANN_SCORE_L2) {
        norms2 = ann_scope_device(&scope, sizeof(float) * n_lists);
        queue->device->norms(queue, norms2, centroids, n_lists, dims);
        norms2 = ann_scope_download(&scope, norms2, sizeof(float) * n_lists);
    }
    scores = ann_scope_download(&scope, scores, score_bytes);
    if (!scores)
        return queue->error.status;

#pragma omp parallel for schedule(dynamic, 8)
    for (size_t q = 0; q < trial->truth.n_queries; q++)
        rank_query_lists(build, trial, q, scores + q * n_lists, norms2);
    if (trial->fills_margins)
        measure_margins(build, trial, scores);
    return ANN_OK;
}

static AnnStatus choose_max_probes(const AnnPqBuild *build, AnnTrial *trial)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    size_t total = (size_t)trial->truth.n_queries * trial->truth.n_neighbours;
    size_t allowed = (size_t)((double)total * UNPROBED_SHARE);
    uint32_t n_probes = build->shape->n_lists;
    uint32_t *counts = ann_scope_host(&scope, sizeof(uint32_t) * n_probes);

    if (!counts)
        return build->queue->error.status;
    memset(counts, 0, sizeof(uint32_t) * n_probes);
    for (size_t i = 0; i < total; i++)
        counts[trial->truth.neighbours[i].probe_rank]++;
    while (n_probes > 1 && counts[n_probes - 1] <= allowed)
        allowed -= counts[--n_probes];
    trial->max_probes = n_probes;
    return ANN_OK;
}

static int compare_neighbours(const void *left, const void *right)
{
    const AnnNeighbour *a = left;
    const AnnNeighbour *b = right;

    if (a->score != b->score)
        return a->score < b->score ? -1 : 1;
    return (a->estimate_rank > b->estimate_rank) - (a->estimate_rank < b->estimate_rank);
}

static void put(Table *table, uint32_t key, uint32_t value)
{
    size_t slot = find_slot(table, key);

    table->keys[slot] = key;
    table->values[slot] = value;
}

static void rank_estimates(const AnnTrial *trial, size_t query, const AnnHit *hits, size_t n_hits,
                           const uint32_t *positions)
{
    AnnNeighbour *neighbours = ann_truth_neighbours(&trial->truth, query);
    const AnnTwins *twins = &trial->truth.twins[query];
    uint32_t rank = 0;
    Table numbers;

    clear_table(&numbers);
    for (uint32_t i = 0; i < trial->truth.n_neighbours; i++) {
        put(&numbers, positions[neighbours[i].row], i);
        neighbours[i].estimate_rank = trial->max_window;
    }
    for (size_t i = 0; i < twins->count; i++)
        put(&numbers, positions[twins->rows[i]], TWIN);
    for (size_t i = 0; i < n_hits && rank < trial->max_window && hits[i].row != ANN_NO_ROW; i++) {
        size_t slot = find_slot(&numbers, hits[i].row);

        if (numbers.keys[slot] != hits[i].row)
            rank++;
        else if (numbers.values[slot] != TWIN)
            neighbours[numbers.values[slot]].estimate_rank = rank++;
    }
    /* Among rows that tie, whichever the search finds first are right answers. */
    qsort(neighbours, trial->truth.n_neighbours, sizeof(AnnNeighbour), compare_neighbours);
}

typedef struct PqSearch {
    AnnIvfPq index;
    AnnProbe probe;
} PqSearch;

static void search_piece(AnnQueue *queue, const void *context, const AnnBatch *piece, size_t)
{
    const PqSearch *search = context;

    queue->device->pq_search(queue, &search->index, &search->probe, piece);
}

AnnBatch ann_trial_search(AnnScope *scope, const AnnPqBuild *build, const AnnTrial *trial,
                          AnnProbe probe, uint32_t k)
{
    AnnSample sample = ann_trial_sample(build);
    AnnBatch batch =
        ann_sample_batch(scope, &sample, trial->truth.queries, trial->truth.n_queries, k);
    PqSearch search = {ann_segment_ivfpq(build->segment), probe};

    ann_sample_search(&sample, search_piece, &search, &batch);
    return batch;
}

/* With fewer probes than max_probes a row's rank can only improve, so these ranks are safe. */
AnnStatus ann_trial_rank_neighbours(const AnnPqBuild *build, const uint32_t *positions,
                                    AnnTrial *trial)
{
    if (rank_lists(build, trial) || choose_max_probes(build, trial))
        return build->queue->error.status;

    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    AnnProbe probe = {.n_probes = trial->max_probes,
                      .lut_dtype = build->segment->info.calibration.lut_dtype};
    AnnBatch batch = ann_trial_search(&scope, build, trial, probe, trial->max_window + 1);

    if (build->queue->error.status)
        return build->queue->error.status;

#pragma omp parallel for schedule(dynamic, 8)
    for (size_t q = 0; q < trial->truth.n_queries; q++)
        rank_estimates(trial, q, batch.hits + q * batch.k, batch.k, positions);
    return ANN_OK;
}
