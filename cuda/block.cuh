/* Sums, maxima and scans across a warp or a block. Every thread calls them, and gets the result. */
#ifndef ANN_CUDA_BLOCK_CUH
#define ANN_CUDA_BLOCK_CUH

#include <stdint.h>

constexpr uint32_t ANN_WARP = 32;
constexpr uint32_t ANN_ALL_LANES = 0xffffffff;

static inline __device__ uint32_t ann_lane()
{
    return threadIdx.x % ANN_WARP;
}

static inline __device__ uint32_t ann_warp()
{
    return threadIdx.x / ANN_WARP;
}

static inline __device__ size_t ann_grid_thread()
{
    return (size_t)blockIdx.x * blockDim.x + threadIdx.x;
}

template <typename T> static inline __device__ T ann_warp_sum(T value)
{
#pragma unroll
    for (uint32_t distance = ANN_WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ANN_ALL_LANES, value, distance);
    return value;
}

/* Gives lane i the value that warp i offers, or zero where there is no such warp. */
template <typename T> static inline __device__ T ann_exchange_warps(T value)
{
    __shared__ T values[ANN_WARP];

    __syncthreads();
    if (ann_lane() == ANN_WARP - 1)
        values[ann_warp()] = value;
    __syncthreads();
    return ann_lane() < blockDim.x / ANN_WARP ? values[ann_lane()] : 0;
}

template <typename T> static inline __device__ T ann_block_sum(T value)
{
    return ann_warp_sum(ann_exchange_warps(ann_warp_sum(value)));
}

/* The largest magnitude. Floats without a sign are ordered as their bits are. */
static inline __device__ float ann_block_peak(float value)
{
    uint32_t bits = __reduce_max_sync(ANN_ALL_LANES, __float_as_uint(fabsf(value)));

    return __uint_as_float(__reduce_max_sync(ANN_ALL_LANES, ann_exchange_warps(bits)));
}

/* The sum over the threads before this one. */
static inline __device__ uint32_t ann_block_prefix(uint32_t value)
{
    uint32_t sum = value;

#pragma unroll
    for (uint32_t distance = 1; distance < ANN_WARP; distance *= 2) {
        uint32_t earlier = __shfl_up_sync(ANN_ALL_LANES, sum, distance);

        sum += ann_lane() >= distance ? earlier : 0;
    }

    uint32_t warp_sum = ann_exchange_warps(sum);

    return sum - value + __reduce_add_sync(ANN_ALL_LANES, ann_lane() < ann_warp() ? warp_sum : 0);
}

/* A power of two above peak, such that both it and its inverse are normal floats. */
static inline __device__ float ann_scale_above(float peak)
{
    return __uint_as_float(min((__float_as_uint(peak) >> 23) + 1, 253U) << 23);
}

/* At least the root of the exact sum, given a sum of squares that was rounded in double. */
static inline __device__ float ann_root_above(double squares)
{
    return __double2float_ru(sqrt(squares) * (1 + 0x1p-30));
}

#endif
