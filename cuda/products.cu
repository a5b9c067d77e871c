/* Matrix products in full float32. */
#include "float_tile.cuh"
#include "operations.cuh"
#include "queue.cuh"

/* A share of a Gram matrix's rows that is worth a block of its own. */
constexpr size_t GRAM_LEAST_ROWS = 256;
constexpr uint32_t SUM_THREADS = 256;

using Sums = float[ANN_TILE_OWN_ROWS][ANN_TILE_OWN_ROWS];

static __device__ __forceinline__ void store_tile(float *to, size_t stride, const Sums &sums,
                                                  size_t n_rows, size_t n_columns)
{
#pragma unroll
    for (uint32_t i = 0; i < ANN_TILE_OWN_ROWS; i++)
#pragma unroll
        for (uint32_t j = 0; j < ANN_TILE_OWN_ROWS; j++)
            if (ann_tile_row(i) < n_rows && ann_tile_column(j) < n_columns)
                to[ann_tile_row(i) * stride + ann_tile_column(j)] = sums[i][j];
}

static __global__ void __launch_bounds__(ANN_TILE_THREADS, 2)
    products_kernel(AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b, uint32_t width)
{
    uint32_t column_tiles = ANN_DIV_CEIL(n_b, ANN_TILE_ROWS);
    size_t row = (size_t)(blockIdx.x / column_tiles) * ANN_TILE_ROWS;
    size_t column = (size_t)(blockIdx.x % column_tiles) * ANN_TILE_ROWS;
    Sums sums = {};

    ann_float_products<ANN_MATRIX_ROWS>(sums, {a.data + row * a.stride, a.stride, n_a - row},
                                        {b.data + column * b.stride, b.stride, n_b - column},
                                        width);
    store_tile(to.data + row * to.stride + column, to.stride, sums, n_a - row, n_b - column);
}

void ann_cuda_products(AnnQueue *queue, AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b,
                       uint32_t width)
{
    uint32_t tiles = ANN_DIV_CEIL(n_a, ANN_TILE_ROWS) * ANN_DIV_CEIL(n_b, ANN_TILE_ROWS);

    ann_launch(queue, products_kernel, {tiles, ANN_TILE_THREADS}, to, a, n_a, b, n_b, width);
}

/* Makes one Gram matrix for each share of the rows. */
static __global__ void __launch_bounds__(ANN_TILE_THREADS, 2)
    gram_kernel(float *to, AnnRows rows, size_t n_rows, size_t share, uint32_t width)
{
    size_t row = blockIdx.y * ANN_TILE_ROWS, column = blockIdx.x * ANN_TILE_ROWS;
    size_t first = blockIdx.z * share;
    const float *data = rows.data + first * rows.stride;
    Sums sums = {};

    ann_float_products<ANN_MATRIX_COLUMNS>(sums, {data + row, rows.stride, width - row},
                                           {data + column, rows.stride, width - column},
                                           ANN_MIN(share, n_rows - first));
    store_tile(to + ((size_t)blockIdx.z * width + row) * width + column, width, sums, width - row,
               width - column);
}

static __global__ void sum_shares_kernel(float *to, const float *shares, uint32_t n_shares,
                                         size_t size)
{
    size_t i = ann_grid_thread();
    float sum = 0;

    if (i >= size)
        return;
    for (uint32_t share = 0; share < n_shares; share++)
        sum += shares[share * size + i];
    to[i] = sum;
}

/* A narrow matrix has too few tiles to fill the card, so its rows are shared out as well. */
void ann_cuda_gram(AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width)
{
    if (width == 0)
        return;

    size_t size = (size_t)width * width;
    uint32_t side = ANN_DIV_CEIL(width, ANN_TILE_ROWS);
    size_t wanted = ANN_MAX(2 * ann_cuda_device(queue)->n_multiprocessors / (side * side), 1);
    size_t share = ANN_MAX(ANN_DIV_CEIL(n_rows, wanted), GRAM_LEAST_ROWS);
    uint32_t n_shares = ANN_MAX(ANN_DIV_CEIL(n_rows, share), 1);
    float *shares =
        n_shares > 1 ? (float *)ann_cuda_scratch(queue, n_shares * size * sizeof(float)) : to;

    ann_launch(queue, gram_kernel, {{side, side, n_shares}, ANN_TILE_THREADS}, shares, rows, n_rows,
               share, width);
    if (n_shares > 1)
        ann_launch(queue, sum_shares_kernel,
                   {(uint32_t)ANN_DIV_CEIL(size, SUM_THREADS), SUM_THREADS}, to, shares, n_shares,
                   size);
}
