/* One query's pass over the lists that it probes. */
#ifndef ANN_CPU_PQ_SCAN_H
#define ANN_CPU_PQ_SCAN_H

#include "cpu/cpu.h"

typedef struct AnnPqQuery {
    const AnnKernels *kernels;
    const AnnIvfPq *index;
    const AnnProbe *probe;
    const AnnBatch *batch;
    const float *rotated;
    float norm;
    size_t n_rows; /* in all the lists that it probes */
    AnnHit *hits;
} AnnPqQuery;

typedef struct AnnPqScan AnnPqScan;

size_t ann_pq_scan_bytes(const AnnIvfPq *index, const AnnBatch *batch);
/* The scan lives in scratch, which is aligned to a cache line. */
AnnPqScan *ann_pq_scan_start(const AnnPqQuery *query, char *scratch);
/* The key is its centroid's score. Order changes no hit, but near lists first is faster. */
void ann_pq_scan_list(AnnPqScan *scan, AnnHit list);
/* Writes the hits. */
void ann_pq_scan_finish(AnnPqScan *scan);

static inline size_t ann_pq_list_rows(const AnnIvfPq *index, uint32_t list)
{
    return list == ANN_NO_ROW ? 0 : index->list_starts[list + 1] - index->list_starts[list];
}

#endif
