#include "engine/support/truth.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

/* Neighbours beyond the largest k, so that those that tie with the last are seen. */
#define SPARE_NEIGHBOURS 20
/* Those, twins, and neighbours that their bounds put out of order. */
#define SPARE_HITS (SPARE_NEIGHBOURS + ANN_MAX_TWINS + 8)
/* Twins are within this share of the next row's score, both counted from the query's own. */
#define TWIN_SHARE 0.7F
/* How many hits to take where halves cannot tell the nearest apart. */
#define BLURRED_HITS 2048
#define RESCORE_BYTES ((size_t)8 << 20)
/* Bounds tie when they differ by this share of their slack, which is about float32's rounding. */
#define TIE_SHARE 0x1p-10F

static void search_flat(AnnQueue *queue, const void *flat, const AnnBatch *piece, size_t)
{
    queue->device->flat_search(queue, flat, piece);
}

static float midpoint(AnnHit hit)
{
    return hit.key + hit.slack / 2;
}

/* As in few dimensions or tight clusters, where neighbours are very close for their norms. */
static bool is_blurred(const AnnBatch *batch)
{
    size_t count = 0;

    for (size_t q = 0; q < batch->n_queries; q++) {
        const AnnHit *hits = batch->hits + q * batch->k;

        count += hits[1].slack > (midpoint(hits[batch->k - 1]) - midpoint(hits[1])) / 2;
    }
    return count > batch->n_queries / 4;
}

/* |q + sign * y|^2 for each hit y of each query q, from the float32 rows, on the host. */
static const float *measure_pairs(AnnScope *scope, const AnnSample *sample, const AnnBatch *batch,
                                  float sign)
{
    AnnQueue *queue = sample->queue;
    ANN_SCOPED AnnScope inner = {.queue = queue};
    uint32_t dims = sample->frame->dims;
    size_t row_bytes = sizeof(float) * dims;
    size_t total = (size_t)batch->n_queries * batch->k;
    size_t step = ANN_MIN(RESCORE_BYTES / row_bytes, total);
    uint32_t *pairs = ann_scope_host(&inner, sizeof(uint32_t) * 2 * total);

    for (size_t i = 0; pairs && i < total; i++) {
        pairs[i] = (uint32_t)(i / batch->k);
        pairs[total + i] = batch->hits[i].row;
    }

    const uint32_t *index = ann_scope_upload(&inner, pairs, sizeof(uint32_t) * 2 * total);
    const float *queries = ann_scope_upload(&inner, batch->queries, batch->n_queries * row_bytes);
    AnnRows sums = ann_rows(ann_scope_device(&inner, step * row_bytes), dims, nullptr);
    float *norms2 = ann_scope_device(&inner, sizeof(float) * total);

    for (size_t first = 0; first < total && !ann_poll(queue, sample->cancelled); first += step) {
        size_t count = ANN_MIN(step, total - first);

        queue->device->combine(queue, sums, ann_rows(queries, dims, index + first), 1,
                               ann_rows(sample->rows, dims, index + total + first), sign, count,
                               dims);
        queue->device->norms(queue, norms2 + first, sums, count, dims);
    }
    return ann_scope_download(scope, norms2, sizeof(float) * total);
}

static int compare_hits(const void *left, const void *right)
{
    const AnnHit *a = left;
    const AnnHit *b = right;

    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->row > b->row) - (a->row < b->row);
}

static void sort_hits(const AnnBatch *batch)
{
#pragma omp parallel for schedule(dynamic, 8)
    for (size_t q = 0; q < batch->n_queries; q++)
        qsort(batch->hits + q * batch->k, batch->k, sizeof(AnnHit), compare_hits);
}

static bool has_products(AnnScore score)
{
    return score == ANN_SCORE_L2 || score == ANN_SCORE_DOT;
}

/*
 * Makes each key a score, and each slack the gap within which scores tie, and sorts. Products of
 * halves can misplace a query's very nearest rows, and searches would then be judged by their own
 * mistakes.
 */
static AnnStatus settle_hits(const AnnSample *sample, const AnnBatch *batch)
{
    ANN_SCOPED AnnScope scope = {.queue = sample->queue};
    const float *apart =
        has_products(batch->score) ? measure_pairs(&scope, sample, batch, -1) : nullptr;
    const float *joined =
        batch->score == ANN_SCORE_DOT ? measure_pairs(&scope, sample, batch, 1) : nullptr;

    for (size_t i = 0; i < (size_t)batch->n_queries * batch->k; i++) {
        AnnHit *hit = &batch->hits[i];
        float rounding = apart && joined ? (apart[i] + joined[i]) * FLT_EPSILON / 4 : 0;

        /* Between vectors of very unlike lengths, the bounds are the more precise. */
        if (apart && rounding <= hit->slack)
            *hit = (AnnHit){joined ? (apart[i] - joined[i]) / 4 : apart[i], rounding, hit->row};
        else
            *hit = (AnnHit){midpoint(*hit), hit->slack * TIE_SHARE, hit->row};
    }
    sort_hits(batch);
    return sample->queue->error.status;
}

/* A high inner product does not make a row a twin, so those hits are scored again by L2. */
static AnnBatch order_by_distance(AnnScope *scope, const AnnSample *sample, AnnBatch batch)
{
    size_t bytes = sizeof(AnnHit) * batch.n_queries * batch.k;
    const AnnHit *hits = batch.hits;

    if (batch.score != ANN_SCORE_DOT)
        return batch;
    batch.score = ANN_SCORE_L2;
    batch.queries = ann_sample_rows(scope, sample, sample->held_out, batch.n_queries);
    if ((batch.hits = ann_scope_host(scope, bytes))) {
        memcpy(batch.hits, hits, bytes);
        settle_hits(sample, &batch);
    }
    return batch;
}

static void find_twins(AnnTwins *twins, const AnnHit *hits, uint32_t own_row)
{
    size_t n_close = 0;
    bool has_own = false;

    *twins = (AnnTwins){.count = 1, .rows = {own_row}};
    for (size_t i = 0; i < ANN_MAX_TWINS; i++) {
        has_own |= hits[i].row == own_row;
        if (has_own && hits[i].key - hits[0].key + hits[i].slack <
                           TWIN_SHARE * (hits[i + 1].key - hits[0].key))
            n_close = i + 1;
    }
    for (size_t i = 0; i < n_close; i++)
        if (hits[i].row != own_row)
            twins->rows[twins->count++] = hits[i].row;
    twins->gap = hits[n_close].key - hits[0].key;
    twins->is_unfit = hits[ANN_MAX_TWINS].key - hits[0].key <= hits[0].slack;
}

static void keep_nearest(const AnnTruth *truth, size_t query, const AnnHit *hits)
{
    AnnNeighbour *neighbours = ann_truth_neighbours(truth, query);

    for (size_t count = 0; count < truth->n_neighbours; hits++) {
        float score = hits->key;

        if (ann_is_twin(&truth->twins[query], hits->row))
            continue;
        if (count > 0 && score - neighbours[count - 1].score <= hits->slack)
            score = neighbours[count - 1].score;
        neighbours[count++] = (AnnNeighbour){.score = score, .row = hits->row};
    }
}

AnnStatus ann_truth_find(AnnScope *scope, const AnnSample *sample, const AnnFlat *flat, uint32_t k,
                         AnnTruth *truth)
{
    AnnQueue *queue = sample->queue;
    ANN_SCOPED AnnScope inner = {.queue = queue};
    AnnBatch batch =
        ann_sample_batch(&inner, sample, truth->queries, truth->n_queries, k + k / 8 + SPARE_HITS);

    truth->n_neighbours = k + SPARE_NEIGHBOURS;
    truth->neighbours =
        ann_scope_host(scope, sizeof(AnnNeighbour) * truth->n_queries * truth->n_neighbours);
    truth->twins = ann_scope_host(scope, sizeof(AnnTwins) * truth->n_queries);
    truth->blurs = ann_scope_host(scope, sizeof(AnnBlur) * truth->n_queries);
    truth->norms = ann_scope_host(scope, sizeof(float) * truth->n_queries);
    if (ann_sample_search(sample, search_flat, flat, &batch))
        return queue->error.status;
    if (has_products(batch.score) && is_blurred(&batch)) {
        batch = ann_sample_batch(&inner, sample, truth->queries, truth->n_queries,
                                 ANN_MIN(BLURRED_HITS, sample->n_rows));
        ann_sample_search(sample, search_flat, flat, &batch);
    }
    for (size_t q = 0; q < truth->n_queries && !queue->error.status; q++) {
        const AnnHit *hits = batch.hits + q * batch.k;

        truth->blurs[q] = (AnnBlur){hits[0].slack, hits[batch.k - 1].key};
        truth->norms[q] =
            (float)ann_frame_norm(sample->frame, truth->queries + q * sample->frame->dims);
    }
    if (queue->error.status || settle_hits(sample, &batch))
        return queue->error.status;

    AnnBatch close = order_by_distance(&inner, sample, batch);

    for (size_t q = 0; q < truth->n_queries && !queue->error.status; q++) {
        find_twins(&truth->twins[q], close.hits + q * batch.k, sample->held_out[q]);
        keep_nearest(truth, q, batch.hits + q * batch.k);
    }
    return queue->error.status;
}
