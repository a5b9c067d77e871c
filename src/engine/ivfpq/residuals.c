#include "engine/ivfpq/residuals.h"

#define CHUNK_BYTES ((size_t)96 << 20)
#define MAX_CHUNK_ROWS ((size_t)1 << 18)

AnnResiduals ann_residuals_open(AnnScope *scope, const AnnPqBuild *build, size_t n_wanted)
{
    size_t row_bytes = sizeof(float) * build->rot_dim;
    size_t most = ANN_MIN(ANN_ROUND_UP(CHUNK_BYTES / row_bytes, ANN_PQ_GROUP_ROWS), MAX_CHUNK_ROWS);
    AnnResiduals residuals = {.capacity = ANN_MIN(n_wanted, most)};

    residuals.values = ann_scope_device(scope, row_bytes * residuals.capacity);
    residuals.rows = ann_scope_device(scope, sizeof(uint32_t) * residuals.capacity);
    residuals.lists = ann_scope_device(scope, sizeof(uint32_t) * residuals.capacity);
    residuals.host_lists = ann_scope_host(scope, sizeof(uint32_t) * residuals.capacity);
    if (build->rot_dim > build->dims)
        build->queue->device->zero(build->queue, residuals.values, row_bytes * residuals.capacity);
    return residuals;
}

AnnStatus ann_residuals_load(const AnnPqBuild *build, const AnnResiduals *residuals,
                             const uint32_t *host_rows, size_t count)
{
    AnnQueue *queue = build->queue;
    const AnnDevice *device = queue->device;

    if (ann_poll(queue, build->cancelled))
        return queue->error.status;
    for (size_t i = 0; i < count; i++)
        residuals->host_lists[i] = build->lists[host_rows[i]];
    device->upload(queue, residuals->rows, host_rows, sizeof(uint32_t) * count);
    device->upload(queue, residuals->lists, residuals->host_lists, sizeof(uint32_t) * count);
    device->combine(queue, ann_rows(residuals->values, build->rot_dim, nullptr),
                    ann_rows(build->rows, build->dims, residuals->rows), 1,
                    ann_rows(ann_ivfpq_centroids(build), build->dims, residuals->lists), -1, count,
                    build->dims);
    return queue->error.status;
}

void ann_residuals_rotate(const AnnPqBuild *build, float *to, const float *from, size_t count)
{
    AnnQueue *queue = build->queue;
    const float *rotation = ann_segment_section(build->segment, build->segment->layout.rotation);
    size_t block = build->shape->rot_block;
    uint32_t rot_dim = build->rot_dim;

    if (block == 0) {
        ann_copy_rows(queue, ann_rows(to, rot_dim, nullptr), ann_rows(from, rot_dim, nullptr),
                      count, rot_dim);
        return;
    }
    for (size_t first = 0; first < rot_dim && !queue->error.status; first += block) {
        uint32_t width = (uint32_t)ANN_MIN(block, rot_dim - first);

        queue->device->products(queue, ann_rows(to + first, rot_dim, nullptr),
                                ann_rows(from + first, rot_dim, nullptr), count,
                                ann_rows(rotation + first * block, block, nullptr), width, width);
    }
}
