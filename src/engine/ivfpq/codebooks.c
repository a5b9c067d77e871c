/* Trains the codebooks: one k-means group for each, over pieces of rotated residuals. */
#include <string.h>

#include "engine/ivfpq/residuals.h"
#include "engine/support/kmeans.h"

/* Training points for each codeword. Larger indexes can afford more. */
#define MIN_POINTS_PER_CODEWORD 64U
#define MAX_POINTS_PER_CODEWORD 256U
#define CLUSTER_POINTS_PER_CODEWORD 32U

static AnnGroup codebook_group(const AnnPqShape *shape, uint32_t number, size_t first_point,
                               size_t n_points)
{
    return (AnnGroup){first_point, n_points, number << shape->pq_bits, 1U << shape->pq_bits};
}

/* Points are [pq_dim][rows sampled][pq_len]. */
static void sample_subspaces(const AnnPqBuild *build, AnnScope *keep, AnnKmeans *kmeans,
                             AnnGroup *groups)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    const AnnPqShape *shape = build->shape;
    size_t wanted = ANN_MIN(ANN_MAX(build->n_rows / 8, MIN_POINTS_PER_CODEWORD << shape->pq_bits),
                            MAX_POINTS_PER_CODEWORD << shape->pq_bits);
    AnnResiduals sample = ann_residuals_open(&scope, build, ANN_MIN(wanted, build->n_trainable));
    size_t count = sample.capacity;
    float *rotated = ann_scope_device(&scope, sizeof(float) * count * build->rot_dim);
    float *points = ann_scope_device(keep, sizeof(float) * count * build->rot_dim);

    if (ann_residuals_load(build, &sample, build->trainable, count))
        return;
    ann_residuals_rotate(build, rotated, sample.values, count);
    for (size_t s = 0; s < shape->pq_dim; s++) {
        groups[s] = codebook_group(shape, (uint32_t)s, s * count, count);
        ann_copy_rows(
            build->queue, ann_rows(points + s * count * shape->pq_len, shape->pq_len, nullptr),
            ann_rows(rotated + s * shape->pq_len, build->rot_dim, nullptr), count, shape->pq_len);
    }
    kmeans->points = points;
}

/* Fills rows with a few trainable rows of each list, list by list, and returns how many. */
static size_t pick_list_rows(const AnnPqBuild *build, uint32_t *rows, size_t quota,
                             AnnGroup *groups)
{
    const AnnPqShape *shape = build->shape;
    size_t count = 0;

    /* First each list gathers in its own stretch of rows, with n_points as its count. */
    memset(groups, 0, sizeof(AnnGroup) * shape->n_lists);
    for (size_t i = 0; i < build->n_trainable; i++) {
        uint32_t list = build->lists[build->trainable[i]];

        if (groups[list].n_points < quota)
            rows[build->list_starts[list] + groups[list].n_points++] = build->trainable[i];
    }
    for (uint32_t list = 0; list < shape->n_lists; list++) {
        size_t taken = groups[list].n_points;

        memmove(rows + count, rows + build->list_starts[list], sizeof(uint32_t) * taken);
        groups[list] = codebook_group(shape, list, count * shape->pq_dim, taken * shape->pq_dim);
        count += taken;
    }
    return count;
}

/* Points are [rows sampled][pq_dim][pq_len], with the rows sorted by list. */
static void sample_lists(const AnnPqBuild *build, AnnScope *keep, AnnKmeans *kmeans,
                         AnnGroup *groups)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    const AnnPqShape *shape = build->shape;
    size_t quota = ANN_DIV_CEIL(CLUSTER_POINTS_PER_CODEWORD << shape->pq_bits, shape->pq_dim);
    uint32_t *rows = ann_scope_host(&scope, sizeof(uint32_t) * build->n_rows);

    if (!rows)
        return;

    size_t total = pick_list_rows(build, rows, quota, groups);
    AnnResiduals chunk = ann_residuals_open(&scope, build, total);
    float *points = ann_scope_device(keep, sizeof(float) * total * build->rot_dim);

    for (size_t first = 0; first < total; first += chunk.capacity) {
        size_t count = ANN_MIN(chunk.capacity, total - first);

        if (ann_residuals_load(build, &chunk, rows + first, count))
            return;
        ann_residuals_rotate(build, points + first * build->rot_dim, chunk.values, count);
    }
    kmeans->points = points;
}

AnnStatus ann_ivfpq_train_codebooks(AnnPqBuild *build)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    const AnnPqShape *shape = build->shape;
    bool by_list = shape->codebook_kind == ANN_CODEBOOK_CLUSTER;
    uint32_t n_groups = by_list ? shape->n_lists : shape->pq_dim;
    AnnGroup *groups = ann_scope_host(&scope, sizeof(AnnGroup) * n_groups);
    AnnKmeans kmeans = {
        .centroids = ann_segment_section(build->segment, build->segment->layout.codebooks),
        .width = shape->pq_len,
        .groups = groups,
        .n_groups = n_groups,
        .cancelled = build->cancelled,
    };

    (by_list ? sample_lists : sample_subspaces)(build, &scope, &kmeans, groups);
    if (queue->error.status)
        return queue->error.status;

    size_t n_points = groups[n_groups - 1].first_point + groups[n_groups - 1].n_points;

    kmeans.labels = ann_scope_device(&scope, sizeof(uint32_t) * n_points);
    ann_kmeans_seed(queue, &kmeans, &build->random);
    return ann_kmeans_iterate(queue, &kmeans, shape->kmeans_n_iters);
}
