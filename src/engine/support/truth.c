#include "engine/support/truth.h"

#include <stdlib.h>

#include "device/formulas.h"

/* Neighbours beyond the largest k, so that those that tie with the last are seen. */
#define SPARE_NEIGHBOURS 3
/* For the query's own row, and for neighbours that their bounds put out of order. */
#define SPARE_HITS 9
/* How many hits to score again where halves cannot tell the nearest apart. */
#define BLURRED_HITS 2048
#define RESCORE_BYTES ((size_t)64 << 20)
/* Scores tie when they differ by this share of their slack, which is about float32's rounding. */
#define TIE_SHARE 0x1p-10F
/* Elements compared between checks for cancellation, on a CPU. */
#define WORK_PER_STEP ((size_t)1 << 35)
/* Standard errors between the recall measured and the recall promised. */
#define MARGIN 2.5
/* Real queries are never quite like the rows, so only this share of the misses allowed is used. */
#define MISS_BUDGET 0.9
/* Misses assumed on top of those seen, since a sample with none has no standard error. */
#define UNSEEN_MISSES 3

float *ann_sample_rows(AnnScope *scope, const AnnSample *sample, const uint32_t *numbers,
                       size_t count)
{
    AnnQueue *queue = sample->queue;
    ANN_SCOPED AnnScope inner = {.queue = queue};
    uint32_t dims = sample->frame->dims;
    size_t row_bytes = sizeof(float) * dims;

    /* Arithmetic would not keep every pattern of bits. */
    if (ann_metric_is_bitwise(sample->frame->metric)) {
        float *rows = ann_scope_host(scope, count * row_bytes);

        for (size_t i = 0; rows && i < count; i++)
            queue->device->download(queue, rows + i * dims,
                                    sample->rows + (size_t)numbers[i] * dims, row_bytes);
        return queue->error.status ? NULL : rows;
    }

    const uint32_t *index = ann_scope_upload(&inner, numbers, sizeof(uint32_t) * count);
    float *rows = ann_scope_device(&inner, count * row_bytes);

    ann_copy_rows(queue, ann_rows(rows, dims, NULL), ann_rows(sample->rows, dims, index), count,
                  dims);
    return ann_scope_download(scope, rows, count * row_bytes);
}

const float *ann_sample_queries(AnnScope *scope, const AnnSample *sample, size_t count)
{
    const AnnFrame *frame = sample->frame;
    float *queries = ann_sample_rows(scope, sample, sample->held_out, count);

    if (!queries || ann_frame_score(frame) != ANN_SCORE_DOT)
        return queries;
    for (float *query = queries; query < queries + count * frame->dims; query += frame->dims) {
        for (size_t i = 0; i < frame->dims; i++)
            query[i] = query[i] / frame->scale + frame->centre[i];
        ann_frame_query(frame, query, query);
    }
    return queries;
}

AnnFlat ann_sample_pack(AnnScope *scope, const AnnSample *sample)
{
    AnnFlat flat = ann_scope_flat(scope, sample->frame->dims, sample->n_rows,
                                  ann_precise_encoding(sample->frame->metric));

    sample->queue->device->flat_pack(sample->queue, &flat, 0, sample->rows, flat.n_rows);
    return flat;
}

AnnBatch ann_sample_batch(AnnScope *scope, const AnnSample *sample, const AnnTruth *truth,
                          uint32_t k)
{
    return (AnnBatch){
        .score = ann_frame_score(sample->frame),
        .queries = truth->queries,
        .n_queries = truth->n_queries,
        .k = k,
        .hits = ann_scope_host(scope, sizeof(AnnHit) * truth->n_queries * k),
    };
}

AnnStatus ann_sample_search(const AnnSample *sample, AnnPieceSearch *search, const void *context,
                            const AnnBatch *batch)
{
    AnnQueue *queue = sample->queue;
    size_t dims = sample->frame->dims;
    size_t step = queue->device->is_gpu
                      ? batch->n_queries
                      : ANN_MAX(WORK_PER_STEP / sample->n_rows / dims, (size_t)256);

    for (size_t first = 0; first < batch->n_queries && !ann_poll(queue, sample->cancelled);
         first += step) {
        AnnBatch piece = *batch;

        piece.queries += first * dims;
        piece.hits += first * batch->k;
        piece.n_queries = (uint32_t)ANN_MIN(step, batch->n_queries - first);
        search(queue, context, &piece, first);
    }
    return queue->error.status;
}

static void search_flat(AnnQueue *queue, const void *flat, const AnnBatch *piece, size_t first)
{
    (void)first;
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

/* Replaces L2 bounds with scores from the float32 rows. */
static void rescore(const AnnSample *sample, const AnnBatch *batch)
{
    AnnQueue *queue = sample->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t dims = sample->frame->dims;
    size_t total = (size_t)batch->n_queries * batch->k;
    size_t step = ANN_MIN(RESCORE_BYTES / (sizeof(float) * dims), total);
    uint32_t *pairs = ann_scope_host(&scope, sizeof(uint32_t) * 2 * total);

    for (size_t i = 0; pairs && i < total; i++) {
        pairs[i] = sample->held_out[i / batch->k];
        pairs[total + i] = batch->hits[i].row;
    }

    const uint32_t *index = ann_scope_upload(&scope, pairs, sizeof(uint32_t) * 2 * total);
    AnnRows differences =
        ann_rows(ann_scope_device(&scope, sizeof(float) * step * dims), dims, NULL);
    float *scores = ann_scope_device(&scope, sizeof(float) * total);

    for (size_t first = 0; first < total && !ann_poll(queue, sample->cancelled); first += step) {
        size_t count = ANN_MIN(step, total - first);

        queue->device->combine(queue, differences, ann_rows(sample->rows, dims, index + first), 1,
                               ann_rows(sample->rows, dims, index + total + first), -1, count,
                               dims);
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

AnnStatus ann_truth_find(AnnScope *scope, const AnnSample *sample, const AnnFlat *flat, uint32_t k,
                         AnnTruth *truth)
{
    AnnQueue *queue = sample->queue;
    ANN_SCOPED AnnScope inner = {.queue = queue};
    AnnBatch batch = ann_sample_batch(&inner, sample, truth, k + SPARE_NEIGHBOURS + SPARE_HITS);

    truth->n_neighbours = k + SPARE_NEIGHBOURS;
    truth->neighbours =
        ann_scope_host(scope, sizeof(AnnNeighbour) * truth->n_queries * truth->n_neighbours);
    if (ann_sample_search(sample, search_flat, flat, &batch))
        return queue->error.status;
    /* Where blur remains, farther rows stand in for the nearest, which only adds effort. */
    if (batch.score == ANN_SCORE_L2 && is_blurred(&batch)) {
        batch = ann_sample_batch(&inner, sample, truth, ANN_MIN(BLURRED_HITS, sample->n_rows));
        if (!ann_sample_search(sample, search_flat, flat, &batch))
            rescore(sample, &batch);
    }
    if (queue->error.status)
        return queue->error.status;

#pragma omp parallel for schedule(dynamic, 8)
    for (size_t q = 0; q < truth->n_queries; q++)
        keep_nearest(ann_truth_neighbours(truth, q), truth->n_neighbours, batch.hits + q * batch.k,
                     batch.k, sample->held_out[q]);
    return ANN_OK;
}

double ann_safe_recall(double sum, double squares, size_t n_queries, uint32_t k)
{
    double n = (double)n_queries;
    double mean = sum / n;
    double variance = fmax(squares / n - mean * mean, 0);
    double misses = k - mean + MARGIN * sqrt(variance / n) + UNSEEN_MISSES / n;

    return 1 - misses / k / MISS_BUDGET;
}

void ann_fill_ladder(uint32_t *ladder, size_t n_rungs, uint32_t first, uint32_t last)
{
    ladder[0] = first;
    for (size_t i = 1; i < n_rungs; i++) {
        double step = pow((double)last / ladder[i - 1], 1.0 / (double)(n_rungs - i));

        ladder[i] =
            ANN_MIN(ANN_MAX((uint32_t)lround(ladder[i - 1] * step), ladder[i - 1] + 1), last);
    }
}
