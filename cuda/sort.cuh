/* Sorting of distinct candidates by one block, in shared or global memory. */
#ifndef ANN_CUDA_SORT_CUH
#define ANN_CUDA_SORT_CUH

#include "candidate.cuh"

/* Up to here, counting each candidate's rank beats a sorting network and its barriers. */
constexpr uint32_t ANN_RANK_SORT_LIMIT = 256;

/* Orders each pair of positions that differ by mask, whose highest bit is `bit`. */
static inline __device__ void ann_bitonic_step(uint64_t *picks, uint32_t n, uint32_t bit,
                                               uint32_t mask)
{
    for (uint32_t pair = threadIdx.x;; pair += blockDim.x) {
        uint32_t low = 2 * pair - (pair & (bit - 1));
        uint32_t high = low ^ mask;

        if (low >= n)
            break;
        if (high < n) {
            uint64_t first = picks[low], second = picks[high];

            if (first > second) {
                picks[low] = second;
                picks[high] = first;
            }
        }
    }
    __syncthreads();
}

/* Every comparison points the same way, so n need not be a power of two. */
static inline __device__ void ann_bitonic_sort(uint64_t *picks, uint32_t n)
{
    for (size_t run = 1; run < n; run *= 2) {
        ann_bitonic_step(picks, n, run, 2 * run - 1);
        for (uint32_t bit = run / 2; bit > 0; bit /= 2)
            ann_bitonic_step(picks, n, bit, bit);
    }
}

static inline __device__ void ann_rank_sort(uint64_t *picks, uint32_t n)
{
    uint64_t own = 0;
    uint32_t rank = 0;

    if (threadIdx.x < n) {
        own = picks[threadIdx.x];
#pragma unroll 8
        for (uint32_t i = 0; i < n; i++)
            rank += picks[i] < own;
    }
    __syncthreads();
    if (threadIdx.x < n)
        picks[rank] = own;
    __syncthreads();
}

static inline __device__ void ann_sort(uint64_t *picks, uint32_t n)
{
    if (n <= min(blockDim.x, ANN_RANK_SORT_LIMIT))
        ann_rank_sort(picks, n);
    else
        ann_bitonic_sort(picks, n);
}

#endif
