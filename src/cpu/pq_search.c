/* IVF-PQ search. A task's queries share one reading of the centroids and of the rotation. */
#include <string.h>

#include "cpu/best.h"
#include "cpu/pq_scan.h"

#define MAX_TASK_QUERIES 16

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

/* Choosing the probes is over before the scan begins, so they use the same memory. */
static size_t work_bytes(const SearchJob *job)
{
    return ANN_ROUND_UP(
        ANN_MAX(ann_pq_scan_bytes(job->index, job->batch), ann_best_bytes(job->most_probes)), 64);
}

static size_t scratch_bytes(const SearchJob *job)
{
    return work_bytes(job) + job->share * (job->rot_dim + job->index->n_lists) * sizeof(float) +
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

static void search_share(const void *context, size_t task, void *memory)
{
    const SearchJob *job = context;
    const AnnIvfPq *index = job->index;
    size_t first = task * job->share;
    size_t count = ANN_MIN(job->share, job->batch->n_queries - first);
    const float *queries = job->batch->queries + first * index->dims;
    char *scratch = memory;
    char *work = ann_cpu_take(&scratch, work_bytes(job));
    float *rotated = ann_cpu_take(&scratch, job->share * job->rot_dim * sizeof(float));
    float *scores = ann_cpu_take(&scratch, job->share * index->n_lists * sizeof(float));
    AnnHit *probes = ann_cpu_take(&scratch, job->most_probes * sizeof(AnnHit));

    rotate_queries(job, rotated, queries, count);
    score_lists(job, scores, queries, count);
    for (size_t q = 0; q < count; q++) {
        const float *own = queries + q * index->dims;
        const float *own_scores = scores + q * index->n_lists;
        float norm = ann_cpu_root_above(ann_cpu_dot(own, own, index->dims));
        AnnPqQuery query = {.kernels = job->kernels,
                            .index = index,
                            .probe = job->probe,
                            .batch = job->batch,
                            .rotated = rotated + q * job->rot_dim,
                            .norm = norm,
                            .lists = probes,
                            .n_lists = count_probes(job, own_scores, norm),
                            .hits = job->batch->hits + (first + q) * job->batch->k};

        choose_probes(probes, query.n_lists, own_scores, index->n_lists, work);
        ann_pq_scan(&query, work);
    }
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
        .share = ann_cpu_query_share(batch->n_queries, MAX_TASK_QUERIES),
    };

    return ann_cpu_run(queue, (AnnLoop){.run = search_share,
                                        .job = &job,
                                        .n_tasks = ANN_DIV_CEIL(batch->n_queries, job.share),
                                        .scratch_bytes = scratch_bytes(&job),
                                        .serial = batch->n_queries < ANN_CPU_PARALLEL_QUERIES});
}
