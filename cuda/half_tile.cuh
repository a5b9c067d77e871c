/*
 * A block's tile of fp16 products on the tensor cores, summed in float32. Every shape does the same
 * arithmetic in the same order, so a product does not depend on the shape that computed it.
 *
 * Bytes and bit strings are laid out in registers as halves are, so the same tile multiplies those
 * and counts the common ones of these, in integers. Strides still count halves.
 */
#ifndef ANN_CUDA_HALF_TILE_CUH
#define ANN_CUDA_HALF_TILE_CUH

#include <type_traits>

#include "block.cuh"
#include "device/device.h"
#include "warpgroup.cuh"

/* A stage holds one 128-byte line of each row and query, as eight chunks of eight halves. */
constexpr uint32_t ANN_LINE_CHUNKS = 8;
constexpr uint32_t ANN_CHUNK_HALVES = 8;
constexpr uint32_t ANN_LINE_BYTES = ANN_LINE_CHUNKS * sizeof(uint4);
constexpr uint32_t ANN_LINE_HALVES = ANN_LINE_CHUNKS * ANN_CHUNK_HALVES;

template <AnnEncoding ENCODING_, uint32_t ROWS_, uint32_t QUERIES_, uint32_t WARP_ROWS_,
          uint32_t WARP_QUERIES_, uint32_t STAGES_>
struct AnnHalfTile {
    using Sum = std::conditional_t<ENCODING_ == ANN_ENCODING_HALVES, float, int>;

    static constexpr AnnEncoding ENCODING = ENCODING_;
    static constexpr uint32_t ROWS = ROWS_;
    static constexpr uint32_t QUERIES = QUERIES_;
    static constexpr uint32_t WARP_ROWS = WARP_ROWS_;
    static constexpr uint32_t WARP_QUERIES = WARP_QUERIES_;
    static constexpr uint32_t STAGES = STAGES_;
    static constexpr uint32_t THREADS = ROWS / WARP_ROWS * (QUERIES / WARP_QUERIES) * ANN_WARP;
    static constexpr uint32_t STAGE_BYTES = (ROWS + QUERIES) * ANN_LINE_BYTES;
    static constexpr uint32_t SHARED_BYTES = STAGES * STAGE_BYTES;

    Sum sums[WARP_ROWS / 16][WARP_QUERIES / 8][4];

    static __device__ uint32_t warp_row()
    {
        return ann_warp() % (ROWS / WARP_ROWS) * WARP_ROWS;
    }

    static __device__ uint32_t warp_query()
    {
        return ann_warp() / (ROWS / WARP_ROWS) * WARP_QUERIES;
    }

    /* A thread has the products of WARP_ROWS / 8 rows with WARP_QUERIES / 4 queries. */
    static __device__ uint32_t row(uint32_t i)
    {
        return warp_row() + i * 8 + ann_lane() / 4;
    }

    static __device__ uint32_t query(uint32_t j)
    {
        return warp_query() + j / 2 * 8 + ann_lane() % 4 * 2 + j % 2;
    }

    __device__ float product(uint32_t i, uint32_t j) const
    {
        return (float)sums[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
};

/* Vectors from the tile's first on. Those from count on are taken as zero. */
struct AnnHalfVectors {
    const uint16_t *first;
    uint32_t count;
};

/* A vector for each of the tile's lines, by its number in a matrix. */
struct AnnListedVectors {
    const uint16_t *matrix;
    const uint32_t *numbers;
};

/* The XOR puts the same chunk of eight neighbouring lines in eight different banks. */
static inline __device__ uint32_t ann_chunk_offset(uint32_t line, uint32_t chunk)
{
    return line * ANN_LINE_BYTES + (chunk ^ line % 8) * sizeof(uint4);
}

/* Where the chunk is absent, this writes zeros and reads nothing. */
static inline __device__ void ann_fetch_chunk(uint32_t to, const uint16_t *from, bool is_absent)
{
    asm volatile("{ .reg .pred absent; setp.ne.u32 absent, %2, 0;"
                 "  cp.async.cg.shared.global [%0], [%1], 16, absent; }"
                 :
                 : "r"(to), "l"(from), "r"((uint32_t)is_absent)
                 : "memory");
}

template <uint32_t LINES, uint32_t THREADS>
static inline __device__ void ann_fetch_lines(uint32_t to, AnnHalfVectors vectors, uint32_t stride,
                                              uint32_t step)
{
    uint32_t line = threadIdx.x / ANN_LINE_CHUNKS, chunk = threadIdx.x % ANN_LINE_CHUNKS;
    uint32_t column = step * ANN_LINE_HALVES + chunk * ANN_CHUNK_HALVES;
    const uint16_t *from = vectors.first + (line * stride + column);
    int lines_left = column < stride ? (int)min(vectors.count, LINES) - (int)line : 0;

#pragma unroll
    for (uint32_t i = 0; i < LINES; i += THREADS / ANN_LINE_CHUNKS)
        ann_fetch_chunk(to + ann_chunk_offset(line + i % 8, chunk) + i / 8 * 8 * ANN_LINE_BYTES,
                        from + (size_t)i * stride, (int)i >= lines_left);
}

template <uint32_t LINES, uint32_t THREADS>
static inline __device__ void ann_fetch_lines(uint32_t to, AnnListedVectors vectors,
                                              uint32_t stride, uint32_t step)
{
    uint32_t line = threadIdx.x / ANN_LINE_CHUNKS, chunk = threadIdx.x % ANN_LINE_CHUNKS;
    uint32_t column = step * ANN_LINE_HALVES + chunk * ANN_CHUNK_HALVES;

#pragma unroll
    for (uint32_t i = 0; i < LINES; i += THREADS / ANN_LINE_CHUNKS)
        ann_fetch_chunk(to + ann_chunk_offset(line + i, chunk),
                        vectors.matrix + (size_t)vectors.numbers[line + i] * stride + column,
                        column >= stride);
}

static inline __device__ void ann_load_fragments(uint32_t (&to)[4], uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

template <AnnEncoding ENCODING, typename Sum>
static inline __device__ void ann_mma(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                      uint32_t b1)
{
#define ANN_MMA(kind, place)                                                                       \
    asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                 \
        "{%0, %1, %2, %3};"                                                                        \
        : place(sums[0]), place(sums[1]), place(sums[2]), place(sums[3])                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (ENCODING == ANN_ENCODING_BITS)
        ANN_MMA("m16n8k256.row.col.s32.b1.b1.s32.and.popc", "+r");
    else if constexpr (ENCODING == ANN_ENCODING_BYTES)
        ANN_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    else
        ANN_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#undef ANN_MMA
}

template <typename Tile>
static inline __device__ void ann_load_rows(uint32_t (&rows)[Tile::WARP_ROWS / 16][4],
                                            uint32_t stage, uint32_t chunk)
{
    uint32_t address =
        stage + ann_chunk_offset(Tile::warp_row() + ann_lane() % 16, chunk + ann_lane() / 16);

#pragma unroll
    for (uint32_t m = 0; m < Tile::WARP_ROWS / 16; m++)
        ann_load_fragments(rows[m], address + m * 16 * ANN_LINE_BYTES);
}

/* Adds the products over two chunks of a stage. */
template <typename Tile>
static inline __device__ void ann_multiply_chunks(Tile *tile, uint32_t stage, uint32_t chunk)
{
    uint32_t lane = ann_lane();
    uint32_t query_line = Tile::ROWS + Tile::warp_query() + lane / 16 * 8 + lane % 8;
    uint32_t query_address = stage + ann_chunk_offset(query_line, chunk + lane / 8 % 2);
    uint32_t rows[Tile::WARP_ROWS / 16][4];

    ann_load_rows<Tile>(rows, stage, chunk);
#pragma unroll
    for (uint32_t n = 0; n < Tile::WARP_QUERIES / 16; n++) {
        uint32_t queries[4];

        ann_load_fragments(queries, query_address + n * 16 * ANN_LINE_BYTES);
#pragma unroll
        for (uint32_t m = 0; m < Tile::WARP_ROWS / 16; m++) {
            ann_mma<Tile::ENCODING>(tile->sums[m][2 * n], rows[m], queries[0], queries[1]);
            ann_mma<Tile::ENCODING>(tile->sums[m][2 * n + 1], rows[m], queries[2], queries[3]);
        }
    }
}

/* These two add the products over a stage, and call `meanwhile` once the tensor cores are busy. */
template <typename Tile, typename Work>
static inline __device__ void ann_multiply_by_warps(Tile *tile, uint32_t stage, Work meanwhile)
{
    __syncthreads();
    ann_multiply_chunks(tile, stage, 0);
    meanwhile();
#pragma unroll
    for (uint32_t chunk = 2; chunk < ANN_LINE_CHUNKS; chunk += 2)
        ann_multiply_chunks(tile, stage, chunk);
}

template <typename Tile, typename Work>
static inline __device__ void ann_multiply_by_warpgroups(Tile *tile, uint32_t stage, Work meanwhile)
{
    uint32_t queries = stage + (Tile::ROWS + Tile::warp_query()) * ANN_LINE_BYTES;
    uint32_t rows[ANN_LINE_CHUNKS / 2][Tile::WARP_ROWS / 16][4];

    ann_warpgroup_publish();
    __syncthreads();
#pragma unroll
    for (uint32_t chunk = 0; chunk < ANN_LINE_CHUNKS; chunk += 2)
        ann_load_rows<Tile>(rows[chunk / 2], stage, chunk);
    ann_warpgroup_begin();
#pragma unroll
    for (uint32_t chunk = 0; chunk < ANN_LINE_CHUNKS; chunk += 2)
#pragma unroll
        for (uint32_t m = 0; m < Tile::WARP_ROWS / 16; m++)
#pragma unroll
            for (uint32_t n = 0; n < Tile::WARP_QUERIES; n += ANN_WARPGROUP_LINES)
                ann_warpgroup_mma(&tile->sums[m][n / 8], rows[chunk / 2][m],
                                  queries + n * ANN_LINE_BYTES + chunk * sizeof(uint4));
    ann_warpgroup_commit();
    meanwhile();
    ann_warpgroup_await(&tile->sums[0][0][0], sizeof(tile->sums) / sizeof(typename Tile::Sum));
}

/* Needs Tile::SHARED_BYTES of dynamic shared memory. */
template <typename Tile, typename Vectors>
static inline __device__ Tile ann_half_products(Vectors rows, Vectors queries, uint32_t stride)
{
    constexpr bool BY_WARPGROUPS = ANN_HAS_WARPGROUPS && Tile::ENCODING != ANN_ENCODING_BITS &&
                                   Tile::ROWS / Tile::WARP_ROWS == ANN_WARPGROUP_WARPS &&
                                   Tile::WARP_QUERIES % ANN_WARPGROUP_LINES == 0;
    extern __shared__ __align__(1024) uint4 ann_stages[];
    uint32_t n_steps = ANN_DIV_CEIL(stride, ANN_LINE_HALVES);
    uint32_t first_stage = __cvta_generic_to_shared(ann_stages);
    auto stage = [&](uint32_t step) {
        return first_stage + step % Tile::STAGES * Tile::STAGE_BYTES;
    };
    /* Steps past the end commit an empty group, which keeps the number in flight constant. */
    auto fetch = [&](uint32_t step) {
        if (step < n_steps) {
            ann_fetch_lines<Tile::ROWS, Tile::THREADS>(stage(step), rows, stride, step);
            ann_fetch_lines<Tile::QUERIES, Tile::THREADS>(stage(step) + Tile::ROWS * ANN_LINE_BYTES,
                                                          queries, stride, step);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    Tile tile = {};

#pragma unroll
    for (uint32_t step = 0; step < Tile::STAGES - 1; step++)
        fetch(step);
#pragma unroll 1
    for (uint32_t step = 0; step < n_steps; step++) {
        auto fetch_ahead = [&] { fetch(step + Tile::STAGES - 1); };

        asm volatile("cp.async.wait_group %0;" ::"n"(Tile::STAGES - 2) : "memory");
        if constexpr (BY_WARPGROUPS)
            ann_multiply_by_warpgroups(&tile, stage(step), fetch_ahead);
        else
            ann_multiply_by_warps(&tile, stage(step), fetch_ahead);
    }
    return tile;
}

#endif
