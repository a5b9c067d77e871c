#include "engine/support/sample.h"

#include "device/formulas.h"
#include "engine/support/sampling.h"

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
        return queue->error.status ? nullptr : rows;
    }

    const uint32_t *index = ann_scope_upload(&inner, numbers, sizeof(uint32_t) * count);
    float *rows = ann_scope_device(&inner, count * row_bytes);

    ann_copy_rows(queue, ann_rows(rows, dims, nullptr), ann_rows(sample->rows, dims, index), count,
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
    return ann_scope_pack(scope, sample->rows, sample->frame->dims, sample->n_rows,
                          ann_precise_encoding(sample->frame->metric));
}

AnnBatch ann_sample_batch(AnnScope *scope, const AnnSample *sample, const float *queries,
                          uint32_t n_queries, uint32_t k)
{
    return (AnnBatch){
        .score = ann_frame_score(sample->frame),
        .queries = queries,
        .n_queries = n_queries,
        .k = k,
        .hits = ann_scope_host(scope, sizeof(AnnHit) * n_queries * k),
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

double ann_safe_recall(double sum, double squares, size_t n_queries, uint32_t k)
{
    double n = (double)n_queries;
    double mean = sum / n;
    double variance = fmax(squares / n - mean * mean, 0);
    double misses = k - mean + MARGIN * sqrt(variance / n) + UNSEEN_MISSES / n;

    return 1 - misses / k / MISS_BUDGET;
}

float ann_margin_between(AnnScore score, float anchor, float key, float query_norm)
{
    float margin = (key - anchor) / ann_stretch_unit(score, anchor, query_norm);

    return isfinite(margin) ? margin : 0;
}

float ann_choose_margin(float *margins, size_t count, double share)
{
    ann_sort_floats(margins, count);
    return margins[(size_t)(share * (double)count)];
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
