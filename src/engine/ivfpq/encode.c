/* Encodes every row, and derives what depends on the codes' errors. */
#include "device/formulas.h"
#include "engine/ivfpq/residuals.h"

/* fp16 tables err in proportion to the query's norm. They serve while codes err well beyond it. */
#define HALF_TABLE_ERROR 0x1p-10F

static void rotate_centroids(const AnnPqBuild *build, float *rotated)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t n_lists = build->shape->n_lists;
    size_t bytes = sizeof(float) * n_lists * build->rot_dim;
    float *padded = ann_scope_device(&scope, bytes);

    queue->device->zero(queue, padded, bytes);
    ann_copy_rows(queue, ann_rows(padded, build->rot_dim, nullptr),
                  ann_rows(ann_ivfpq_centroids(build), build->dims, nullptr), n_lists, build->dims);
    ann_residuals_rotate(build, rotated, padded, n_lists);
}

/* Also gives each position's squared residual norm. */
static void encode_rows(const AnnPqBuild *build, const AnnIvfPq *index, float *norms2)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t row_bytes = sizeof(float) * build->rot_dim;
    AnnResiduals chunk = ann_residuals_open(&scope, build, build->n_rows);
    float *rotated = ann_scope_device(&scope, row_bytes * chunk.capacity);
    float *centroids = ann_scope_device(&scope, row_bytes * index->n_lists);

    rotate_centroids(build, centroids);
    for (size_t first = 0; first < build->n_rows; first += chunk.capacity) {
        size_t count = ANN_MIN(chunk.capacity, build->n_rows - first);

        if (ann_residuals_load(build, &chunk, build->order + first, count))
            return;
        ann_residuals_rotate(build, rotated, chunk.values, count);
        queue->device->norms(queue, norms2 + first, ann_rows(rotated, build->rot_dim, nullptr),
                             count, build->rot_dim);
        queue->device->pq_encode(queue, index, (uint32_t)first, rotated, chunk.lists,
                                 (uint32_t)count, centroids);
    }
}

static float list_reach(const AnnPqBuild *build, size_t list, float centroid_norm2,
                        const float *norms2, const AnnPqTerms *terms)
{
    float norm2 = 0;
    float error = 0;

    for (size_t i = build->list_starts[list]; i < build->list_starts[list + 1]; i++) {
        norm2 = ANN_MAX(norm2, norms2[i]);
        error = ANN_MAX(error, terms[i].error);
    }
    return (sqrtf(centroid_norm2 + ANN_UNDERFLOW) + sqrtf(norm2 + ANN_UNDERFLOW) + error) *
           (1 + ann_sum_error(build->rot_dim)) * ann_frame_reach_factor(build->frame);
}

static AnnDtype choose_lut_dtype(AnnPqBuild *build, const AnnPqTerms *terms)
{
    float error = ann_sample_quantile(&build->random, &terms->error,
                                      sizeof(AnnPqTerms) / sizeof(float), build->n_rows, 0.5);

    /* Under inner product, the codes' error grows with the query's norm as well. */
    if (ann_frame_score(build->frame) == ANN_SCORE_L2 && error < build->far_norm * HALF_TABLE_ERROR)
        return ANN_DTYPE_FP32;
    return ANN_DTYPE_AUTO;
}

AnnStatus ann_ivfpq_encode(AnnPqBuild *build)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnSegment *segment = build->segment;
    AnnIvfPq index = ann_segment_ivfpq(segment);
    size_t list_bytes = sizeof(float) * index.n_lists;
    float *norms2 = ann_scope_device(&scope, sizeof(float) * build->n_rows);
    float *reach = ann_segment_section(segment, segment->layout.list_reach);

    encode_rows(build, &index, norms2);
    queue->device->norms(queue, reach, ann_rows(index.centroids, index.dims, nullptr),
                         index.n_lists, index.dims);
    norms2 = ann_scope_download(&scope, norms2, sizeof(float) * build->n_rows);

    float *values = ann_scope_download(&scope, reach, list_bytes);
    const AnnPqTerms *terms =
        ann_scope_download(&scope, index.terms, sizeof(AnnPqTerms) * build->n_rows);

    if (queue->error.status)
        return queue->error.status;
    for (size_t list = 0; list < index.n_lists; list++)
        values[list] = list_reach(build, list, values[list], norms2, terms);
    queue->device->upload(queue, reach, values, list_bytes);
    segment->info.calibration.lut_dtype = choose_lut_dtype(build, terms);
    return queue->error.status;
}
