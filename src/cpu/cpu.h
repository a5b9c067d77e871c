/* What the files of the CPU device share. device.h has the contract of each operation. */
#ifndef ANN_CPU_H
#define ANN_CPU_H

#include "cpu/kernels.h"

/* Smaller batches of queries stay on the calling thread, since the engine has one for each core. */
#define ANN_CPU_PARALLEL_QUERIES 32

const AnnKernels *ann_cpu_kernels(const AnnQueue *queue);

/* A loop whose tasks are independent. Each thread has its own scratch, aligned to a cache line. */
typedef struct AnnLoop {
    void (*run)(const void *job, size_t task, void *scratch);
    const void *job;
    size_t n_tasks;
    size_t scratch_bytes;
    bool serial;
} AnnLoop;

/* Does nothing once the queue has failed. */
AnnStatus ann_cpu_run(AnnQueue *queue, AnnLoop loop);
size_t ann_cpu_threads(void);
/* How many of a batch's queries each task should take, so that threads get equal work. */
size_t ann_cpu_query_share(size_t n_queries, size_t most);

/* Takes a piece off the front of a task's scratch. */
static inline void *ann_cpu_take(char **scratch, size_t bytes)
{
    void *piece = *scratch;

    *scratch += bytes;
    return piece;
}

/* A word with so many ones, or with all of them. */
static inline uint32_t ann_low_bits(size_t count)
{
    return count < 32 ? (1U << count) - 1 : UINT32_MAX;
}

/* A bit for each of the 32 rows from `first`, a multiple of 32, that is live and before `end`. */
static inline uint32_t ann_live_rows(const uint32_t *dead, size_t first, size_t end)
{
    return (dead ? ~dead[first / 32] : UINT32_MAX) & ann_low_bits(end - first);
}

/* |a - b|^2 and a . b in double, where no square of a float overflows or vanishes. */
double ann_cpu_distance2(const float *a, const float *b, size_t width);
double ann_cpu_dot(const float *a, const float *b, size_t width);
/* A float that is at least the root of a sum from those. */
float ann_cpu_root_above(double sum);

/* to[i][j] = a[i] . b[j] on the calling thread. No operand has an index. */
void ann_cpu_multiply(AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b, size_t width);

void ann_cpu_combine(AnnQueue *queue, AnnRows to, AnnRows a, float a_weight, AnnRows b,
                     float b_weight, size_t n_rows, uint32_t width);
void ann_cpu_norms(AnnQueue *queue, float *norms2, AnnRows rows, size_t n_rows, uint32_t width);
void ann_cpu_products(AnnQueue *queue, AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b,
                      uint32_t width);
void ann_cpu_gram(AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width);

void ann_cpu_assign(AnnQueue *queue, uint32_t *labels, const float *points, const float *centroids,
                    uint32_t width, const AnnGroup *groups, uint32_t n_groups);
void ann_cpu_average(AnnQueue *queue, float *centroids, uint32_t *counts, uint32_t *members,
                     uint32_t n_centroids, const float *points, const uint32_t *labels,
                     size_t n_points, uint32_t width);

void ann_cpu_flat_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                       uint32_t n_rows);
/* Writes the ann_flat_width() floats that row_sums wants. */
AnnScoring ann_cpu_prepare_query(float *to, const AnnFlat *flat, const AnnBatch *batch,
                                 size_t query);
AnnStatus ann_cpu_flat_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch);

void ann_cpu_pq_encode(AnnQueue *queue, const AnnIvfPq *index, uint32_t first_row,
                       const float *residuals, const uint32_t *lists, uint32_t n_rows,
                       const float *rotated_centroids);
AnnStatus ann_cpu_pq_search(AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                            const AnnBatch *batch);

void ann_cpu_pair(AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing);
void ann_cpu_invert(AnnQueue *queue, uint32_t *counts, uint32_t *rows, const uint32_t *starts,
                    const AnnLabels *labels);
void ann_cpu_join(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *reverse,
                  const uint32_t *counts, uint32_t room, uint32_t n_rows);
void ann_cpu_prune(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *nearest,
                   uint32_t k, uint32_t n_rows);
AnnStatus ann_cpu_graph_search(AnnQueue *queue, const AnnGraph *graph, const AnnWalk *walk,
                               const AnnBatch *batch);
AnnProgress ann_cpu_post(AnnQueue *queue, const AnnErrand *errand, void **ticket);
AnnProgress ann_cpu_collect(AnnQueue *queue, void *ticket, AnnHit *hits);

#endif
