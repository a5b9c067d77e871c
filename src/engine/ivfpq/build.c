#include "engine/ivfpq/build.h"

#include <math.h>

#define SEED 0x616E6E
#define MAX_HELD_OUT 1024
/* A row this many times longer than nearly all the others would distort what is trained on it. */
#define OUTLIER_FACTOR 8

/* Holds rows out for calibration, and leaves the rest for training unless they are outliers. */
static AnnStatus split_rows(AnnPqBuild *build, uint32_t *shuffled)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    float *norms2 = ann_scope_device(&scope, sizeof(float) * build->n_rows);

    queue->device->norms(queue, norms2, ann_rows(build->rows, build->dims, nullptr), build->n_rows,
                         build->dims);
    norms2 = ann_scope_download(&scope, norms2, sizeof(float) * build->n_rows);
    if (!norms2)
        return queue->error.status;

    float far2 = ann_sample_quantile(&build->random, norms2, 1, build->n_rows, 0.99);
    /* Where nearly all rows are the centre itself, the others are all there is to learn. */
    float limit = far2 > 0 ? far2 * OUTLIER_FACTOR * OUTLIER_FACTOR : INFINITY;

    ann_random_permutation(&build->random, shuffled, build->n_rows);
    build->far_norm = sqrtf(far2);
    build->held_out = shuffled;
    build->n_held_out = ANN_MIN(build->n_rows / 4, MAX_HELD_OUT);
    build->trainable = shuffled + build->n_held_out;
    for (size_t i = build->n_held_out; i < build->n_rows; i++)
        if (norms2[shuffled[i]] <= limit)
            build->trainable[build->n_trainable++] = shuffled[i];
    return ANN_OK;
}

static AnnStatus store_tids(const AnnPqBuild *build, const AnnTid *tids)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnTid *sorted = ann_scope_host(&scope, sizeof(AnnTid) * build->n_rows);

    if (!sorted)
        return queue->error.status;
#pragma omp parallel for if (build->n_rows >= ANN_PARALLEL_ROWS)
    for (size_t i = 0; i < build->n_rows; i++)
        sorted[i] = tids[build->order[i]];
    queue->device->upload(queue, ann_segment_section(build->segment, build->segment->layout.tids),
                          sorted, sizeof(AnnTid) * build->n_rows);
    return queue->error.status;
}

AnnStatus ann_ivfpq_build(AnnQueue *queue, const AnnBuildInput *input, const AnnFrame *frame,
                          AnnSegment *segment)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnPqShape *shape = &segment->info.shape;
    size_t array_bytes = sizeof(uint32_t) * input->n_ranked;
    uint32_t *shuffled = ann_scope_host(&scope, array_bytes);
    AnnPqBuild build = {
        .queue = queue,
        .cancelled = input->cancelled,
        .frame = frame,
        .random = {SEED},
        .rows = input->rows,
        .n_rows = input->n_ranked,
        .dims = input->dims,
        .segment = segment,
        .shape = shape,
    };

    if (split_rows(&build, shuffled))
        return queue->error.status;
    *shape = ann_ivfpq_choose_shape(&input->options, build.dims, build.n_rows, build.n_trainable);
    build.rot_dim = shape->pq_dim * shape->pq_len;
    build.lists = ann_scope_host(&scope, array_bytes);
    build.order = ann_scope_host(&scope, array_bytes);
    build.list_starts = ann_scope_host(&scope, sizeof(uint32_t) * (shape->n_lists + 1));

    if (ann_segment_allocate(queue, segment) || ann_ivfpq_make_lists(&build) ||
        ann_ivfpq_train_rotation(&build) || ann_ivfpq_train_codebooks(&build) ||
        ann_ivfpq_encode(&build) || store_tids(&build, input->tids))
        return queue->error.status;
    return ann_ivfpq_calibrate(&build);
}
