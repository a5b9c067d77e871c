/*
 * Cuts the rows into cells. A row is a member of the cell with the nearest centroid, and a target
 * in the several nearest. Members then look for neighbours only among their cell's targets.
 */
#include <math.h>

#include "engine/graph/build.h"
#include "engine/support/kmeans.h"

#define TRAINING_ROWS_PER_CELL 24
#define KMEANS_ITERS 4
/* Targets in a typical cell, for each square root of the rows. A GPU can afford a better graph. */
#define GPU_TARGETS 24
#define CPU_TARGETS 14
/* Beyond a million rows, more would slow a CPU's build far more than they speed up its searches. */
#define CPU_AMPLE_TARGETS 14000
#define CPU_LEAST_TARGETS 8
/* No cell has more targets than this many typical ones, whatever the data. */
#define TARGET_SPREAD 3

static float *invert_rows(AnnScope *scope, const AnnSample *sample, size_t count)
{
    ANN_SCOPED AnnScope inner = {.queue = sample->queue};
    size_t dims = sample->frame->dims;
    float *rows = ann_sample_rows(&inner, sample, sample->held_out, count);

    if (!rows)
        return nullptr;
#pragma omp parallel for schedule(dynamic, 256)
    for (size_t r = 0; r < count; r++) {
        float *row = rows + r * dims;
        double norm2 = 0;

        for (size_t i = 0; i < dims; i++)
            norm2 += (double)row[i] * row[i];

        double factor = ann_graph_inversion(norm2);

        for (size_t i = 0; i < dims; i++)
            row[i] = (float)(row[i] * factor);
    }
    return ann_scope_upload(scope, rows, sizeof(float) * count * dims);
}

/* Some random rows, as they lie in the build's space. */
static const float *gather_points(AnnScope *scope, const AnnSample *sample, size_t count)
{
    uint32_t dims = sample->frame->dims;

    if (ann_frame_score(sample->frame) == ANN_SCORE_DOT)
        return invert_rows(scope, sample, count);

    const uint32_t *index = ann_scope_upload(scope, sample->held_out, sizeof(uint32_t) * count);
    float *points = ann_scope_device(scope, sizeof(float) * count * dims);

    ann_copy_rows(sample->queue, ann_rows(points, dims, nullptr),
                  ann_rows(sample->rows, dims, index), count, dims);
    return points;
}

static const float *train_centroids(AnnScope *scope, AnnGraphBuild *build)
{
    const AnnSample *sample = &build->sample;
    uint32_t n_cells = build->shape->n_cells;
    size_t bytes = sizeof(float) * n_cells * build->space.dims;

    /* Bit strings have no mean, so some of them stand in. */
    if (build->space.encoding == ANN_ENCODING_BITS)
        return ann_scope_upload(scope, ann_sample_rows(scope, sample, sample->held_out, n_cells),
                                bytes);

    AnnGroup whole = {0, (size_t)TRAINING_ROWS_PER_CELL * n_cells, 0, n_cells};
    const float *points = gather_points(scope, sample, whole.n_points);
    AnnKmeans kmeans = {
        .centroids = ann_scope_device(scope, bytes),
        .points = points,
        .labels = ann_scope_device(scope, sizeof(uint32_t) * whole.n_points),
        .width = build->space.dims,
        .groups = &whole,
        .n_groups = 1,
        .balanced = true,
        .is_rough = true,
        .cancelled = sample->cancelled,
    };

    ann_kmeans_seed(build->queue, &kmeans, &build->random);
    ann_kmeans_iterate(build->queue, &kmeans, KMEANS_ITERS);
    return kmeans.centroids;
}

static AnnFlat make_centroids(AnnScope *scope, AnnGraphBuild *build)
{
    ANN_SCOPED AnnScope inner = {.queue = build->queue};

    return ann_scope_pack(scope, train_centroids(&inner, build), build->space.dims,
                          build->shape->n_cells, build->space.encoding);
}

static double afford_targets(const AnnDevice *device, double n_rows)
{
    double root = sqrt(n_rows);

    if (device->is_gpu)
        return GPU_TARGETS * root;
    return fmax(fmin(CPU_TARGETS * root, CPU_AMPLE_TARGETS), CPU_LEAST_TARGETS * root);
}

static uint32_t choose_fanout(const AnnGraphBuild *build)
{
    double n_rows = build->space.n_rows;
    double n_targets =
        fmax(afford_targets(build->queue->device, n_rows), 8.0 * build->shape->intermediate_degree);
    double most = fmin(fmin(ANN_MAX_FANOUT, build->shape->n_cells), UINT32_MAX / n_rows);

    return (uint32_t)fmin(ceil(n_targets * build->shape->n_cells / n_rows), most);
}

static const uint32_t *count_labels(AnnScope *scope, AnnLabels labels, uint32_t width)
{
    uint32_t *counts = ann_scope_device(scope, sizeof(uint32_t) * labels.n_labels);

    labels.width = width;
    scope->queue->device->invert(scope->queue, counts, nullptr, nullptr, &labels);
    return ann_scope_download(scope, counts, sizeof(uint32_t) * labels.n_labels);
}

/* A crowd of members, such as copies of one row, is cut into groups that look at a share each. */
static void add_groups(AnnCells *cells, uint32_t first, uint32_t n_members, uint32_t n_targets,
                       uint32_t most)
{
    for (uint32_t done = 0; done < n_members; done += most) {
        uint32_t count = ANN_MIN(n_targets, most);

        cells->groups[cells->n_groups++] =
            (AnnGroup){first + done, ANN_MIN(most, n_members - done),
                       first + ANN_MIN(done, n_targets - count), count};
    }
}

static AnnStatus find_leaders(AnnGraphBuild *build, const AnnFlat *centroids, const AnnCells *cells,
                              const AnnGroup *groups)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    size_t bytes = sizeof(uint32_t) * centroids->n_rows;
    uint32_t *nearest = ann_scope_device(&scope, bytes);

    ann_graph_pair(build, nearest,
                   (AnnPairing){.points = *centroids,
                                .targets = build->space,
                                .target_rows = cells->targets,
                                .groups = groups,
                                .n_groups = centroids->n_rows,
                                .k = 1});
    nearest = ann_scope_download(&scope, nearest, bytes);
    for (size_t cell = 0; nearest && cell < centroids->n_rows; cell++)
        if (nearest[cell] != ANN_NO_ROW)
            build->leaders[build->n_leaders++] = nearest[cell];
    return build->queue->error.status;
}

static AnnStatus list_targets(AnnScope *scope, AnnGraphBuild *build, const AnnFlat *centroids,
                              AnnLabels labels, AnnCells *cells)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope inner = {.queue = queue};
    size_t n_cells = labels.n_labels;
    uint32_t most = (uint32_t)((size_t)labels.n_rows * labels.width * TARGET_SPREAD / n_cells);
    const uint32_t *n_members = count_labels(&inner, labels, 1);
    const uint32_t *n_wanting = count_labels(&inner, labels, labels.width);
    uint32_t *starts = ann_scope_host(&inner, sizeof(uint32_t) * (n_cells + 1));
    AnnGroup *members = ann_scope_host(&inner, sizeof(AnnGroup) * n_cells);

    cells->groups = ann_scope_host(scope, sizeof(AnnGroup) * (n_cells + labels.n_rows / most));
    if (queue->error.status)
        return queue->error.status;
    starts[0] = 0;
    for (size_t cell = 0; cell < n_cells; cell++) {
        uint32_t n_targets = ANN_MAX(ANN_MIN(n_wanting[cell], most), n_members[cell]);

        starts[cell + 1] = starts[cell] + n_targets;
        members[cell] = (AnnGroup){cell, 1, starts[cell], ANN_MIN(n_members[cell], most)};
        add_groups(cells, starts[cell], n_members[cell], n_targets, most);
    }

    uint32_t *targets = ann_scope_device(scope, sizeof(uint32_t) * starts[n_cells]);

    queue->device->invert(queue, ann_scope_device(&inner, sizeof(uint32_t) * n_cells), targets,
                          ann_scope_upload(&inner, starts, sizeof(uint32_t) * (n_cells + 1)),
                          &labels);
    cells->targets = targets;
    return find_leaders(build, centroids, cells, members);
}

AnnStatus ann_graph_make_cells(AnnScope *scope, AnnGraphBuild *build, AnnCells *cells)
{
    ANN_SCOPED AnnScope inner = {.queue = build->queue};
    AnnFlat centroids = make_centroids(&inner, build);
    uint32_t fanout = choose_fanout(build);
    AnnGroup whole = {0, build->space.n_rows, 0, centroids.n_rows};
    uint32_t *nearest = ann_scope_device(&inner, sizeof(uint32_t) * whole.n_points * fanout);

    *cells = (AnnCells){};
    if (ann_graph_pair(build, nearest,
                       (AnnPairing){.points = build->space,
                                    .targets = centroids,
                                    .groups = &whole,
                                    .n_groups = 1,
                                    .k = fanout}))
        return build->queue->error.status;
    return list_targets(scope, build, &centroids,
                        (AnnLabels){nearest, build->space.n_rows, fanout, fanout, centroids.n_rows},
                        cells);
}
