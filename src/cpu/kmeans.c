/* The two halves of a k-means step. */
#include <string.h>

#include "cpu/cpu.h"

#define POINT_TILE 512
#define CENTROID_TILE 256
/* For fewer, BLAS spends longer on copying the points than on multiplying them. */
#define BLAS_CENTROIDS 32
#define POINT_STEP 4

typedef struct AssignJob {
    const AnnKernels *kernels;
    uint32_t *labels;
    const float *points;
    const float *centroids;
    const float *norms2; /* of the centroids, where they are wide */
    size_t width;
    const AnnGroup *tiles;
} AssignJob;

typedef struct AssignScratch {
    float dots[POINT_TILE][CENTROID_TILE];
    float lowest[POINT_TILE];
} AssignScratch;

static void assign_narrow(const void *context, size_t task, void *)
{
    const AssignJob *job = context;
    AnnGroup tile = job->tiles[task];
    uint32_t *labels = job->labels + tile.first_point;

    job->kernels->nearest(labels, job->points + tile.first_point * job->width, job->width,
                          tile.n_points, job->centroids + tile.first_centroid * job->width,
                          tile.n_centroids, job->width);
    for (size_t i = 0; i < tile.n_points; i++)
        labels[i] += tile.first_centroid;
}

static void multiply(const AssignJob *job, AssignScratch *scratch, AnnGroup tile)
{
    float *points = (float *)job->points + tile.first_point * job->width;
    float *centroids = (float *)job->centroids + tile.first_centroid * job->width;

    if (tile.n_centroids >= BLAS_CENTROIDS) {
        ann_cpu_multiply((AnnRows){scratch->dots[0], CENTROID_TILE, nullptr},
                         (AnnRows){points, job->width, nullptr}, tile.n_points,
                         (AnnRows){centroids, job->width, nullptr}, tile.n_centroids, job->width);
        return;
    }
    for (size_t i = 0; i < tile.n_points; i += POINT_STEP)
        job->kernels->dots(scratch->dots[i], CENTROID_TILE,
                           (AnnMatrix){points + i * job->width, job->width,
                                       ANN_MIN(POINT_STEP, tile.n_points - i)},
                           (AnnMatrix){centroids, job->width, tile.n_centroids}, job->width);
}

static void assign_wide(const void *context, size_t task, void *memory)
{
    const AssignJob *job = context;
    AssignScratch *scratch = memory;
    AnnGroup tile = job->tiles[task];
    uint32_t *labels = job->labels + tile.first_point;
    uint32_t end = tile.first_centroid + tile.n_centroids;

    for (size_t i = 0; i < tile.n_points; i++) {
        scratch->lowest[i] = INFINITY;
        labels[i] = tile.first_centroid;
    }
    for (uint32_t first = tile.first_centroid; first < end; first += CENTROID_TILE) {
        uint32_t count = ANN_MIN(CENTROID_TILE, end - first);

        multiply(job, scratch, (AnnGroup){tile.first_point, tile.n_points, first, count});
        for (size_t i = 0; i < tile.n_points; i++) {
            uint32_t c = job->kernels->find_lowest(scratch->dots[i], job->norms2 + first, count);
            float score = job->norms2[first + c] - 2 * scratch->dots[i][c];

            if (score < scratch->lowest[i]) {
                scratch->lowest[i] = score;
                labels[i] = first + c;
            }
        }
    }
}

void ann_cpu_assign(AnnQueue *queue, uint32_t *labels, const float *points, const float *centroids,
                    uint32_t width, const AnnGroup *groups, uint32_t n_groups)
{
    bool wide = width > ANN_CPU_NARROW_WIDTH;
    size_t n_tiles = ann_cut_groups(nullptr, groups, n_groups, POINT_TILE);
    size_t n_norms = 0;

    for (size_t g = 0; g < n_groups; g++)
        if (wide && groups[g].n_points > 0)
            n_norms = ANN_MAX(n_norms, (size_t)groups[g].first_centroid + groups[g].n_centroids);

    AnnGroup *tiles = queue->device->alloc(queue, n_tiles * sizeof(AnnGroup));
    float *norms2 = queue->device->alloc(queue, n_norms * sizeof(float));
    AssignJob job = {ann_cpu_kernels(queue), labels, points, centroids, norms2, width, tiles};

    if (tiles && norms2) {
        ann_cut_groups(tiles, groups, n_groups, POINT_TILE);
        ann_cpu_norms(queue, norms2, (AnnRows){(float *)centroids, width, nullptr}, n_norms, width);
        ann_cpu_run(queue, (AnnLoop){.run = wide ? assign_wide : assign_narrow,
                                     .job = &job,
                                     .n_tasks = n_tiles,
                                     .scratch_bytes = wide ? sizeof(AssignScratch) : 0});
    }
    queue->device->release(queue, norms2);
    queue->device->release(queue, tiles);
}

typedef struct AverageJob {
    const AnnKernels *kernels;
    float *centroids;
    uint32_t *counts;
    uint32_t *members;
    size_t n_centroids;
    const float *points;
    const uint32_t *labels;
    size_t n_points;
    size_t width;
    size_t share; /* centroids for each task */
} AverageJob;

/* A task reads every label but owns its centroids, so sums need no locks and repeat exactly. */
static void average_share(const void *context, size_t task, void *scratch)
{
    const AverageJob job = *(const AverageJob *)context;
    size_t first = task * job.share;
    size_t count = ANN_MIN(job.share, job.n_centroids - first);
    double *sums = scratch;

    memset(sums, 0, count * job.width * sizeof(double));
    memset(job.counts + first, 0, count * sizeof(uint32_t));
    for (size_t p = 0; p < job.n_points; p++) {
        size_t c = job.labels[p] - first;

        if (c >= count)
            continue;
        job.counts[first + c]++;
        job.members[first + c] = (uint32_t)p;
        job.kernels->accumulate(sums + c * job.width, job.points + p * job.width, job.width);
    }
    for (size_t c = 0; c < count; c++)
        for (size_t i = 0; i < job.width && job.counts[first + c] > 0; i++)
            job.centroids[(first + c) * job.width + i] =
                (float)(sums[c * job.width + i] / job.counts[first + c]);
}

void ann_cpu_average(AnnQueue *queue, float *centroids, uint32_t *counts, uint32_t *members,
                     uint32_t n_centroids, const float *points, const uint32_t *labels,
                     size_t n_points, uint32_t width)
{
    size_t share = n_centroids / ann_cpu_threads() + 1;
    AverageJob job = {ann_cpu_kernels(queue),
                      centroids,
                      counts,
                      members,
                      n_centroids,
                      points,
                      labels,
                      n_points,
                      width,
                      share};

    ann_cpu_run(queue, (AnnLoop){.run = average_share,
                                 .job = &job,
                                 .n_tasks = ANN_DIV_CEIL(n_centroids, share),
                                 .scratch_bytes = share * width * sizeof(double)});
}
