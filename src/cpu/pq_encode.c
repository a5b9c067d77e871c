/* Turns rotated residuals into codes and their terms. */
#include <string.h>

#include "cpu/cpu.h"

#define TILE_ROWS 64
#define MAX_CODEWORDS 256

typedef struct EncodeJob {
    const AnnKernels *kernels;
    const AnnIvfPq *index;
    size_t first_row;
    const float *residuals;
    const uint32_t *lists;
    size_t n_rows;
    const float *rotated_centroids;
    size_t rot_dim;
} EncodeJob;

static const float *codebook(const AnnIvfPq *index, size_t list, size_t subspace)
{
    size_t number = index->codebook_kind == ANN_CODEBOOK_CLUSTER ? list : subspace;

    return index->codebooks + (number << index->pq_bits) * index->pq_len;
}

static void find_codes(const EncodeJob *job, uint32_t *codes, const float *points, size_t stride,
                       size_t n_points, const float *codewords)
{
    uint32_t n_codewords = (uint32_t)((size_t)1 << job->index->pq_bits);
    size_t width = job->index->pq_len;
    float distances[MAX_CODEWORDS];

    if (width <= ANN_CPU_NARROW_WIDTH) {
        job->kernels->nearest(codes, points, stride, n_points, codewords, n_codewords, width);
        return;
    }
    for (size_t p = 0; p < n_points; p++) {
        job->kernels->distances(distances, 0, (AnnMatrix){points + p * stride, 0, 1},
                                (AnnMatrix){codewords, width, n_codewords}, width);
        codes[p] = 0;
        for (uint32_t c = 1; c < n_codewords; c++)
            if (distances[c] < distances[codes[p]])
                codes[p] = c;
    }
}

static void store_codes(const AnnIvfPq *index, size_t row, const uint32_t *codes, size_t stride)
{
    size_t n_words = ann_pq_words(index->pq_dim, index->pq_bits);
    uint32_t *word = index->codes + row / ANN_PQ_GROUP_ROWS * n_words * ANN_PQ_GROUP_ROWS +
                     row % ANN_PQ_GROUP_ROWS;
    uint64_t pending = 0;
    uint32_t n_bits = 0;

    for (size_t s = 0; s < index->pq_dim; s++) {
        pending |= (uint64_t)codes[s * stride] << n_bits;
        n_bits += index->pq_bits;
        if (n_bits >= 32) {
            *word = (uint32_t)pending;
            word += ANN_PQ_GROUP_ROWS;
            pending >>= 32;
            n_bits -= 32;
        }
    }
    if (n_bits > 0)
        *word = (uint32_t)pending;
}

static void store_row(const EncodeJob *job, size_t i, const uint32_t *codes, size_t stride,
                      float *decoded)
{
    const AnnIvfPq *index = job->index;
    const float *centroid = job->rotated_centroids + job->lists[i] * job->rot_dim;
    const float *residual = job->residuals + i * job->rot_dim;
    size_t width = index->pq_len;

    for (size_t s = 0; s < index->pq_dim; s++)
        memcpy(decoded + s * width, codebook(index, job->lists[i], s) + codes[s * stride] * width,
               width * sizeof(float));
    store_codes(index, job->first_row + i, codes, stride);
    index->terms[job->first_row + i] = (AnnPqTerms){
        .bias = (float)(ann_cpu_dot(decoded, decoded, job->rot_dim) +
                        2 * ann_cpu_dot(centroid, decoded, job->rot_dim)),
        .error = ann_cpu_root_above(ann_cpu_distance2(residual, decoded, job->rot_dim)),
    };
}

static void encode_tile(const void *context, size_t task, void *memory)
{
    const EncodeJob *job = context;
    const AnnIvfPq *index = job->index;
    size_t first = task * TILE_ROWS;
    size_t n_rows = ANN_MIN(TILE_ROWS, job->n_rows - first);
    const float *residuals = job->residuals + first * job->rot_dim;
    char *scratch = memory;
    uint32_t *codes = ann_cpu_take(&scratch, sizeof(uint32_t) * TILE_ROWS * index->pq_dim);
    float *decoded = ann_cpu_take(&scratch, sizeof(float) * job->rot_dim);

    /* Points that share a codebook go together: one row's subspaces, or one subspace's rows. */
    if (index->codebook_kind == ANN_CODEBOOK_CLUSTER) {
        for (size_t r = 0; r < n_rows; r++) {
            find_codes(job, codes, residuals + r * job->rot_dim, index->pq_len, index->pq_dim,
                       codebook(index, job->lists[first + r], 0));
            store_row(job, first + r, codes, 1, decoded);
        }
        return;
    }
    for (size_t s = 0; s < index->pq_dim; s++)
        find_codes(job, codes + s * TILE_ROWS, residuals + s * index->pq_len, job->rot_dim, n_rows,
                   codebook(index, 0, s));
    for (size_t r = 0; r < n_rows; r++)
        store_row(job, first + r, codes + r, TILE_ROWS, decoded);
}

void ann_cpu_pq_encode(AnnQueue *queue, const AnnIvfPq *index, uint32_t first_row,
                       const float *residuals, const uint32_t *lists, uint32_t n_rows,
                       const float *rotated_centroids)
{
    size_t rot_dim = (size_t)index->pq_dim * index->pq_len;
    size_t bytes = sizeof(uint32_t) * TILE_ROWS * index->pq_dim + sizeof(float) * rot_dim;
    EncodeJob job = {ann_cpu_kernels(queue), index,  first_row, residuals, lists, n_rows,
                     rotated_centroids,      rot_dim};

    ann_cpu_run(queue, (AnnLoop){.run = encode_tile,
                                 .job = &job,
                                 .n_tasks = ANN_DIV_CEIL(job.n_rows, TILE_ROWS),
                                 .scratch_bytes = bytes});
}
