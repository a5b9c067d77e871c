/* IVF-PQ search, one query to a task. Tables hold the rotated query's products with codewords. */
#include <string.h>

#include "cpu/best.h"
#include "cpu/cpu.h"

#define TILE_ROWS ((size_t)16 * ANN_PQ_GROUP_ROWS)

typedef struct SearchJob {
    const AnnKernels *kernels;
    const AnnIvfPq *index;
    const AnnBatch *batch;
    bool exact;
    bool use_halves;
    float margin;
    size_t least_probes;
    size_t most_probes;
    size_t rot_dim;
    size_t n_entries; /* of all tables together */
} SearchJob;

typedef struct Search {
    const SearchJob *job;
    const float *query;
    float query_norm;
    float *tables;
    uint16_t *half_tables;
    float table_unit; /* what an entry of 1 stands for */
    float *rotated;
    float *list_scores;
    AnnHit *probes;
    AnnBest best;
} Search;

static size_t scratch_bytes(const SearchJob *job)
{
    return job->n_entries * (sizeof(float) + sizeof(uint16_t)) +
           (job->rot_dim + job->index->n_lists) * sizeof(float) + job->most_probes * sizeof(AnnHit);
}

static Search start_search(const SearchJob *job, size_t q, char *scratch)
{
    const AnnBatch *batch = job->batch;
    size_t dims = job->index->dims;
    Search search = {.job = job, .query = batch->queries + q * dims, .table_unit = 1};

    search.query_norm = ann_cpu_root_above(ann_cpu_dot(search.query, search.query, dims));
    search.tables = ann_cpu_take(&scratch, job->n_entries * sizeof(float));
    search.half_tables = ann_cpu_take(&scratch, job->n_entries * sizeof(uint16_t));
    search.rotated = ann_cpu_take(&scratch, job->rot_dim * sizeof(float));
    search.list_scores = ann_cpu_take(&scratch, job->index->n_lists * sizeof(float));
    search.probes = ann_cpu_take(&scratch, job->most_probes * sizeof(AnnHit));
    search.best = ann_best_start(batch->hits + q * batch->k, batch->k);
    return search;
}

static void rotate_query(Search *search)
{
    const SearchJob *job = search->job;
    const AnnIvfPq *index = job->index;
    size_t block = index->rot_block;

    memset(search->rotated, 0, job->rot_dim * sizeof(float));
    if (!index->rotation) {
        memcpy(search->rotated, search->query, index->dims * sizeof(float));
        return;
    }
    for (size_t first = 0; first < index->dims; first += block) {
        size_t n_inputs = ANN_MIN(block, index->dims - first);
        size_t end = ANN_MIN(first + block, job->rot_dim);
        /* Where the inputs end early, the rows' used parts are no longer dense. */
        size_t step = n_inputs == block ? block : 1;

        for (size_t j = first; j < end; j += step)
            job->kernels->dots(search->rotated + j, search->query + first,
                               index->rotation + j * block, step, n_inputs);
    }
}

static size_t count_probes(const Search *search)
{
    const SearchJob *job = search->job;
    const float *scores = search->list_scores;
    float lowest = INFINITY;
    size_t count = 0;

#pragma omp simd reduction(min : lowest)
    for (size_t list = 0; list < job->index->n_lists; list++)
        lowest = ANN_MIN(lowest, scores[list]);

    float limit = ann_stretch_limit(job->batch->score, lowest, search->query_norm, job->margin);

    for (size_t list = 0; list < job->index->n_lists; list++)
        count += scores[list] <= limit;
    return ANN_MIN(ANN_MAX(count, job->least_probes), job->most_probes);
}

/* Returns how many. */
static size_t choose_probes(Search *search)
{
    const SearchJob *job = search->job;
    const AnnIvfPq *index = job->index;
    bool dot = job->batch->score == ANN_SCORE_DOT;

    (dot ? job->kernels->dots : job->kernels->distances)(
        search->list_scores, search->query, index->centroids, index->n_lists, index->dims);
    for (size_t list = 0; dot && list < index->n_lists; list++)
        search->list_scores[list] *= -1;

    AnnBest nearest = ann_best_start(search->probes, count_probes(search));

    for (uint32_t list = 0; list < index->n_lists; list++)
        ann_best_offer(&nearest, (AnnHit){.key = search->list_scores[list], .row = list}, NULL);
    ann_best_finish(&nearest);
    return nearest.k;
}

static void fill_tables(Search *search, size_t list)
{
    const AnnIvfPq *index = search->job->index;
    size_t n_codewords = (size_t)1 << index->pq_bits;

    for (size_t s = 0; s < index->pq_dim; s++) {
        size_t book = index->codebook_kind == ANN_CODEBOOK_CLUSTER ? list : s;

        search->job->kernels->table(
            search->tables + s * n_codewords, search->rotated + s * index->pq_len,
            index->codebooks + book * n_codewords * index->pq_len, n_codewords, index->pq_len);
    }
    if (search->job->use_halves)
        search->table_unit = search->job->kernels->narrow_scaled(
            search->half_tables, search->tables, search->job->n_entries);
}

static void offer_rows(Search *search, AnnHit list, const float *sums, size_t first, size_t end)
{
    const SearchJob job = *search->job;
    const AnnPqTerms *terms = job.index->terms;
    const AnnBatch batch = *job.batch;
    bool l2 = batch.score == ANN_SCORE_L2;
    float weight = (l2 ? -2.0F : -1.0F) * search->table_unit;

    for (size_t row = first; row < end; row++) {
        float key = list.key + ((l2 ? terms[row].bias : 0) + weight * sums[row - first]);

        if (job.exact)
            key = ann_pq_lower_bound(batch.score, (uint32_t)job.rot_dim, search->query_norm,
                                     job.index->list_reach[list.row], key, terms[row].error);
        ann_best_offer(&search->best, (AnnHit){key, INFINITY, (uint32_t)row}, batch.dead);
    }
}

/* A tile ends before a group that is all dead, as most are under a sparse mask. */
static size_t find_tile_end(const uint32_t *dead, size_t tile, size_t end)
{
    size_t row = tile;

    while (row < ANN_MIN(tile + TILE_ROWS, end) && !(dead && dead[row / 32] == UINT32_MAX))
        row += ANN_PQ_GROUP_ROWS;
    return row;
}

static void scan_list(Search *search, AnnHit list)
{
    const SearchJob *job = search->job;
    const AnnIvfPq *index = job->index;
    size_t n_words = ann_pq_words(index->pq_dim, index->pq_bits);
    size_t start = index->list_starts[list.row];
    size_t end = index->list_starts[list.row + 1];
    _Alignas(64) float sums[TILE_ROWS];

    for (size_t tile = start - start % ANN_PQ_GROUP_ROWS, next; tile < end; tile = next) {
        next = find_tile_end(job->batch->dead, tile, end);
        if (next == tile) {
            next += ANN_PQ_GROUP_ROWS;
            continue;
        }

        size_t first = ANN_MAX(tile, start);
        size_t last = ANN_MIN(next, end);
        AnnCodeGroups codes = {index->codes + tile * n_words,
                               ANN_DIV_CEIL(last - tile, ANN_PQ_GROUP_ROWS), index->pq_dim,
                               index->pq_bits};

        if (job->use_halves)
            job->kernels->scan_halves(sums, codes, search->half_tables);
        else
            job->kernels->scan(sums, codes, search->tables);
        offer_rows(search, list, sums + (first - tile), first, last);
    }
}

static void search_query(const void *context, size_t task, void *scratch)
{
    const SearchJob *job = context;
    const AnnIvfPq *index = job->index;
    Search search = start_search(job, task, scratch);
    bool shared_tables = index->codebook_kind != ANN_CODEBOOK_CLUSTER;
    size_t n_probes = choose_probes(&search);

    rotate_query(&search);
    if (shared_tables)
        fill_tables(&search, 0);
    for (size_t p = 0; p < n_probes && search.probes[p].row != ANN_NO_ROW; p++) {
        uint32_t list = search.probes[p].row;

        if (index->list_starts[list] == index->list_starts[list + 1])
            continue;
        if (!shared_tables)
            fill_tables(&search, list);
        scan_list(&search, search.probes[p]);
    }
    ann_best_finish(&search.best);
}

AnnStatus ann_cpu_pq_search(AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                            const AnnBatch *batch)
{
    const AnnKernels *kernels = ann_cpu_kernels(queue);
    uint32_t n_probes = probe->exact ? index->n_lists : probe->n_probes;
    SearchJob job = {
        .kernels = kernels,
        .index = index,
        .batch = batch,
        .exact = probe->exact,
        .use_halves = kernels->scan_halves && index->pq_bits == 8 && !probe->exact &&
                      probe->lut_dtype != ANN_DTYPE_FP32,
        .margin = probe->margin,
        .least_probes = n_probes,
        .most_probes = ann_stretch_most(n_probes, probe->margin, index->n_lists),
        .rot_dim = (size_t)index->pq_dim * index->pq_len,
        .n_entries = (size_t)index->pq_dim << index->pq_bits,
    };

    return ann_cpu_run(queue, (AnnLoop){.run = search_query,
                                        .job = &job,
                                        .n_tasks = batch->n_queries,
                                        .scratch_bytes = scratch_bytes(&job),
                                        .serial = batch->n_queries < ANN_CPU_PARALLEL_QUERIES});
}
