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
    const AnnHit *lists; /* each with its centroid's score, nearest first */
    size_t n_lists;
    AnnHit *hits;
} AnnPqQuery;

size_t ann_pq_scan_bytes(const AnnIvfPq *index, const AnnBatch *batch);
/* scratch is aligned to a cache line. */
void ann_pq_scan(const AnnPqQuery *query, char *scratch);

#endif
