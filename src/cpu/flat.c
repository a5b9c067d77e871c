/* Exact search over rows stored as halves. Queries stay in float32. */
#include <float.h>
#include <string.h>

#include "cpu/best.h"
#include "cpu/cpu.h"

#define PACK_ROWS 128
#define ROW_TILE 256
#define QUERY_TILE 256
/* From here on it pays to widen a tile of rows once and hand it to BLAS. */
#define BLAS_QUERIES 24

typedef struct PackJob {
    const AnnKernels *kernels;
    const AnnFlat *flat;
    size_t first_row;
    const float *rows;
    size_t n_rows;
} PackJob;

/* A power of two above every element, whose inverse is a float too. */
static float row_scale(const float *row, size_t dims)
{
    int32_t largest = 0;

    /* Magnitudes order as their bits do, and integer maxima vectorise. */
    for (size_t i = 0; i < dims; i++) {
        int32_t bits;

        memcpy(&bits, &row[i], sizeof(bits));
        largest = ANN_MAX(largest, bits & INT32_MAX);
    }
    return ldexpf(FLT_MIN, largest >> 23);
}

static AnnFlatTerms pack_row(const AnnKernels *kernels, uint16_t *halves, const float *row,
                             uint32_t dims, float *copy)
{
    size_t stride = ann_flat_stride(dims);
    float scale = row_scale(row, dims);
    float inverse = 1 / scale;

    for (size_t i = 0; i < dims; i++)
        copy[i] = row[i] * inverse;
    memset(copy + dims, 0, (stride - dims) * sizeof(float));
    kernels->narrow(halves, copy, stride);
    kernels->widen(copy, halves, stride);

    double error2 = 0;

#pragma omp simd reduction(+ : error2) simdlen(8)
    for (size_t i = 0; i < dims; i++) {
        double error = row[i] - (double)scale * copy[i];

        error2 += error * error;
    }
    return (AnnFlatTerms){(float)ann_cpu_dot(row, row, dims), scale, ann_cpu_root_above(error2)};
}

static void pack_rows(const void *context, size_t task, void *scratch)
{
    const PackJob *job = context;
    const AnnFlat *flat = job->flat;

    for (size_t i = task * PACK_ROWS; i < ANN_MIN((task + 1) * PACK_ROWS, job->n_rows); i++) {
        size_t row = job->first_row + i;

        flat->terms[row] = pack_row(job->kernels, flat->halves + row * ann_flat_stride(flat->dims),
                                    job->rows + i * flat->dims, flat->dims, scratch);
    }
}

void ann_cpu_flat_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                       uint32_t n_rows)
{
    PackJob job = {ann_cpu_kernels(queue), flat, first_row, rows, n_rows};

    ann_cpu_run(queue, (AnnLoop){.run = pack_rows,
                                 .job = &job,
                                 .n_tasks = ANN_DIV_CEIL(job.n_rows, PACK_ROWS),
                                 .scratch_bytes = ann_flat_stride(flat->dims) * sizeof(float)});
}

typedef struct SearchJob {
    const AnnKernels *kernels;
    const AnnFlat *flat;
    const AnnBatch *batch;
    size_t stride;
    size_t share; /* queries for each task */
} SearchJob;

/* One task's queries. */
typedef struct Share {
    size_t n_queries;
    float *queries; /* [n_queries][stride] */
    float *dots;    /* [n_queries][rows in the tile] */
    float *widened; /* [ROW_TILE][stride], for BLAS */
    float norms[QUERY_TILE];
    AnnBest best[QUERY_TILE];
} Share;

static size_t scratch_bytes(const SearchJob *job)
{
    size_t widened = job->share >= BLAS_QUERIES ? ROW_TILE * job->stride : 0;

    return (job->share * (job->stride + ROW_TILE) + widened) * sizeof(float);
}

static void start_share(Share *share, const SearchJob *job, size_t first, char *scratch)
{
    const AnnBatch *batch = job->batch;
    size_t dims = job->flat->dims;

    share->n_queries = ANN_MIN(job->share, batch->n_queries - first);
    share->queries = ann_cpu_take(&scratch, job->share * job->stride * sizeof(float));
    share->dots = ann_cpu_take(&scratch, job->share * ROW_TILE * sizeof(float));
    share->widened = ann_cpu_take(&scratch, 0);
    memset(share->queries, 0, share->n_queries * job->stride * sizeof(float));
    for (size_t q = 0; q < share->n_queries; q++) {
        const float *query = batch->queries + (first + q) * dims;

        memcpy(share->queries + q * job->stride, query, dims * sizeof(float));
        share->norms[q] = ann_cpu_root_above(ann_cpu_dot(query, query, dims));
        share->best[q] = ann_best_start(batch->hits + (first + q) * batch->k, batch->k);
    }
}

static void multiply_tile(Share *share, const SearchJob *job, size_t first, size_t n_rows)
{
    const uint16_t *halves = job->flat->halves + first * job->stride;

    if (share->n_queries < BLAS_QUERIES) {
        job->kernels->half_dots(share->dots, share->queries, share->n_queries, halves, n_rows,
                                job->stride);
        return;
    }
    job->kernels->widen(share->widened, halves, n_rows * job->stride);
    ann_cpu_multiply((AnnRows){share->dots, n_rows, NULL},
                     (AnnRows){share->queries, job->stride, NULL}, share->n_queries,
                     (AnnRows){share->widened, job->stride, NULL}, n_rows, job->stride);
}

static void offer_tile(AnnBest *best, const SearchJob *job, float query_norm, const float *dots,
                       size_t first, size_t n_rows)
{
    /* Products that underflow act like a small error in the query. */
    const float query_error = query_norm < 0x1p-80F ? ANN_UNDERFLOW : query_norm * 0x1p-40F;
    const AnnFlat flat = *job->flat;
    const AnnBatch batch = *job->batch;

    for (size_t i = 0; i < n_rows; i++)
        ann_best_offer(best,
                       ann_flat_bounds(batch.score, flat.dims, query_norm, query_error, dots[i],
                                       flat.terms[first + i], (uint32_t)(first + i)),
                       batch.dead);
}

static void search_share(const void *context, size_t task, void *scratch)
{
    const SearchJob *job = context;
    Share share;

    start_share(&share, job, task * job->share, scratch);
    for (size_t first = 0; first < job->flat->n_rows; first += ROW_TILE) {
        size_t n_rows = ANN_MIN(ROW_TILE, job->flat->n_rows - first);

        multiply_tile(&share, job, first, n_rows);
        for (size_t q = 0; q < share.n_queries; q++)
            offer_tile(&share.best[q], job, share.norms[q], share.dots + q * n_rows, first, n_rows);
    }
    for (size_t q = 0; q < share.n_queries; q++)
        ann_best_finish(&share.best[q]);
}

AnnStatus ann_cpu_flat_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch)
{
    size_t n_threads = batch->n_queries < ANN_CPU_PARALLEL_QUERIES ? 1 : ann_cpu_threads();
    size_t share = ANN_MIN(ANN_DIV_CEIL(ANN_MAX(batch->n_queries, 1), n_threads), QUERY_TILE);
    SearchJob job = {ann_cpu_kernels(queue), flat, batch, ann_flat_stride(flat->dims), share};

    return ann_cpu_run(queue, (AnnLoop){.run = search_share,
                                        .job = &job,
                                        .n_tasks = ANN_DIV_CEIL(batch->n_queries, share),
                                        .scratch_bytes = scratch_bytes(&job)});
}
