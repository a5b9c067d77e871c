/* Radix selection by a block of ANN_RADIX_THREADS, for any k. It reads its source several times. */
#ifndef ANN_CUDA_SELECT_RADIX_CUH
#define ANN_CUDA_SELECT_RADIX_CUH

#include "candidate.cuh"

constexpr uint32_t ANN_RADIX_BITS = 10;
constexpr uint32_t ANN_RADIX_THREADS = 1 << ANN_RADIX_BITS; /* one for each histogram bin */

/* Loads run ahead of their visits, which hides the latency that a lone block would suffer. */
template <typename Source, typename Visit>
static inline __device__ void ann_radix_visit(Source source, uint32_t n, Visit visit)
{
    constexpr uint32_t AHEAD = 4;

    for (size_t first = threadIdx.x; first < n; first += AHEAD * ANN_RADIX_THREADS) {
        uint64_t candidates[AHEAD];

#pragma unroll
        for (uint32_t step = 0; step < AHEAD; step++) {
            size_t i = first + step * ANN_RADIX_THREADS;

            candidates[step] = i < n ? source((uint32_t)i) : UINT64_MAX;
        }
#pragma unroll
        for (uint32_t step = 0; step < AHEAD; step++)
            if (candidates[step] <= ANN_ADMIT_ALL)
                visit(candidates[step]);
    }
}

/* The candidates in [low, low + span], and how many there are. */
struct AnnRadixRange {
    uint64_t low;
    uint64_t span;
    uint32_t count;
};

template <typename Source>
static inline __device__ AnnRadixRange ann_radix_range(Source source, uint32_t n)
{
    __shared__ uint3 warps[ANN_WARP];
    uint3 own = {ANN_NO_KEY, 0, 0};
    auto merge = [](uint3 part) {
        return make_uint3(__reduce_min_sync(ANN_ALL_LANES, part.x),
                          __reduce_max_sync(ANN_ALL_LANES, part.y),
                          __reduce_add_sync(ANN_ALL_LANES, part.z));
    };

    ann_radix_visit(source, n, [&](uint64_t candidate) {
        uint32_t key = ann_candidate_key(candidate);

        own = {min(own.x, key), max(own.y, key), own.z + 1};
    });
    own = merge(own);
    __syncthreads();
    if (ann_lane() == 0)
        warps[ann_warp()] = own;
    __syncthreads();

    uint3 all = merge(warps[ann_lane()]);

    return {ann_candidate(all.x, 0), ann_candidate(all.y - all.x, UINT32_MAX), all.z};
}

/* Narrows a range to the bin that holds its k-th candidate, and takes earlier bins off k. */
template <typename Source>
static inline __device__ AnnRadixRange ann_radix_narrow(Source source, uint32_t n,
                                                        AnnRadixRange range, uint32_t *k)
{
    __shared__ uint32_t bins[ANN_RADIX_THREADS];
    __shared__ uint32_t found_bin, found_before, found_count;
    int shift = max(64 - __clzll(range.span) - (int)ANN_RADIX_BITS, 0);

    bins[threadIdx.x] = 0;
    __syncthreads();
    ann_radix_visit(source, n, [&](uint64_t candidate) {
        if (candidate - range.low <= range.span)
            atomicAdd(&bins[(candidate - range.low) >> shift], 1);
    });
    __syncthreads();

    uint32_t count = bins[threadIdx.x];
    uint32_t before = ann_block_prefix(count);

    if (before < *k && *k <= before + count) {
        found_bin = threadIdx.x;
        found_before = before;
        found_count = count;
    }
    __syncthreads();
    *k -= found_before;
    return {range.low + ((uint64_t)found_bin << shift), (1ULL << shift) - 1, found_count};
}

/*
 * Returns a threshold that admits from k to k + spare candidates, or all if there
 * are fewer. Bins divide the range that the keys really span, so one or two passes usually do.
 */
template <typename Source>
static inline __device__ uint64_t ann_radix_threshold(Source source, uint32_t n, uint32_t k,
                                                      uint32_t spare)
{
    if (n <= (uint64_t)k + spare)
        return ANN_ADMIT_ALL;

    AnnRadixRange range = ann_radix_range(source, n);

    if (range.count <= k + spare)
        return ANN_ADMIT_ALL;
    do
        range = ann_radix_narrow(source, n, range, &k);
    while (range.count > k + spare);
    return range.low + range.span;
}

/* Stores the candidates that a threshold admits, in any order, and returns their number. */
template <typename Source>
static inline __device__ uint32_t ann_radix_gather(uint64_t *picks, Source source, uint32_t n,
                                                   uint64_t threshold)
{
    __shared__ uint32_t count;

    __syncthreads();
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    ann_radix_visit(source, n, [&](uint64_t candidate) {
        if (candidate <= threshold)
            picks[atomicAdd(&count, 1)] = candidate;
    });
    __syncthreads();
    return count;
}

#endif
