/*
 * A block's tile of float32 products, for operands of any size and alignment.
 *
 * cuBLAS would be somewhat faster, but it cannot fuse a selection or take thousands of groups, it
 * adds half a gigabyte to an installation, and its first calls wait for every kernel on the card.
 */
#ifndef ANN_CUDA_FLOAT_TILE_CUH
#define ANN_CUDA_FLOAT_TILE_CUH

#include "block.cuh"
#include "device/device.h"

/* Threads form a square, and each has the products of 8 rows with 4 or 8 columns. */
constexpr uint32_t ANN_TILE_SIDE = 16;
constexpr uint32_t ANN_TILE_THREADS = ANN_TILE_SIDE * ANN_TILE_SIDE;
constexpr uint32_t ANN_TILE_OWN_ROWS = 8;
constexpr uint32_t ANN_TILE_ROWS = ANN_TILE_SIDE * ANN_TILE_OWN_ROWS;
constexpr uint32_t ANN_TILE_DEPTH = 8;

/* Vectors from the tile's first on: the rows of a matrix, or its columns. */
enum AnnVectorLayout {
    ANN_MATRIX_ROWS,
    ANN_MATRIX_COLUMNS,
};

struct AnnFloatVectors {
    const float *first;
    size_t stride;
    size_t count; /* at least 1; the last vector stands in for those beyond */
};

/* A thread's vectors come in fours, so that it reads them from shared memory 16 bytes at a time. */
static inline __device__ uint32_t ann_tile_row(uint32_t i)
{
    return (i / 4 * ANN_TILE_SIDE + threadIdx.x / ANN_TILE_SIDE) * 4 + i % 4;
}

static inline __device__ uint32_t ann_tile_column(uint32_t j)
{
    return (j / 4 * ANN_TILE_SIDE + threadIdx.x % ANN_TILE_SIDE) * 4 + j % 4;
}

/* Carries ANN_TILE_DEPTH elements of each vector through registers into shared memory. */
template <uint32_t VECTORS, AnnVectorLayout LAYOUT> struct AnnTileLoader {
    static constexpr uint32_t LOADS = VECTORS * ANN_TILE_DEPTH / ANN_TILE_THREADS;
    /* The padding spreads a warp's transposing stores over all banks. */
    using Panel = float[ANN_TILE_DEPTH][VECTORS + 4];

    const float *sources[LOADS];
    float values[LOADS];
    size_t advance;

    /* Neighbouring threads read neighbouring addresses in either layout. */
    static __device__ uint32_t element()
    {
        return LAYOUT == ANN_MATRIX_ROWS ? threadIdx.x % ANN_TILE_DEPTH : ann_warp();
    }

    static __device__ uint32_t vector(uint32_t i)
    {
        return i * ANN_WARP +
               (LAYOUT == ANN_MATRIX_ROWS ? threadIdx.x / ANN_TILE_DEPTH : ann_lane());
    }

    __device__ explicit AnnTileLoader(AnnFloatVectors vectors)
    {
        size_t vector_step = LAYOUT == ANN_MATRIX_ROWS ? vectors.stride : 1;
        size_t element_step = LAYOUT == ANN_MATRIX_ROWS ? 1 : vectors.stride;

        advance = ANN_TILE_DEPTH * element_step;
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++)
            sources[i] = vectors.first + ANN_MIN(vector(i), vectors.count - 1) * vector_step +
                         element() * element_step;
    }

    __device__ void load(int elements_left)
    {
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++) {
            values[i] = (int)element() < elements_left ? __ldg(sources[i]) : 0;
            sources[i] += advance;
        }
    }

    __device__ void store(Panel &panel) const
    {
#pragma unroll
        for (uint32_t i = 0; i < LOADS; i++)
            panel[element()][vector(i)] = values[i];
    }
};

template <uint32_t OWN_COLUMNS>
static inline __device__ void ann_add_outer_product(float (&sums)[ANN_TILE_OWN_ROWS][OWN_COLUMNS],
                                                    const float *rows, const float *columns)
{
    __align__(16) float a[ANN_TILE_OWN_ROWS];
    __align__(16) float b[OWN_COLUMNS];

#pragma unroll
    for (uint32_t i = 0; i < ANN_TILE_OWN_ROWS; i += 4)
        *(float4 *)&a[i] = *(const float4 *)&rows[ann_tile_row(i)];
#pragma unroll
    for (uint32_t j = 0; j < OWN_COLUMNS; j += 4)
        *(float4 *)&b[j] = *(const float4 *)&columns[ann_tile_column(j)];
#pragma unroll
    for (uint32_t i = 0; i < ANN_TILE_OWN_ROWS; i++)
#pragma unroll
        for (uint32_t j = 0; j < OWN_COLUMNS; j++)
            sums[i][j] += a[i] * b[j];
}

/* sums[i][j] += a[ann_tile_row(i)] . b[ann_tile_column(j)] */
template <AnnVectorLayout LAYOUT, uint32_t OWN_COLUMNS>
static inline __device__ void ann_float_products(float (&sums)[ANN_TILE_OWN_ROWS][OWN_COLUMNS],
                                                 AnnFloatVectors a, AnnFloatVectors b, int length)
{
    using RowLoader = AnnTileLoader<ANN_TILE_ROWS, LAYOUT>;
    using ColumnLoader = AnnTileLoader<ANN_TILE_SIDE * OWN_COLUMNS, LAYOUT>;
    __shared__ __align__(16) typename RowLoader::Panel row_panels[2];
    __shared__ __align__(16) typename ColumnLoader::Panel column_panels[2];
    RowLoader rows(a);
    ColumnLoader columns(b);

    rows.load(length);
    columns.load(length);
    /* With two panels, the barrier after filling one also frees the other. */
    for (uint32_t panel = 0; length > 0; panel ^= 1) {
        rows.store(row_panels[panel]);
        columns.store(column_panels[panel]);
        __syncthreads();
        length -= ANN_TILE_DEPTH;
        rows.load(length);
        columns.load(length);
#pragma unroll
        for (uint32_t i = 0; i < ANN_TILE_DEPTH; i++)
            ann_add_outer_product(sums, row_panels[panel][i], column_panels[panel][i]);
    }
    __syncthreads();
}

#endif
