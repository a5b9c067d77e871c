/*
 * Top-k selection by one block, for any k.
 *
 * A candidate is a key above a unique id in 64 bits, so comparing candidates breaks ties and no two
 * are equal. A source is a function from [0, n) to candidates. It is read several times.
 */
#ifndef ANN_CUDA_SELECT_CUH
#define ANN_CUDA_SELECT_CUH

#include "block.cuh"
#include "device/device.h"

constexpr uint32_t ANN_SELECT_BITS = 10;
constexpr uint32_t ANN_SELECT_THREADS = 1 << ANN_SELECT_BITS; /* one for each histogram bin */

/* Sorting a few candidates too many is cheaper than another histogram. */
constexpr uint32_t ANN_SELECT_SPARE = 32;

/* The most candidates that are kept in shared memory. More go to scratch. */
constexpr uint32_t ANN_SELECT_SHARED = 2048;

/* Up to here, counting each candidate's rank beats a sorting network and its barriers. */
constexpr uint32_t ANN_RANK_SORT_LIMIT = 256;

/* The key of something that must not be selected, and the threshold that admits everything else. */
constexpr uint32_t ANN_NO_KEY = UINT32_MAX;
constexpr uint64_t ANN_ADMIT_ALL = ((uint64_t)ANN_NO_KEY << 32) - 1;

/* Keys are ordered as their scores are. Adding zero merges the two zeros. */
static inline __device__ uint32_t ann_key(float score)
{
    uint32_t bits = __float_as_uint(fminf(score, INFINITY) + 0.0F);

    return bits >> 31 ? ~bits : bits | 0x80000000;
}

static inline __device__ float ann_key_score(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

static inline __device__ uint64_t ann_candidate(uint32_t key, uint32_t id)
{
    return (uint64_t)key << 32 | id;
}

static inline __device__ uint32_t ann_candidate_key(uint64_t candidate)
{
    return candidate >> 32;
}

static inline __device__ uint32_t ann_candidate_id(uint64_t candidate)
{
    return (uint32_t)candidate;
}

/* How much scratch one selection of k needs, in candidates. */
static inline __host__ __device__ size_t ann_select_overflow(uint32_t k)
{
    return k > ANN_SELECT_SHARED - ANN_SELECT_SPARE ? (size_t)k + ANN_SELECT_SPARE : 0;
}

/* Loads run ahead of their visits, which hides the latency that a lone block would suffer. */
template <typename Source, typename Visit>
static inline __device__ void ann_select_visit(Source source, uint32_t n, Visit visit)
{
    constexpr uint32_t AHEAD = 4;

    for (size_t first = threadIdx.x; first < n; first += AHEAD * ANN_SELECT_THREADS) {
        uint64_t candidates[AHEAD];

#pragma unroll
        for (uint32_t step = 0; step < AHEAD; step++) {
            size_t i = first + step * ANN_SELECT_THREADS;

            candidates[step] = i < n ? source((uint32_t)i) : UINT64_MAX;
        }
#pragma unroll
        for (uint32_t step = 0; step < AHEAD; step++)
            if (candidates[step] <= ANN_ADMIT_ALL)
                visit(candidates[step]);
    }
}

/* The candidates in [low, low + span], and how many there are. */
struct AnnSelectRange {
    uint64_t low;
    uint64_t span;
    uint32_t count;
};

template <typename Source>
static inline __device__ AnnSelectRange ann_select_range(Source source, uint32_t n)
{
    __shared__ uint3 warps[ANN_WARP];
    uint3 own = {ANN_NO_KEY, 0, 0};
    auto merge = [](uint3 part) {
        return make_uint3(__reduce_min_sync(ANN_ALL_LANES, part.x),
                          __reduce_max_sync(ANN_ALL_LANES, part.y),
                          __reduce_add_sync(ANN_ALL_LANES, part.z));
    };

    ann_select_visit(source, n, [&](uint64_t candidate) {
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
static inline __device__ AnnSelectRange ann_select_narrow(Source source, uint32_t n,
                                                          AnnSelectRange range, uint32_t *k)
{
    __shared__ uint32_t bins[ANN_SELECT_THREADS];
    __shared__ uint32_t found_bin, found_before, found_count;
    int shift = max(64 - __clzll(range.span) - (int)ANN_SELECT_BITS, 0);

    bins[threadIdx.x] = 0;
    __syncthreads();
    ann_select_visit(source, n, [&](uint64_t candidate) {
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
 * Radix selection. Returns a threshold that admits from k to k + spare candidates, or all if there
 * are fewer. Bins divide the range that the keys really span, so one or two passes usually do.
 */
template <typename Source>
static inline __device__ uint64_t ann_select_threshold(Source source, uint32_t n, uint32_t k,
                                                       uint32_t spare)
{
    if (n <= (uint64_t)k + spare)
        return ANN_ADMIT_ALL;

    AnnSelectRange range = ann_select_range(source, n);

    if (range.count <= k + spare)
        return ANN_ADMIT_ALL;
    do
        range = ann_select_narrow(source, n, range, &k);
    while (range.count > k + spare);
    return range.low + range.span;
}

/* Stores the candidates that a threshold admits, in any order, and returns their number. */
template <typename Source>
static inline __device__ uint32_t ann_select_gather(uint64_t *picks, Source source, uint32_t n,
                                                    uint64_t threshold)
{
    __shared__ uint32_t count;

    __syncthreads();
    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    ann_select_visit(source, n, [&](uint64_t candidate) {
        if (candidate <= threshold)
            picks[atomicAdd(&count, 1)] = candidate;
    });
    __syncthreads();
    return count;
}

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

/* Leaves the k lowest candidates in order at the start of picks, which has room for the spares. */
template <typename Source>
static inline __device__ uint32_t ann_select_sorted(uint64_t *picks, Source source, uint32_t n,
                                                    uint32_t k)
{
    uint64_t threshold = ann_select_threshold(source, n, k, ANN_SELECT_SPARE);
    uint32_t count = ann_select_gather(picks, source, n, threshold);

    if (count <= ANN_RANK_SORT_LIMIT)
        ann_rank_sort(picks, count);
    else
        ann_bitonic_sort(picks, count);
    return min(count, k);
}

#endif
