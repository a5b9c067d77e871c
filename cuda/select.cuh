/*
 * Top-k selection by one block, for any k. test/bench/kernels/selection.cu times the methods: heaps
 * win where k is 1, and for small k in a large batch. Radix selection takes the rest.
 */
#ifndef ANN_CUDA_SELECT_CUH
#define ANN_CUDA_SELECT_CUH

#include "select_heap.cuh"
#include "select_radix.cuh"
#include "sort.cuh"

/* The most threads that a selecting block has. */
constexpr uint32_t ANN_SELECT_THREADS = ANN_RADIX_THREADS;

constexpr uint32_t ANN_HEAP_MOST_K = 8;
constexpr uint32_t ANN_HEAP_LEAST_BATCH = 1000;
constexpr uint32_t ANN_HEAP_BATCH_THREADS = 128;

/* Sorting a few candidates too many is cheaper than another histogram. */
constexpr uint32_t ANN_SELECT_SPARE = 32;

/* The most candidates that are kept in shared memory. More go to scratch. */
constexpr uint32_t ANN_SELECT_SHARED = 2048;

struct AnnSelection {
    uint32_t count;
    uint64_t threshold; /* no pick is above it, and every other candidate is */
};

/* The size of a block that selects up to k. A small block means heaps. */
static inline uint32_t ann_select_threads(uint32_t n_blocks, uint32_t k)
{
    return k <= ANN_HEAP_MOST_K && n_blocks >= ANN_HEAP_LEAST_BATCH ? ANN_HEAP_BATCH_THREADS
                                                                    : ANN_SELECT_THREADS;
}

/* How much scratch one selection of k needs, in candidates. */
static inline __host__ __device__ size_t ann_select_overflow(uint32_t k)
{
    return k > ANN_SELECT_SHARED - ANN_SELECT_SPARE ? (size_t)k + ANN_SELECT_SPARE : 0;
}

template <typename Source>
static inline __device__ AnnSelection ann_select_by_heap(uint64_t *picks, Source source, uint32_t n,
                                                         uint32_t k)
{
    __shared__ uint64_t heaps[ANN_WARP];
    static_assert(ANN_HEAP_BATCH_THREADS / ANN_WARP * ANN_HEAP_MOST_K <= ANN_WARP);

    ann_heap_select(heaps, source, n, k);

    uint64_t threshold = heaps[0];
    uint64_t node = ann_lane() < k ? heaps[ann_lane()] : ANN_HEAP_VACANT;
    uint32_t taken = __ballot_sync(ANN_ALL_LANES, node != ANN_HEAP_VACANT);

    if (ann_warp() == 0 && node != ANN_HEAP_VACANT)
        picks[__popc(taken & ((1U << ann_lane()) - 1))] = node;
    __syncthreads();
    return {(uint32_t)__popc(taken), threshold};
}

/* Picks the lowest k to k + spare candidates, or all if there are fewer, in any order. */
template <typename Source>
static inline __device__ AnnSelection ann_select(uint64_t *picks, Source source, uint32_t n,
                                                 uint32_t k, uint32_t spare)
{
    if (k == 1 || blockDim.x < ANN_RADIX_THREADS)
        return ann_select_by_heap(picks, source, n, k);

    uint64_t threshold = ann_radix_threshold(source, n, k, spare);

    return {ann_radix_gather(picks, source, n, threshold), threshold};
}

/* Leaves the k lowest candidates in order at the start of picks, which has room for the spares. */
template <typename Source>
static inline __device__ uint32_t ann_select_sorted(uint64_t *picks, Source source, uint32_t n,
                                                    uint32_t k)
{
    uint32_t count = ann_select(picks, source, n, k, ANN_SELECT_SPARE).count;

    ann_sort(picks, count);
    return min(count, k);
}

#endif
