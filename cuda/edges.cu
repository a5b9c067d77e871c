/* Operations on tables of row numbers, which never look at a vector. */
#include "block.cuh"
#include "device/formulas.h"
#include "operations.cuh"
#include "queue.cuh"

constexpr uint32_t INVERT_THREADS = 256;
constexpr uint32_t PRUNE_THREADS = 128;
constexpr uint32_t JOIN_THREADS = 32;
constexpr uint32_t TABLE_BITS = 10;
constexpr uint32_t TABLE_SLOTS = 1 << TABLE_BITS;

static_assert(TABLE_SLOTS >= 4 * ANN_MAX_NEIGHBOURS, "most lookups should end at the first slot");

static __global__ void invert_column_kernel(uint32_t *counts, uint32_t *rows,
                                            const uint32_t *starts, AnnLabels labels,
                                            uint32_t column)
{
    size_t row = ann_grid_thread();
    uint32_t label = row < labels.n_rows ? labels.data[row * labels.stride + column] : ANN_NO_ROW;

    if (label == ANN_NO_ROW)
        return;

    uint32_t place = atomicAdd(&counts[label], 1);

    if (starts && place < starts[label + 1] - starts[label])
        rows[starts[label] + place] = row;
}

void ann_cuda_invert(AnnQueue *queue, uint32_t *counts, uint32_t *rows, const uint32_t *starts,
                     const AnnLabels *labels)
{
    ann_cuda_zero(queue, counts, sizeof(uint32_t) * labels->n_labels);
    for (uint32_t column = 0; column < labels->width; column++)
        ann_launch(queue, invert_column_kernel,
                   {ANN_DIV_CEIL(labels->n_rows, INVERT_THREADS), INVERT_THREADS}, counts, rows,
                   starts, *labels, column);
}

/* One row's edges, and a hash table from their ends to their numbers. */
struct Edges {
    uint32_t ends[ANN_MAX_NEIGHBOURS];
    uint32_t detours[ANN_MAX_NEIGHBOURS];
    uint32_t keys[TABLE_SLOTS];
    uint8_t numbers[TABLE_SLOTS];
};

static __device__ uint32_t first_slot(uint32_t row)
{
    return row * 0x9E3779B1U >> (32 - TABLE_BITS);
}

static __device__ void load_edges(Edges *own, const uint32_t *ends, uint32_t k)
{
    for (uint32_t slot = threadIdx.x; slot < TABLE_SLOTS; slot += blockDim.x)
        own->keys[slot] = ANN_NO_ROW;
    __syncthreads();
    for (uint32_t j = threadIdx.x; j < k; j += blockDim.x) {
        uint32_t end = own->ends[j] = ends[j], slot = first_slot(end);

        own->detours[j] = end == ANN_NO_ROW ? k : 0;
        if (end == ANN_NO_ROW)
            continue;
        while (atomicCAS(&own->keys[slot], ANN_NO_ROW, end) != ANN_NO_ROW)
            slot = (slot + 1) % TABLE_SLOTS;
        own->numbers[slot] = j;
    }
    __syncthreads();
}

static __device__ void count_detours(Edges *own, const uint32_t *nearest, uint32_t k)
{
    for (uint32_t i = ann_warp(); i < k && own->ends[i] != ANN_NO_ROW; i += blockDim.x / ANN_WARP) {
        for (uint32_t r = ann_lane(); r < k; r += ANN_WARP) {
            uint32_t onward = nearest[(size_t)own->ends[i] * k + r], slot = first_slot(onward);

            while (own->keys[slot] != onward && own->keys[slot] != ANN_NO_ROW)
                slot = (slot + 1) % TABLE_SLOTS;
            if (own->keys[slot] != ANN_NO_ROW && own->numbers[slot] > max(i, r))
                atomicAdd(&own->detours[own->numbers[slot]], 1);
        }
    }
    __syncthreads();
}

static __global__ void __launch_bounds__(PRUNE_THREADS)
    prune_kernel(uint32_t *edges, uint32_t degree, const uint32_t *nearest, uint32_t k)
{
    __shared__ Edges own;
    size_t row = blockIdx.x;

    load_edges(&own, nearest + row * k, k);
    count_detours(&own, nearest, k);
    for (uint32_t j = threadIdx.x; j < k; j += blockDim.x) {
        uint32_t rank = 0, detours = own.detours[j];

        for (uint32_t other = 0; other < k; other++)
            rank += own.detours[other] < detours + (other < j);
        if (rank < degree)
            edges[row * degree + rank] = own.ends[j];
    }
}

void ann_cuda_prune(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *nearest,
                    uint32_t k, uint32_t n_rows)
{
    ann_launch(queue, prune_kernel, {n_rows, PRUNE_THREADS}, edges, degree, nearest, k);
}

/* Each thread joins a row, in shared memory since it reads both lists many times. */
static __global__ void __launch_bounds__(JOIN_THREADS)
    join_kernel(uint32_t *edges, uint32_t degree, const uint32_t *reverse, const uint32_t *counts,
                uint32_t room, uint32_t n_rows)
{
    extern __shared__ uint32_t lists[];
    uint32_t *own = lists + threadIdx.x * ((degree + room) | 1);
    size_t row = ann_grid_thread();

    if (row >= n_rows)
        return;

    uint32_t count = min(counts[row], room);

    for (uint32_t i = 0; i < degree + count; i++)
        own[i] = i < degree ? edges[row * degree + i] : reverse[row * room + i - degree];
    ann_join_edges(own, degree, own + degree, count);
    for (uint32_t i = 0; i < degree; i++)
        edges[row * degree + i] = own[i];
}

void ann_cuda_join(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *reverse,
                   const uint32_t *counts, uint32_t room, uint32_t n_rows)
{
    uint32_t shared_bytes = JOIN_THREADS * (degree + room + 1) * sizeof(uint32_t);

    ann_launch(queue, join_kernel, {ANN_DIV_CEIL(n_rows, JOIN_THREADS), JOIN_THREADS, shared_bytes},
               edges, degree, reverse, counts, room, n_rows);
}
