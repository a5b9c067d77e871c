/*
 * What selections work on. A candidate is a key above a unique id in 64 bits, so comparing
 * candidates breaks ties and no two are equal. A source is a function from [0, n) to candidates.
 */
#ifndef ANN_CUDA_CANDIDATE_CUH
#define ANN_CUDA_CANDIDATE_CUH

#include "block.cuh"

/* The key of something that must not be selected, and the threshold that admits everything else. */
constexpr uint32_t ANN_NO_KEY = UINT32_MAX;
constexpr uint64_t ANN_ADMIT_ALL = ((uint64_t)ANN_NO_KEY << 32) - 1;

/* Keys are ordered as their scores are. NaN counts as infinite, and the two zeros as one. */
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

#endif
