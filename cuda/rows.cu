/* Operations that visit each element of a matrix once. */
#include "block.cuh"
#include "operations.cuh"
#include "queue.cuh"

constexpr uint32_t ROW_THREADS = 256;

static __device__ float *row_at(AnnRows rows, size_t i)
{
    return rows.data + rows.stride * (rows.index ? rows.index[i] : i);
}

/* A row gets a warp, or just enough of one if it is narrow. */
static uint32_t lanes_per_row(uint32_t width)
{
    uint32_t lanes = 1;

    while (lanes < width && lanes < ANN_WARP)
        lanes *= 2;
    return lanes;
}

static AnnGrid row_grid(size_t n_rows, uint32_t lanes)
{
    return {(uint32_t)ANN_DIV_CEIL(n_rows * lanes, ROW_THREADS), ROW_THREADS};
}

/* Loads are grouped by hand, since `to` may alias the inputs and the compiler cannot move them. */
static __global__ void combine_kernel(AnnRows to, AnnRows a, float a_weight, AnnRows b,
                                      float b_weight, size_t n_rows, uint32_t width, uint32_t lanes)
{
    constexpr uint32_t AHEAD = 4;
    size_t row = ann_grid_thread() / lanes;

    if (row >= n_rows)
        return;

    float *to_row = row_at(to, row);
    const float *a_row = row_at(a, row);
    const float *b_row = b.data ? row_at(b, row) : nullptr;

    for (uint32_t first = threadIdx.x % lanes; first < width; first += AHEAD * lanes) {
        float values[AHEAD];

#pragma unroll
        for (uint32_t step = 0, i = first; step < AHEAD; step++, i += lanes)
            if (i < width)
                values[step] = a_weight * a_row[i] + (b_row ? b_weight * b_row[i] : 0);
#pragma unroll
        for (uint32_t step = 0, i = first; step < AHEAD; step++, i += lanes)
            if (i < width)
                to_row[i] = values[step];
    }
}

void ann_cuda_combine(AnnQueue *queue, AnnRows to, AnnRows a, float a_weight, AnnRows b,
                      float b_weight, size_t n_rows, uint32_t width)
{
    uint32_t lanes = lanes_per_row(width);

    ann_launch(queue, combine_kernel, row_grid(n_rows, lanes), to, a, a_weight, b, b_weight, n_rows,
               width, lanes);
}

static __global__ void norms_kernel(float *norms2, AnnRows rows, size_t n_rows, uint32_t width,
                                    uint32_t lanes)
{
    size_t row = ann_grid_thread() / lanes;
    const float *values = row_at(rows, ANN_MIN(row, n_rows - 1));
    float sum = 0;

#pragma unroll 4
    for (uint32_t i = threadIdx.x % lanes; i < width; i += lanes)
        sum += values[i] * values[i];
    for (uint32_t distance = lanes / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(ANN_ALL_LANES, sum, distance);
    if (row < n_rows && threadIdx.x % lanes == 0)
        norms2[row] = sum;
}

void ann_cuda_norms(AnnQueue *queue, float *norms2, AnnRows rows, size_t n_rows, uint32_t width)
{
    uint32_t lanes = lanes_per_row(width);

    ann_launch(queue, norms_kernel, row_grid(n_rows, lanes), norms2, rows, n_rows, width, lanes);
}
