/*
 * IVF-PQ search. A task's queries share one reading of the centroids and of the rotation. Each
 * scans its nearest lists alone, which tells it what to rule out. They then sweep the other lists
 * together, so that a list comes from memory once however many probe it.
 */
#include <string.h>

#include "cpu/best.h"
#include "cpu/pq_scan.h"

#define MAX_TASK_QUERIES 16
#define NEAR_LISTS 16
/* A task takes fewer queries where their scans would need more memory than this. */
#define MAX_TASK_BYTES ((size_t)7 << 20)

typedef struct SearchJob {
    const AnnKernels *kernels;
    const AnnIvfPq *index;
    const AnnProbe *probe;
    const AnnBatch *batch;
    size_t least_probes;
    size_t most_probes;
    size_t rot_dim;
    size_t share; /* queries for each task */
} SearchJob;

/* A scan that has yet to read the lists from `first` to `last`, by ann_ordered(score, list). */
typedef struct Sweeper {
    AnnPqScan *scan;
    const float *scores;
    uint64_t first;
    uint64_t last;
} Sweeper;

/* Choosing the probes is over before the scan begins, so they use the same memory. */
static size_t work_bytes(const SearchJob *job)
{
    return ANN_ROUND_UP(
        ANN_MAX(ann_pq_scan_bytes(job->index, job->batch), ann_best_bytes(job->most_probes)), 64);
}

static size_t scratch_bytes(const SearchJob *job)
{
    return job->share * (work_bytes(job) + (job->rot_dim + job->index->n_lists) * sizeof(float)) +
           job->most_probes * sizeof(AnnHit);
}

static void rotate_queries(const SearchJob *job, float *rotated, const float *queries, size_t count)
{
    const AnnIvfPq *index = job->index;
    size_t block = index->rot_block;

    memset(rotated, 0, count * job->rot_dim * sizeof(float));
    for (size_t q = 0; !index->rotation && q < count; q++)
        memcpy(rotated + q * job->rot_dim, queries + q * index->dims, index->dims * sizeof(float));
    for (size_t first = 0; index->rotation && first < index->dims; first += block)
        job->kernels->dots(rotated + first, job->rot_dim,
                           (AnnMatrix){queries + first, index->dims, count},
                           (AnnMatrix){index->rotation + first * block, block,
                                       ANN_MIN(block, job->rot_dim - first)},
                           ANN_MIN(block, index->dims - first));
}

static void score_lists(const SearchJob *job, float *scores, const float *queries, size_t count)
{
    const AnnIvfPq *index = job->index;
    bool dot = job->batch->score == ANN_SCORE_DOT;

    (dot ? job->kernels->dots : job->kernels->distances)(
        scores, index->n_lists, (AnnMatrix){queries, index->dims, count},
        (AnnMatrix){index->centroids, index->dims, index->n_lists}, index->dims);
    for (size_t i = 0; dot && i < count * index->n_lists; i++)
        scores[i] *= -1;
}

static size_t count_probes(const SearchJob *job, const float *scores, float query_norm)
{
    float lowest = INFINITY;
    size_t count = 0;

    if (job->most_probes == job->least_probes)
        return job->least_probes;
#pragma omp simd reduction(min : lowest)
    for (size_t list = 0; list < job->index->n_lists; list++)
        lowest = ANN_MIN(lowest, scores[list]);

    float limit = ann_stretch_limit(job->batch->score, lowest, query_norm, job->probe->margin);

    for (size_t list = 0; list < job->index->n_lists; list++)
        count += scores[list] <= limit;
    return ANN_MIN(ANN_MAX(count, job->least_probes), job->most_probes);
}

static void choose_probes(AnnHit *probes, size_t n_probes, const float *scores, uint32_t n_lists,
                          void *work)
{
    AnnBest nearest = ann_best_start(work, n_probes);

    for (uint32_t list = 0; list < n_lists; list++)
        ann_best_offer(&nearest, (AnnHit){.key = scores[list], .row = list});
    ann_best_finish(&nearest, probes, n_probes);
}

/* Returns whether there are lists left for the sweep. */
static bool scan_near_lists(Sweeper *sweeper, AnnPqQuery query, const AnnHit *probes,
                            size_t n_probes, char *work)
{
    for (size_t i = 0; i < n_probes; i++)
        query.n_rows += ann_pq_list_rows(query.index, probes[i].row);
    sweeper->scan = ann_pq_scan_start(&query, work);
    for (size_t i = 0; i < ANN_MIN(n_probes, NEAR_LISTS); i++)
        ann_pq_scan_list(sweeper->scan, probes[i]);
    if (n_probes <= NEAR_LISTS) {
        ann_pq_scan_finish(sweeper->scan);
        return false;
    }
    sweeper->first = ann_ordered(probes[NEAR_LISTS].key, probes[NEAR_LISTS].row);
    sweeper->last = ann_ordered(probes[n_probes - 1].key, probes[n_probes - 1].row);
    return true;
}

static void sweep(const Sweeper *sweepers, size_t count, uint32_t n_lists)
{
    for (uint32_t list = 0; count > 0 && list < n_lists; list++) {
        for (const Sweeper *sweeper = sweepers; sweeper < sweepers + count; sweeper++) {
            uint64_t order = ann_ordered(sweeper->scores[list], list);

            if (order >= sweeper->first && order <= sweeper->last)
                ann_pq_scan_list(sweeper->scan,
                                 (AnnHit){.key = sweeper->scores[list], .row = list});
        }
    }
    for (size_t i = 0; i < count; i++)
        ann_pq_scan_finish(sweepers[i].scan);
}

static void search_share(const void *context, size_t task, void *memory)
{
    const SearchJob *job = context;
    const AnnIvfPq *index = job->index;
    size_t first = task * job->share;
    size_t count = ANN_MIN(job->share, job->batch->n_queries - first);
    const float *queries = job->batch->queries + first * index->dims;
    char *scratch = memory;
    char *work = ann_cpu_take(&scratch, job->share * work_bytes(job));
    float *rotated = ann_cpu_take(&scratch, job->share * job->rot_dim * sizeof(float));
    float *scores = ann_cpu_take(&scratch, job->share * index->n_lists * sizeof(float));
    AnnHit *probes = ann_cpu_take(&scratch, job->most_probes * sizeof(AnnHit));
    Sweeper sweepers[MAX_TASK_QUERIES];
    size_t n_sweepers = 0;

    rotate_queries(job, rotated, queries, count);
    score_lists(job, scores, queries, count);
    for (size_t q = 0; q < count; q++) {
        const float *own = queries + q * index->dims;
        const float *own_scores = scores + q * index->n_lists;
        float norm = ann_cpu_root_above(ann_cpu_dot(own, own, index->dims));
        size_t n_probes = count_probes(job, own_scores, norm);
        char *own_work = work + n_sweepers * work_bytes(job);
        AnnPqQuery query = {.kernels = job->kernels,
                            .index = index,
                            .probe = job->probe,
                            .batch = job->batch,
                            .rotated = rotated + q * job->rot_dim,
                            .norm = norm,
                            .hits = job->batch->hits + (first + q) * job->batch->k};

        choose_probes(probes, n_probes, own_scores, index->n_lists, own_work);
        sweepers[n_sweepers].scores = own_scores;
        n_sweepers += scan_near_lists(&sweepers[n_sweepers], query, probes, n_probes, own_work);
    }
    sweep(sweepers, n_sweepers, index->n_lists);
}

AnnStatus ann_cpu_pq_search(AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                            const AnnBatch *batch)
{
    uint32_t n_probes = probe->exact ? index->n_lists : probe->n_probes;
    SearchJob job = {
        .kernels = ann_cpu_kernels(queue),
        .index = index,
        .probe = probe,
        .batch = batch,
        .least_probes = n_probes,
        .most_probes = ann_stretch_most(n_probes, probe->margin, index->n_lists),
        .rot_dim = (size_t)index->pq_dim * index->pq_len,
    };
    size_t n_fitting = ANN_MAX(MAX_TASK_BYTES / work_bytes(&job), 1);

    job.share = ann_cpu_query_share(batch->n_queries, ANN_MIN(n_fitting, MAX_TASK_QUERIES));
    return ann_cpu_run(queue, (AnnLoop){.run = search_share,
                                        .job = &job,
                                        .n_tasks = ANN_DIV_CEIL(batch->n_queries, job.share),
                                        .scratch_bytes = scratch_bytes(&job),
                                        .serial = batch->n_queries < ANN_CPU_PARALLEL_QUERIES});
}
