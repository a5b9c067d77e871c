/* Exact search over packed rows. Queries stay in float32. */
#include "cpu/best.h"
#include "cpu/cpu.h"

#define ROW_TILE 256
#define QUERY_TILE 256
/* From here on it pays to widen a tile of rows once and hand it to BLAS. */
#define BLAS_QUERIES 24
/* A tile's live rows are scored one by one where at most one in so many is. */
#define SPARSE_SHARE 4

typedef struct SearchJob {
    const AnnKernels *kernels;
    const AnnFlat *flat;
    const AnnBatch *batch;
    size_t stride;
    size_t share; /* queries for each task */
    size_t k;
} SearchJob;

/* One task's queries. */
typedef struct Share {
    size_t n_queries;
    float *queries; /* [n_queries][stride] */
    float *dots;    /* [n_queries][rows in the tile] */
    float *widened; /* [ROW_TILE][stride], for BLAS */
    AnnScoring scorings[QUERY_TILE];
    AnnBest best[QUERY_TILE];
    /* To be scored one by one. Those of sparse tiles wait for more, so that their reads overlap. */
    size_t n_listed;
    uint32_t listed[2 * ROW_TILE];
} Share;

static size_t widened_bytes(const SearchJob *job)
{
    return job->share >= BLAS_QUERIES ? ROW_TILE * job->stride * sizeof(float) : 0;
}

static size_t scratch_bytes(const SearchJob *job)
{
    return job->share * ((job->stride + ROW_TILE) * sizeof(float) + ann_best_bytes(job->k)) +
           widened_bytes(job);
}

static void start_share(Share *share, const SearchJob *job, size_t first, char *scratch)
{
    const AnnBatch *batch = job->batch;

    share->n_queries = ANN_MIN(job->share, batch->n_queries - first);
    share->queries = ann_cpu_take(&scratch, job->share * job->stride * sizeof(float));
    share->dots = ann_cpu_take(&scratch, job->share * ROW_TILE * sizeof(float));
    share->widened = ann_cpu_take(&scratch, widened_bytes(job));
    for (size_t q = 0; q < share->n_queries; q++) {
        share->scorings[q] =
            ann_cpu_prepare_query(share->queries + q * job->stride, job->flat, batch, first + q);
        share->best[q] = ann_best_start(ann_cpu_take(&scratch, ann_best_bytes(job->k)), job->k);
    }
}

/* The first row of a word is written even if it has none, since that could not be predicted. */
static size_t list_live_rows(uint32_t *rows, const uint32_t *dead, size_t first, size_t end)
{
    size_t count = 0;

    for (size_t word = first; word < end; word += 32) {
        uint64_t live = ann_live_rows(dead, word, end);

        do {
            rows[count] = (uint32_t)(word + __builtin_ctzll(live | UINT64_C(1) << 32));
            count += live != 0;
            live &= live - 1;
        } while (live != 0);
    }
    return count;
}

static void search_listed(Share *share, const SearchJob *job)
{
    const uint32_t *rows = share->listed;
    float sums[2 * ROW_TILE];

    for (size_t i = 0; i < share->n_listed; i++)
        __builtin_prefetch(&job->flat->terms[rows[i]]);
    for (size_t q = 0; q < share->n_queries; q++) {
        job->kernels->row_sums(sums, share->queries + q * job->stride, job->flat,
                               job->batch->score == ANN_SCORE_L1, rows, share->n_listed);
        for (size_t i = 0; i < share->n_listed; i++)
            ann_best_offer(&share->best[q], ann_flat_hit(share->scorings[q], sums[i],
                                                         job->flat->terms[rows[i]], rows[i]));
    }
    share->n_listed = 0;
}

static void multiply_tile(Share *share, const SearchJob *job, size_t first, size_t n_rows)
{
    const uint16_t *halves = ann_flat_row(job->flat, first);

    if (share->n_queries < BLAS_QUERIES) {
        job->kernels->half_dots(share->dots, share->queries, share->n_queries, halves, n_rows,
                                job->stride);
        return;
    }
    job->kernels->widen(share->widened, halves, n_rows * job->stride);
    ann_cpu_multiply((AnnRows){share->dots, n_rows, nullptr},
                     (AnnRows){share->queries, job->stride, nullptr}, share->n_queries,
                     (AnnRows){share->widened, job->stride, nullptr}, n_rows, job->stride);
}

static void offer_tile(AnnBest *best, const SearchJob *job, AnnScoring scoring, const float *dots,
                       size_t first, size_t n_rows)
{
    const AnnFlatTerms *terms = job->flat->terms + first;
    AnnScoring fixed = {ANN_SCORE_L2, false, scoring.dims, scoring.query_norm};
    float keys[ROW_TILE] = {};

    /* Halves have only these two scores. As constants, they let the loops vectorise. */
    if (scoring.score == ANN_SCORE_L2) {
        for (size_t i = 0; i < n_rows; i++)
            keys[i] = ann_flat_hit(fixed, dots[i], terms[i], 0).key;
    } else {
        fixed.score = ANN_SCORE_DOT;
        for (size_t i = 0; i < n_rows; i++)
            keys[i] = ann_flat_hit(fixed, dots[i], terms[i], 0).key;
    }
    for (size_t word = 0; word < n_rows; word += 32) {
        uint32_t close = job->kernels->at_most(keys + word, best->limit) &
                         ann_live_rows(job->batch->dead, first + word, first + n_rows);

        for (; close; close &= close - 1) {
            size_t i = word + __builtin_ctz(close);

            ann_best_offer(best, ann_flat_hit(scoring, dots[i], terms[i], first + i));
        }
    }
}

static void search_tile(Share *share, const SearchJob *job, size_t first, size_t n_rows)
{
    bool can_multiply =
        job->flat->encoding == ANN_ENCODING_HALVES && job->batch->score != ANN_SCORE_L1;
    uint32_t *rows = share->listed + share->n_listed;
    size_t n_live = can_multiply && !job->batch->dead
                        ? n_rows
                        : list_live_rows(rows, job->batch->dead, first, first + n_rows);

    if (!can_multiply || n_live <= n_rows / SPARSE_SHARE) {
        share->n_listed += n_live;
        if (share->n_listed >= ROW_TILE)
            search_listed(share, job);
        return;
    }
    multiply_tile(share, job, first, n_rows);
    for (size_t q = 0; q < share->n_queries; q++)
        offer_tile(&share->best[q], job, share->scorings[q], share->dots + q * n_rows, first,
                   n_rows);
}

static void search_share(const void *context, size_t task, void *scratch)
{
    const SearchJob *job = context;
    Share share = {};

    start_share(&share, job, task * job->share, scratch);
    for (size_t first = 0; first < job->flat->n_rows; first += ROW_TILE)
        search_tile(&share, job, first, ANN_MIN(ROW_TILE, job->flat->n_rows - first));
    search_listed(&share, job);
    for (size_t q = 0; q < share.n_queries; q++)
        ann_best_finish(&share.best[q], job->batch->hits + (task * job->share + q) * job->batch->k,
                        job->batch->k);
}

AnnStatus ann_cpu_flat_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch)
{
    size_t share = ann_cpu_query_share(batch->n_queries, QUERY_TILE);
    SearchJob job = {ann_cpu_kernels(queue), flat,  batch,
                     ann_flat_width(flat),   share, ANN_MIN(batch->k, flat->n_rows)};

    return ann_cpu_run(queue, (AnnLoop){.run = search_share,
                                        .job = &job,
                                        .n_tasks = ANN_DIV_CEIL(batch->n_queries, share),
                                        .scratch_bytes = scratch_bytes(&job)});
}
