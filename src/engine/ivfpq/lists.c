/*
 * Trains the lists' centroids and sorts the rows into them. The training rows are first cut into
 * about sqrt(n_lists) regions, each of which gets centroids in proportion to its size. That is
 * balanced from the start, and leaves few steps that compare every row with every centroid.
 */
#include <math.h>

#include "engine/ivfpq/build.h"
#include "engine/support/kmeans.h"

static void gather(const AnnPqBuild *build, float *points, const uint32_t *rows)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    size_t count = build->shape->kmeans_n_rows;
    const uint32_t *index = ann_scope_upload(&scope, rows, sizeof(uint32_t) * count);

    ann_copy_rows(build->queue, ann_rows(points, build->dims, nullptr),
                  ann_rows(build->rows, build->dims, index), count, build->dims);
}

/* Returns how many groups there are: one for each region that has points. */
static uint32_t share_centroids(AnnGroup *groups, const uint32_t *starts, uint32_t n_regions,
                                uint32_t n_lists)
{
    uint32_t n_groups = 0;
    uint32_t next = 0;

    for (size_t r = 0; r < n_regions; r++)
        if (starts[r + 1] > starts[r])
            groups[n_groups++] = (AnnGroup){starts[r], starts[r + 1] - starts[r], 0, 0};
    for (uint32_t g = 0; g < n_groups; g++) {
        size_t passed = groups[g].first_point + groups[g].n_points;
        uint32_t end = g + 1 + (uint32_t)(passed * (n_lists - n_groups) / starts[n_regions]);

        groups[g].first_centroid = next;
        groups[g].n_centroids = end - next;
        next = end;
    }
    return n_groups;
}

/* Turns a run over one group of regions into a run over each region's lists. */
static AnnStatus split_regions(AnnPqBuild *build, AnnKmeans *kmeans, float *points,
                               AnnGroup *groups)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    size_t count = build->shape->kmeans_n_rows;
    uint32_t n_regions = kmeans->groups[0].n_centroids;
    const uint32_t *labels = ann_scope_download(&scope, kmeans->labels, sizeof(uint32_t) * count);
    uint32_t *rows = ann_scope_host(&scope, sizeof(uint32_t) * count);
    uint32_t *starts = ann_scope_host(&scope, sizeof(uint32_t) * (n_regions + 1));

    if (build->queue->error.status)
        return build->queue->error.status;
    ann_sort_by_label(rows, starts, labels, count, n_regions);
    for (size_t i = 0; i < count; i++)
        rows[i] = build->trainable[rows[i]];
    gather(build, points, rows);
    kmeans->groups = groups;
    kmeans->n_groups = share_centroids(groups, starts, n_regions, build->shape->n_lists);
    return build->queue->error.status;
}

/* Returns whether the centroids are far enough apart for rough assignment. */
static bool train_centroids(AnnPqBuild *build, AnnKmeans kmeans)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    const AnnPqShape *shape = build->shape;
    AnnGroup whole = {0, shape->kmeans_n_rows, 0, (uint32_t)sqrt(shape->n_lists)};
    AnnGroup *groups = ann_scope_host(&scope, sizeof(AnnGroup) * whole.n_centroids);
    float *points = ann_scope_device(&scope, sizeof(float) * whole.n_points * build->dims);

    kmeans.points = points;
    kmeans.groups = &whole;
    gather(build, points, build->trainable);
    ann_kmeans_seed(queue, &kmeans, &build->random);
    ann_kmeans_iterate(queue, &kmeans, shape->kmeans_n_iters);
    if (split_regions(build, &kmeans, points, groups))
        return false;
    ann_kmeans_seed(queue, &kmeans, &build->random);
    ann_kmeans_iterate(queue, &kmeans, shape->kmeans_n_iters);

    /* Let centroids cross the regions' borders. */
    whole.n_centroids = shape->n_lists;
    kmeans.groups = &whole;
    kmeans.n_groups = 1;
    kmeans.is_rough = ann_kmeans_may_be_rough(queue, &kmeans);
    ann_kmeans_iterate(queue, &kmeans, ANN_DIV_CEIL(shape->kmeans_n_iters, 5));
    return kmeans.is_rough;
}

AnnStatus ann_ivfpq_make_lists(AnnPqBuild *build)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnSegment *segment = build->segment;
    uint32_t n_lists = build->shape->n_lists;
    AnnGroup all_rows = {0, build->n_rows, 0, n_lists};
    AnnKmeans kmeans = {
        .centroids = ann_ivfpq_centroids(build),
        .points = build->rows,
        .labels = ann_scope_device(&scope, sizeof(uint32_t) * build->n_rows),
        .width = build->dims,
        .groups = &all_rows,
        .n_groups = 1,
        /* Inner products favour the few long rows, which need small lists of their own. */
        .balanced = ann_frame_score(build->frame) == ANN_SCORE_L2,
        .cancelled = build->cancelled,
    };

    kmeans.is_rough = train_centroids(build, kmeans);
    ann_kmeans_assign(queue, &kmeans);
    if (queue->device->download(queue, build->lists, kmeans.labels,
                                sizeof(uint32_t) * build->n_rows))
        return queue->error.status;

    const uint32_t *starts = build->list_starts;

    ann_sort_by_label(build->order, build->list_starts, build->lists, build->n_rows, n_lists);
    for (size_t list = 0; list < n_lists; list++)
        segment->longest_list = ANN_MAX(segment->longest_list, starts[list + 1] - starts[list]);
    queue->device->upload(queue, ann_segment_section(segment, segment->layout.list_starts), starts,
                          sizeof(uint32_t) * (n_lists + 1));
    return queue->error.status;
}
