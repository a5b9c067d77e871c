/*
 * Hopper's asynchronous products. Four warps each give 16 rows in registers, laid out as for one
 * warp's product, and share 64 lines of shared memory, which the tensor cores read by themselves.
 */
#ifndef ANN_CUDA_WARPGROUP_CUH
#define ANN_CUDA_WARPGROUP_CUH

#include <stdint.h>
#include <type_traits>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool ANN_HAS_WARPGROUPS = true;
#else
constexpr bool ANN_HAS_WARPGROUPS = false;
#endif

constexpr uint32_t ANN_WARPGROUP_WARPS = 4;
constexpr uint32_t ANN_WARPGROUP_LINES = 64;

/* Lets the tensor cores see what this thread has put in shared memory. A barrier must follow. */
static inline __device__ void ann_warpgroup_publish()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

static inline __device__ void ann_warpgroup_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/*
 * Lines have 128 bytes, with chunks as ann_chunk_offset() places them from a multiple of 1,024.
 * Sums in floats are of halves, and those in integers of bytes.
 */
template <typename Sum>
static inline __device__ void ann_warpgroup_mma(Sum (*sums)[4], const uint32_t (&rows)[4],
                                                uint32_t lines)
{
    constexpr uint64_t SWIZZLED = 1ULL << 62, EIGHT_LINES = uint64_t{1024 / 16} << 32;
    uint64_t descriptor = SWIZZLED | EIGHT_LINES | 1U << 16 | lines % (1U << 18) / 16;

#define ANN_FOUR(place, i)                                                                         \
    place(sums[i][0]), place(sums[i][1]), place(sums[i][2]), place(sums[i][3])
#define ANN_MMA(kind, flags, place)                                                                \
    asm volatile(                                                                                  \
        "wgmma.mma_async.sync.aligned." kind                                                       \
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                 \
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "        \
        "{%32, %33, %34, %35}, %36, " flags ";"                                                    \
        : ANN_FOUR(place, 0), ANN_FOUR(place, 1), ANN_FOUR(place, 2), ANN_FOUR(place, 3),          \
          ANN_FOUR(place, 4), ANN_FOUR(place, 5), ANN_FOUR(place, 6), ANN_FOUR(place, 7)           \
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor)                  \
        : "memory")
    if constexpr (std::is_integral_v<Sum>)
        ANN_MMA("m64n64k32.s32.s8.s8", "1", "+r");
    else
        ANN_MMA("m64n64k16.f32.f16.f16", "1, 1, 1, 0", "+f");
#undef ANN_MMA
#undef ANN_FOUR
}

static inline __device__ void ann_warpgroup_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Naming the sums keeps the compiler from reading them any sooner. */
template <typename Sum>
static __device__ __forceinline__ void ann_warpgroup_await(Sum *sums, uint32_t count)
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (uint32_t i = 0; i < count; i++)
        if constexpr (std::is_integral_v<Sum>)
            asm volatile("" : "+r"(sums[i])::"memory");
        else
            asm volatile("" : "+f"(sums[i])::"memory");
}

#endif
