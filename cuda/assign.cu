/* The nearest centroid of each point. The host cuts groups into pieces, one for each block. */
#include "candidate.cuh"
#include "float_tile.cuh"
#include "operations.cuh"
#include "queue.cuh"

constexpr uint32_t NARROW_WIDTH = 16;
constexpr uint32_t NARROW_THREADS = 256;
constexpr uint32_t NARROW_OWN_POINTS = 4;
constexpr uint32_t NARROW_CENTROIDS = 256; /* in shared memory at a time */

struct Assignment {
    uint32_t *labels;
    const float *points;
    const float *centroids;
    const float *centroid_norms2;
    const AnnGroup *pieces;
    uint32_t width;
};

struct Nearest {
    float score = INFINITY;
    uint32_t centroid = 0; /* within the group */
};

/* Offers must come in rising order, so that a tie goes to the first centroid. */
static __device__ void offer(Nearest *nearest, float score, uint32_t centroid)
{
    if (score < nearest->score)
        *nearest = {score, centroid};
}

/* The pieces are in host memory, so only one thread reads this block's. */
static __device__ const AnnGroup &load_piece(const Assignment &assignment)
{
    __shared__ AnnGroup piece;

    if (threadIdx.x == 0)
        piece = assignment.pieces[blockIdx.x];
    __syncthreads();
    return piece;
}

/* A narrow vector, padded with zeros. */
template <uint32_t WIDTH> struct alignas(ANN_MIN(WIDTH, 4) * sizeof(float)) Narrow {
    float values[WIDTH];
};

template <uint32_t WIDTH>
static __device__ Narrow<WIDTH> load_narrow(const float *matrix, size_t row, uint32_t width)
{
    Narrow<WIDTH> vector;

#pragma unroll
    for (uint32_t i = 0; i < WIDTH; i++)
        vector.values[i] = i < width ? matrix[row * width + i] : 0;
    return vector;
}

template <uint32_t WIDTH> static __device__ float distance2(Narrow<WIDTH> a, Narrow<WIDTH> b)
{
    float sum = 0;

#pragma unroll
    for (uint32_t i = 0; i < WIDTH; i++)
        sum += (a.values[i] - b.values[i]) * (a.values[i] - b.values[i]);
    return sum;
}

/* Points stay in registers while centroids are broadcast from shared memory. */
template <uint32_t WIDTH>
static __global__ void __launch_bounds__(NARROW_THREADS) assign_narrow_kernel(Assignment assignment)
{
    __shared__ Narrow<WIDTH> centroids[NARROW_CENTROIDS];
    AnnGroup piece = load_piece(assignment);
    Narrow<WIDTH> points[NARROW_OWN_POINTS];
    Nearest nearest[NARROW_OWN_POINTS];

#pragma unroll
    for (uint32_t i = 0; i < NARROW_OWN_POINTS; i++) {
        size_t point = ANN_MIN(i * NARROW_THREADS + threadIdx.x, piece.n_points - 1);

        points[i] =
            load_narrow<WIDTH>(assignment.points, piece.first_point + point, assignment.width);
    }
    for (uint32_t first = 0; first < piece.n_centroids; first += NARROW_CENTROIDS) {
        uint32_t count = min(NARROW_CENTROIDS, piece.n_centroids - first);

        for (uint32_t j = threadIdx.x; j < count; j += NARROW_THREADS)
            centroids[j] = load_narrow<WIDTH>(assignment.centroids,
                                              piece.first_centroid + first + j, assignment.width);
        __syncthreads();
#pragma unroll 4
        for (uint32_t j = 0; j < count; j++)
#pragma unroll
            for (uint32_t i = 0; i < NARROW_OWN_POINTS; i++)
                offer(&nearest[i], distance2(points[i], centroids[j]), first + j);
        __syncthreads();
    }
#pragma unroll
    for (uint32_t i = 0, point = threadIdx.x; i < NARROW_OWN_POINTS; i++, point += NARROW_THREADS)
        if (point < piece.n_points)
            assignment.labels[piece.first_point + point] =
                piece.first_centroid + nearest[i].centroid;
}

/* Merges what the threads that share a tile's row have found into that row's best candidate. */
static __device__ void merge_nearest(uint64_t *best, Nearest nearest)
{
    uint64_t candidate = ann_candidate(ann_key(nearest.score), nearest.centroid);

#pragma unroll
    for (uint32_t distance = ANN_TILE_SIDE / 2; distance > 0; distance /= 2)
        candidate = min(candidate, __shfl_xor_sync(ANN_ALL_LANES, candidate, distance));
    if (threadIdx.x % ANN_TILE_SIDE == 0)
        *best = min(*best, candidate);
}

/* Ranks centroids by |c|^2 - 2 p . c, a tile at a time, so no score reaches memory. */
template <uint32_t OWN_COLUMNS>
static __global__ void __launch_bounds__(ANN_TILE_THREADS, 2)
    assign_wide_kernel(Assignment assignment)
{
    __shared__ uint64_t best[ANN_TILE_ROWS];
    const AnnGroup &piece = load_piece(assignment);
    size_t width = assignment.width;

    if (threadIdx.x < ANN_TILE_ROWS)
        best[threadIdx.x] = UINT64_MAX;
    for (uint32_t first = 0; first < piece.n_centroids; first += ANN_TILE_SIDE * OWN_COLUMNS) {
        float sums[ANN_TILE_OWN_ROWS][OWN_COLUMNS] = {};
        Nearest nearest[ANN_TILE_OWN_ROWS];

        ann_float_products<ANN_MATRIX_ROWS>(
            sums, {assignment.points + piece.first_point * width, width, piece.n_points},
            {assignment.centroids + (piece.first_centroid + first) * width, width,
             piece.n_centroids - first},
            assignment.width);
#pragma unroll
        for (uint32_t j = 0; j < OWN_COLUMNS; j++) {
            uint32_t centroid = first + ann_tile_column(j);
            float norm2 = centroid < piece.n_centroids
                              ? assignment.centroid_norms2[piece.first_centroid + centroid]
                              : INFINITY;

#pragma unroll
            for (uint32_t i = 0; i < ANN_TILE_OWN_ROWS; i++)
                offer(&nearest[i], norm2 - 2 * sums[i][j], centroid);
        }
#pragma unroll
        for (uint32_t i = 0; i < ANN_TILE_OWN_ROWS; i++)
            merge_nearest(&best[ann_tile_row(i)], nearest[i]);
    }
    __syncthreads();
    if (threadIdx.x < piece.n_points)
        assignment.labels[piece.first_point + threadIdx.x] =
            piece.first_centroid + ann_candidate_id(best[threadIdx.x]);
}

struct Census {
    size_t n_pieces;
    uint32_t most_centroids; /* in one group */
    uint32_t end_centroid;
};

/* Counts the pieces, and writes them unless pieces is NULL. */
static Census cut_groups(AnnGroup *pieces, const AnnGroup *groups, uint32_t n_groups,
                         size_t piece_points)
{
    Census census = {};

    for (const AnnGroup *group = groups; group < groups + n_groups; group++)
        for (size_t first = 0; first < group->n_points; first += piece_points) {
            if (pieces)
                pieces[census.n_pieces] = {group->first_point + first,
                                           ANN_MIN(piece_points, group->n_points - first),
                                           group->first_centroid, group->n_centroids};
            census.n_pieces++;
            census.most_centroids = ANN_MAX(census.most_centroids, group->n_centroids);
            census.end_centroid =
                ANN_MAX(census.end_centroid, group->first_centroid + group->n_centroids);
        }
    return census;
}

static void launch_narrow(AnnQueue *queue, Assignment assignment, Census census)
{
    auto kernel = assignment.width <= 2   ? assign_narrow_kernel<2>
                  : assignment.width <= 4 ? assign_narrow_kernel<4>
                  : assignment.width <= 8 ? assign_narrow_kernel<8>
                                          : assign_narrow_kernel<NARROW_WIDTH>;

    ann_launch(queue, kernel, {(uint32_t)census.n_pieces, NARROW_THREADS}, assignment);
}

static void launch_wide(AnnQueue *queue, Assignment assignment, Census census)
{
    float *norms2 = (float *)ann_cuda_scratch(queue, census.end_centroid * sizeof(float));
    AnnRows centroids = {(float *)assignment.centroids, assignment.width, nullptr};
    auto kernel =
        census.most_centroids <= 4 * ANN_TILE_SIDE ? assign_wide_kernel<4> : assign_wide_kernel<8>;

    ann_cuda_norms(queue, norms2, centroids, census.end_centroid, assignment.width);
    assignment.centroid_norms2 = norms2;
    ann_launch(queue, kernel, {(uint32_t)census.n_pieces, ANN_TILE_THREADS}, assignment);
}

void ann_cuda_assign(AnnQueue *queue, uint32_t *labels, const float *points, const float *centroids,
                     uint32_t width, const AnnGroup *host_groups, uint32_t n_groups)
{
    bool is_narrow = width <= NARROW_WIDTH;
    size_t piece_points = is_narrow ? NARROW_THREADS * NARROW_OWN_POINTS : ANN_TILE_ROWS;
    Census census = cut_groups(nullptr, host_groups, n_groups, piece_points);
    AnnGroup *pieces = (AnnGroup *)ann_cuda_staging(queue, census.n_pieces * sizeof(AnnGroup));
    Assignment assignment = {labels, points, centroids, nullptr, pieces, width};

    if (!pieces)
        return;
    cut_groups(pieces, host_groups, n_groups, piece_points);
    if (is_narrow)
        launch_narrow(queue, assignment, census);
    else
        launch_wide(queue, assignment, census);
    ann_cuda_finish(queue);
}
