/* What all searches share: moving queries in and hits out, in passes that fit the scratch. */
#ifndef ANN_CUDA_BATCH_CUH
#define ANN_CUDA_BATCH_CUH

#include <string.h>

#include "operations.cuh"
#include "queue.cuh"
#include "select.cuh"

constexpr size_t ANN_STAGING_BYTES = 16 << 20;
constexpr size_t ANN_PASS_QUERIES = 2048;

/* A part of a batch. Kernels read its queries and write its hits in mapped host memory. */
struct AnnPass {
    AnnScore score;
    uint32_t n_queries;
    uint32_t k; /* at least 1, and no more than there are rows */
    const uint32_t *dead;
    float *queries;
    AnnHit *hits;
    size_t first_query; /* in the batch */
};

static inline __host__ __device__ AnnHit ann_no_hit()
{
    return {INFINITY, INFINITY, ANN_NO_ROW};
}

static inline __device__ bool ann_row_is_dead(const AnnPass &pass, uint32_t row)
{
    return pass.dead && (pass.dead[row / 32] >> row % 32 & 1);
}

/* Writes the hits of query blockIdx.x, from candidates whose ids are rows. */
template <typename Source, typename Slack>
static inline __device__ void ann_write_hits(const AnnPass &pass, uint64_t *overflow, Source source,
                                             uint32_t n, Slack slack)
{
    __shared__ uint64_t shared_picks[ANN_SELECT_SHARED];
    size_t n_overflow = ann_select_overflow(pass.k);
    uint64_t *picks = n_overflow ? overflow + blockIdx.x * n_overflow : shared_picks;
    uint32_t count = ann_select_sorted(picks, source, n, pass.k);

    for (size_t i = threadIdx.x; i < pass.k; i += blockDim.x) {
        AnnHit hit = ann_no_hit();

        if (i < count) {
            uint32_t row = ann_candidate_id(picks[i]);

            hit = {ann_key_score(ann_candidate_key(picks[i])), slack(row), row};
        }
        pass.hits[(size_t)blockIdx.x * pass.k + i] = hit;
    }
}

static inline void ann_deliver_hits(const AnnBatch *batch, const AnnPass *pass)
{
    for (size_t query = 0; query < pass->n_queries; query++) {
        AnnHit *hits = batch->hits + (pass->first_query + query) * batch->k;

        if (pass->k > 0)
            memcpy(hits, pass->hits + query * pass->k, pass->k * sizeof(*hits));
        for (size_t i = pass->k; i < batch->k; i++)
            hits[i] = ann_no_hit();
    }
}

/* Passes are equal in size, so that the last does not leave the card half idle. */
template <typename Search>
static uint32_t ann_pass_size(Search search, uint32_t n_queries, size_t staged_bytes)
{
    size_t most = ANN_MAX(ANN_MIN(ANN_STAGING_BYTES / staged_bytes, ANN_PASS_QUERIES), 1);

    for (size_t n_passes = ANN_DIV_CEIL(n_queries, most);;) {
        AnnArena arena = {};

        search.pass.n_queries = ANN_DIV_CEIL(n_queries, n_passes);
        lay_out(&search, &arena);
        if (arena.bytes <= ANN_SCRATCH_BYTES || search.pass.n_queries == 1)
            return search.pass.n_queries;
        n_passes = ANN_DIV_CEIL(n_passes * arena.bytes, ANN_SCRATCH_BYTES);
    }
}

template <typename Search>
static void ann_run_pass(AnnQueue *queue, Search *search, const float *queries, uint32_t dims)
{
    AnnPass *pass = &search->pass;
    size_t query_bytes = (size_t)pass->n_queries * dims * sizeof(float);
    size_t hit_bytes = (size_t)pass->n_queries * pass->k * sizeof(AnnHit);
    char *staging = ann_cuda_staging(queue, query_bytes + hit_bytes);
    AnnArena arena = {};

    lay_out(search, &arena);
    arena = {ann_cuda_scratch(queue, arena.bytes), 0};
    if (ann_cuda_failed(queue))
        return;
    lay_out(search, &arena);
    pass->queries = (float *)memcpy(staging, queries, query_bytes);
    pass->hits = (AnnHit *)(staging + query_bytes);
    launch_search(queue, *search);
    ann_cuda_finish(queue);
}

/*
 * Answers a batch. A Search is the argument of a search's kernels, and has an AnnPass named pass.
 * lay_out(Search *, AnnArena *) places its arrays and launch_search(AnnQueue *, Search) runs it.
 */
template <typename Search>
static AnnStatus ann_run_batch(AnnQueue *queue, Search search, const AnnBatch *batch, uint32_t dims,
                               uint32_t n_rows)
{
    AnnPass *pass = &search.pass;

    *pass = {batch->score,
             batch->n_queries,
             ANN_MIN(batch->k, n_rows),
             batch->dead,
             nullptr,
             nullptr,
             0};
    if (ann_cuda_failed(queue) || batch->n_queries == 0)
        return queue->error.status;
    if (pass->k == 0) {
        ann_deliver_hits(batch, pass);
        return ANN_OK;
    }

    size_t size =
        ann_pass_size(search, batch->n_queries, dims * sizeof(float) + pass->k * sizeof(AnnHit));

    for (size_t first = 0; first < batch->n_queries; first += size) {
        pass->first_query = first;
        pass->n_queries = ANN_MIN(size, batch->n_queries - first);
        ann_run_pass(queue, &search, batch->queries + first * dims, dims);
        if (ann_cuda_failed(queue))
            break;
        ann_deliver_hits(batch, pass);
    }
    return queue->error.status;
}

#endif
