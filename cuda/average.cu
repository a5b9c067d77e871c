/* The mean of each centroid's points. Sums are in double, so their order barely shows. */
#include "block.cuh"
#include "operations.cuh"
#include "queue.cuh"

constexpr uint32_t AVERAGE_THREADS = 256;
constexpr uint32_t BLOCKS_PER_MULTIPROCESSOR = 8;

/* The columns that are averaged at one time, which bounds the scratch. */
struct Columns {
    uint32_t first;
    uint32_t count;
    uint32_t width;
};

struct Span {
    size_t first;
    size_t end;
};

/* Neighbouring points share few centroids, so blocks work far apart to keep from contending. */
static __device__ Span block_points(size_t n_points)
{
    size_t share = ANN_DIV_CEIL(n_points, gridDim.x);

    return {blockIdx.x * share, ANN_MIN((blockIdx.x + 1) * share, n_points)};
}

static __global__ void count_members_kernel(uint32_t *counts, uint32_t *members,
                                            const uint32_t *labels, size_t n_points)
{
    Span span = block_points(n_points);

    for (size_t point = span.first + threadIdx.x; point < span.end; point += AVERAGE_THREADS) {
        uint32_t label = labels[point];

        atomicAdd(&counts[label], 1);
        atomicMax(&members[label], (uint32_t)point);
    }
}

static __global__ void sum_points_kernel(double *__restrict__ sums,
                                         const float *__restrict__ points,
                                         const uint32_t *__restrict__ labels, size_t n_points,
                                         Columns columns)
{
    Span span = block_points(n_points);
    uint32_t lanes = min(columns.count, ANN_WARP);
    uint32_t n_teams = AVERAGE_THREADS / lanes, team = threadIdx.x / lanes;

    if (team >= n_teams)
        return;
    for (size_t point = span.first + team; point < span.end; point += n_teams) {
        const float *from = points + point * columns.width + columns.first;
        double *to = sums + (size_t)labels[point] * columns.count;

#pragma unroll 4
        for (uint32_t i = threadIdx.x % lanes; i < columns.count; i += lanes)
            atomicAdd(&to[i], (double)from[i]);
    }
}

static __global__ void divide_kernel(float *centroids, const double *sums, const uint32_t *counts,
                                     uint32_t n_centroids, Columns columns)
{
    size_t i = ann_grid_thread();
    size_t centroid = i / columns.count;

    if (centroid < n_centroids && counts[centroid] > 0)
        centroids[centroid * columns.width + columns.first + i % columns.count] =
            (float)(sums[i] / counts[centroid]);
}

void ann_cuda_average(AnnQueue *queue, float *centroids, uint32_t *counts, uint32_t *members,
                      uint32_t n_centroids, const float *points, const uint32_t *labels,
                      size_t n_points, uint32_t width)
{
    if (n_centroids == 0)
        return;

    size_t column_bytes = n_centroids * sizeof(double);
    uint32_t step = ANN_MIN(ANN_MAX(ANN_SCRATCH_BYTES / column_bytes, 1), width);
    double *sums = (double *)ann_cuda_scratch(queue, step * column_bytes);
    AnnGrid card = {ann_cuda_device(queue)->n_multiprocessors * BLOCKS_PER_MULTIPROCESSOR,
                    AVERAGE_THREADS};

    ann_cuda_zero(queue, counts, n_centroids * sizeof(*counts));
    ann_cuda_zero(queue, members, n_centroids * sizeof(*members));
    ann_launch(queue, count_members_kernel, card, counts, members, labels, n_points);
    for (uint32_t first = 0; first < width; first += step) {
        Columns columns = {first, ANN_MIN(step, width - first), width};
        uint32_t blocks = ANN_DIV_CEIL((size_t)n_centroids * columns.count, AVERAGE_THREADS);

        ann_cuda_zero(queue, sums, columns.count * column_bytes);
        ann_launch(queue, sum_points_kernel, card, sums, points, labels, n_points, columns);
        ann_launch(queue, divide_kernel, {blocks, AVERAGE_THREADS}, centroids, sums, counts,
                   n_centroids, columns);
    }
}
