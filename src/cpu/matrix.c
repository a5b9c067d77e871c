/* Sums and products of float32 matrices. */
#include <cblas.h>
#include <float.h>
#include <string.h>

#include "cpu/cpu.h"

#define ELEMENTS_PER_TASK 262144
#define PRODUCT_TILE 512
#define GRAM_TILE 192
#define GRAM_DEPTH 4096

double ann_cpu_distance2(const float *a, const float *b, size_t width)
{
    double sum = 0;

#pragma omp simd reduction(+ : sum) simdlen(8)
    for (size_t i = 0; i < width; i++)
        sum += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
    return sum;
}

double ann_cpu_dot(const float *a, const float *b, size_t width)
{
    double sum = 0;

#pragma omp simd reduction(+ : sum) simdlen(8)
    for (size_t i = 0; i < width; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

float ann_cpu_root_above(double sum)
{
    return sum == 0 ? 0 : (float)(sqrt(sum) * (1 + FLT_EPSILON) + FLT_TRUE_MIN);
}

static float *row_at(AnnRows rows, size_t i)
{
    return rows.data + rows.stride * (rows.index ? rows.index[i] : i);
}

static AnnRows rows_from(AnnRows rows, size_t row, size_t column)
{
    return (AnnRows){.data = row_at(rows, row) + column, .stride = rows.stride};
}

/* A job that makes each row of `to` from the same row of its inputs. */
typedef struct RowJob {
    AnnRows to;
    AnnRows a;
    AnnRows b;
    float a_weight;
    float b_weight;
    size_t n_rows;
    size_t width;
} RowJob;

static size_t rows_per_task(const RowJob *job)
{
    return ELEMENTS_PER_TASK / (job->width + 1) + 1;
}

static void run_rows(AnnQueue *queue, const RowJob *job, void (*run)(const void *, size_t, void *))
{
    size_t n_tasks = ANN_DIV_CEIL(job->n_rows, rows_per_task(job));

    ann_cpu_run(queue, (AnnLoop){.run = run, .job = job, .n_tasks = n_tasks});
}

static void combine_rows(const void *context, size_t task, void *)
{
    const RowJob job = *(const RowJob *)context;
    size_t step = rows_per_task(&job);

    for (size_t r = task * step; r < ANN_MIN((task + 1) * step, job.n_rows); r++) {
        float *to = row_at(job.to, r);
        const float *a = row_at(job.a, r);

        if (job.b.data) {
            const float *b = row_at(job.b, r);

#pragma omp simd
            for (size_t i = 0; i < job.width; i++)
                to[i] = job.a_weight * a[i] + job.b_weight * b[i];
        } else {
#pragma omp simd
            for (size_t i = 0; i < job.width; i++)
                to[i] = job.a_weight * a[i];
        }
    }
}

void ann_cpu_combine(AnnQueue *queue, AnnRows to, AnnRows a, float a_weight, AnnRows b,
                     float b_weight, size_t n_rows, uint32_t width)
{
    RowJob job = {to, a, b, a_weight, b_weight, n_rows, width};

    run_rows(queue, &job, combine_rows);
}

static void norm_rows(const void *context, size_t task, void *)
{
    const RowJob *job = context;
    size_t step = rows_per_task(job);

    for (size_t r = task * step; r < ANN_MIN((task + 1) * step, job->n_rows); r++)
        job->to.data[r] = (float)ann_cpu_dot(row_at(job->a, r), row_at(job->a, r), job->width);
}

void ann_cpu_norms(AnnQueue *queue, float *norms2, AnnRows rows, size_t n_rows, uint32_t width)
{
    RowJob job = {.to = {.data = norms2}, .a = rows, .n_rows = n_rows, .width = width};

    run_rows(queue, &job, norm_rows);
}

/* BLAS refuses rows that overlap, so those go to it one at a time. */
static size_t blas_rows(AnnRows rows, size_t width, size_t wanted)
{
    return rows.stride < width ? 1 : wanted;
}

static int blas_stride(AnnRows rows, size_t width)
{
    return (int)ANN_MAX(rows.stride, ANN_MAX(width, 1));
}

void ann_cpu_multiply(AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b, size_t width)
{
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)n_a, (int)n_b, (int)width, 1, a.data,
                blas_stride(a, width), b.data, blas_stride(b, width), 0, to.data,
                blas_stride(to, n_b));
}

typedef struct ProductJob {
    AnnRows to;
    AnnRows a;
    AnnRows b;
    size_t n_a;
    size_t n_b;
    size_t a_tile;
    size_t b_tile;
    size_t width;
} ProductJob;

static void multiply_tile(const void *context, size_t task, void *)
{
    const ProductJob *job = context;
    size_t b_tiles = ANN_DIV_CEIL(job->n_b, job->b_tile);
    size_t i = task / b_tiles * job->a_tile;
    size_t j = task % b_tiles * job->b_tile;

    ann_cpu_multiply(rows_from(job->to, i, j), rows_from(job->a, i, 0),
                     ANN_MIN(job->a_tile, job->n_a - i), rows_from(job->b, j, 0),
                     ANN_MIN(job->b_tile, job->n_b - j), job->width);
}

void ann_cpu_products(AnnQueue *queue, AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b,
                      uint32_t width)
{
    size_t a_tile = blas_rows(a, width, PRODUCT_TILE);
    size_t b_tile = blas_rows(b, width, (size_t)2 * PRODUCT_TILE);
    ProductJob job = {to, a, b, n_a, n_b, a_tile, b_tile, width};
    size_t n_tasks = ANN_DIV_CEIL(n_a, a_tile) * ANN_DIV_CEIL(n_b, b_tile);

    ann_cpu_run(queue, (AnnLoop){.run = multiply_tile, .job = &job, .n_tasks = n_tasks});
}

static void gram_tile(const void *context, size_t task, void *scratch)
{
    const RowJob *job = context;
    size_t n_tiles = ANN_DIV_CEIL(job->width, GRAM_TILE);
    size_t top = task / n_tiles * GRAM_TILE;
    size_t left = task % n_tiles * GRAM_TILE;
    size_t height = ANN_MIN(GRAM_TILE, job->width - top);
    size_t length = ANN_MIN(GRAM_TILE, job->width - left);
    size_t depth = blas_rows(job->a, job->width, GRAM_DEPTH);
    int stride = blas_stride(job->a, job->width);
    float *tile = scratch;

    if (left < top)
        return;
    memset(tile, 0, height * length * sizeof(float));
    for (size_t r = 0; r < job->n_rows; r += depth)
        cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, (int)height, (int)length,
                    (int)ANN_MIN(depth, job->n_rows - r), 1, row_at(job->a, r) + top, stride,
                    row_at(job->a, r) + left, stride, 1, tile, (int)length);
    for (size_t i = 0; i < height; i++) {
        for (size_t j = 0; j < length; j++) {
            row_at(job->to, top + i)[left + j] = tile[i * length + j];
            row_at(job->to, left + j)[top + i] = tile[i * length + j];
        }
    }
}

void ann_cpu_gram(AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width)
{
    RowJob job = {.to = {.data = to, .stride = width}, .a = rows, .n_rows = n_rows, .width = width};
    size_t n_tiles = ANN_DIV_CEIL(width, GRAM_TILE);

    ann_cpu_run(queue, (AnnLoop){.run = gram_tile,
                                 .job = &job,
                                 .n_tasks = n_tiles * n_tiles,
                                 .scratch_bytes = sizeof(float) * GRAM_TILE * GRAM_TILE});
}
