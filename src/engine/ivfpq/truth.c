/* Finds the true neighbours of a trial's queries. */
#include <stdlib.h>

#include "engine/ivfpq/trial.h"

/* For the query's own row, and for neighbours that their bounds put out of order. */
#define SPARE_HITS 9
/* How many hits to score again where halves cannot tell the nearest apart. */
#define BLURRED_HITS 2048
#define RESCORE_BYTES ((size_t)64 << 20)
/* Scores tie when they differ by this share of their slack, which is about float32's rounding. */
#define TIE_SHARE 0x1p-10F
/* Elements compared between checks for cancellation, on a CPU. */
#define WORK_PER_STEP ((size_t)1 << 35)

AnnStatus ann_trial_search(const AnnPqBuild *build, const AnnFlat *flat, const AnnProbe *probe,
                           const AnnBatch *batch)
{
    AnnQueue *queue = build->queue;
    AnnIvfPq index = ann_segment_ivfpq(build->segment);
    size_t step = queue->device->is_gpu
                      ? batch->n_queries
                      : ANN_MAX(WORK_PER_STEP / build->n_rows / build->dims, (size_t)256);

    for (size_t first = 0; first < batch->n_queries && !ann_poll(queue, build->cancelled);
         first += step) {
        AnnBatch piece = *batch;

        piece.queries += first * build->dims;
        piece.hits += first * batch->k;
        piece.n_queries = (uint32_t)ANN_MIN(step, batch->n_queries - first);
        if (flat)
            queue->device->flat_search(queue, flat, &piece);
        else
            queue->device->pq_search(queue, &index, probe, &piece);
    }
    return queue->error.status;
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

/* Replaces L2 bounds with scores from the float32 rows. */
static void rescore(const AnnPqBuild *build, const AnnBatch *batch)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t dims = build->dims;
    size_t total = (size_t)batch->n_queries * batch->k;
    size_t step = ANN_MIN(RESCORE_BYTES / (sizeof(float) * dims), total);
    uint32_t *pairs = ann_scope_host(&scope, sizeof(uint32_t) * 2 * total);

    for (size_t i = 0; pairs && i < total; i++) {
        pairs[i] = build->held_out[i / batch->k];
        pairs[total + i] = batch->hits[i].row;
    }

    const uint32_t *index = ann_scope_upload(&scope, pairs, sizeof(uint32_t) * 2 * total);
    AnnRows differences =
        ann_rows(ann_scope_device(&scope, sizeof(float) * step * dims), dims, NULL);
    float *scores = ann_scope_device(&scope, sizeof(float) * total);

    for (size_t first = 0; first < total && !ann_poll(queue, build->cancelled); first += step) {
        size_t count = ANN_MIN(step, total - first);

        queue->device->combine(queue, differences, ann_rows(build->rows, dims, index + first), 1,
                               ann_rows(build->rows, dims, index + total + first), -1, count, dims);
        queue->device->norms(queue, scores + first, differences, count, dims);
    }
    scores = ann_scope_download(&scope, scores, sizeof(float) * total);
    for (size_t i = 0; scores && i < total; i++)
        batch->hits[i] = (AnnHit){.key = scores[i], .row = batch->hits[i].row};
}

static int compare_midpoints(const void *left, const void *right)
{
    const AnnHit *a = left;
    const AnnHit *b = right;

    if (midpoint(*a) != midpoint(*b))
        return midpoint(*a) < midpoint(*b) ? -1 : 1;
    return (a->row > b->row) - (a->row < b->row);
}

static void keep_nearest(AnnNeighbour *neighbours, size_t n_neighbours, AnnHit *hits, size_t n_hits,
                         uint32_t own_row)
{
    size_t count = 0;

    qsort(hits, n_hits, sizeof(AnnHit), compare_midpoints);
    for (size_t i = 0; count < n_neighbours; i++) {
        float score = midpoint(hits[i]);

        if (hits[i].row == own_row)
            continue;
        if (count > 0 && score - neighbours[count - 1].score <= hits[i].slack * TIE_SHARE)
            score = neighbours[count - 1].score;
        neighbours[count++] = (AnnNeighbour){.score = score, .row = hits[i].row};
    }
}

AnnStatus ann_trial_find_neighbours(const AnnPqBuild *build, const AnnFlat *flat, AnnTrial *trial)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnBatch batch = ann_trial_batch(build, trial, &scope, trial->n_neighbours + SPARE_HITS);

    if (ann_trial_search(build, flat, NULL, &batch))
        return queue->error.status;
    /* Where blur remains, farther rows stand in for the nearest, which only adds effort. */
    if (batch.score == ANN_SCORE_L2 && is_blurred(&batch)) {
        batch = ann_trial_batch(build, trial, &scope, ANN_MIN(BLURRED_HITS, build->n_rows));
        if (!ann_trial_search(build, flat, NULL, &batch))
            rescore(build, &batch);
    }
    if (queue->error.status)
        return queue->error.status;

#pragma omp parallel for schedule(dynamic, 8)
    for (size_t q = 0; q < trial->n_queries; q++)
        keep_nearest(ann_trial_neighbours(trial, q), trial->n_neighbours, batch.hits + q * batch.k,
                     batch.k, build->held_out[q]);
    return ANN_OK;
}
