/* Selection by warp-wide 32-ary max-heaps. The children of node i are nodes 32i + 1 to 32i + 32. */
#ifndef ANN_CUDA_SELECT_HEAP_CUH
#define ANN_CUDA_SELECT_HEAP_CUH

#include "candidate.cuh"

/* Fills a heap's unused nodes. Whatever must not be selected is worse still, so it never enters. */
constexpr uint64_t ANN_HEAP_VACANT = ANN_ADMIT_ALL;

static inline __device__ uint64_t ann_warp_worst(uint64_t candidate)
{
    uint32_t key = __reduce_max_sync(ANN_ALL_LANES, ann_candidate_key(candidate));
    uint32_t id = ann_candidate_key(candidate) == key ? ann_candidate_id(candidate) : 0;

    return ann_candidate(key, __reduce_max_sync(ANN_ALL_LANES, id));
}

/* Each lane holds one child, and the largest moves up until the candidate is larger. */
static inline __device__ void ann_heap_replace_root(uint64_t *heap, uint32_t k, uint64_t candidate)
{
    uint32_t node = 0;

    for (uint32_t first = 1; first < k; first = node * ANN_WARP + 1) {
        uint64_t child = first + ann_lane() < k ? heap[first + ann_lane()] : 0;
        uint64_t largest = ann_warp_worst(child);

        if (largest <= candidate)
            break;
        __syncwarp();
        if (ann_lane() == 0)
            heap[node] = largest;
        node = first + __ffs(__ballot_sync(ANN_ALL_LANES, child == largest)) - 1;
    }
    __syncwarp();
    if (ann_lane() == 0)
        heap[node] = candidate;
    __syncwarp();
}

/* Each lane offers a candidate. Those no better than the root are dropped at once. */
static inline __device__ void ann_heap_offer(uint64_t *heap, uint32_t k, uint64_t own)
{
    while (uint32_t better = __ballot_sync(ANN_ALL_LANES, own < heap[0])) {
        uint32_t lane = __ffs(better) - 1;

        ann_heap_replace_root(heap, k, __shfl_sync(ANN_ALL_LANES, own, lane));
        own = ann_lane() == lane ? ANN_HEAP_VACANT : own;
    }
}

template <typename Source>
static inline __device__ void ann_heap_fill(uint64_t *heap, Source source, uint32_t n, uint32_t k)
{
    constexpr uint32_t AHEAD = 8;

    for (uint32_t i = ann_lane(); i < k; i += ANN_WARP)
        heap[i] = ANN_HEAP_VACANT;
    __syncwarp();
    for (size_t first = 0; first < n; first += AHEAD * blockDim.x) {
        uint64_t candidates[AHEAD];

#pragma unroll
        for (uint32_t step = 0; step < AHEAD; step++) {
            size_t i = first + step * blockDim.x + threadIdx.x;

            candidates[step] = i < n ? source((uint32_t)i) : ANN_HEAP_VACANT;
        }
#pragma unroll
        for (uint32_t step = 0; step < AHEAD; step++)
            ann_heap_offer(heap, k, candidates[step]);
    }
}

/*
 * Each warp fills a heap of k from its share of the source, and then heaps are merged in pairs, so
 * the warps number a power of two. The first heap ends up with the k lowest candidates.
 */
template <typename Source>
static inline __device__ void ann_heap_select(uint64_t *heaps, Source source, uint32_t n,
                                              uint32_t k)
{
    uint64_t *heap = heaps + ann_warp() * k;

    ann_heap_fill(heap, source, n, k);
    for (uint32_t apart = blockDim.x / ANN_WARP / 2; apart > 0; apart /= 2) {
        const uint64_t *other = heap + apart * k;

        __syncthreads();
        if (ann_warp() < apart)
            for (uint32_t i = ann_lane(); i < k + ann_lane(); i += ANN_WARP)
                ann_heap_offer(heap, k, i < k ? other[i] : ANN_HEAP_VACANT);
    }
    __syncthreads();
}

#endif
