/* Rows minus their lists' centroids, a chunk at a time. */
#ifndef ANN_IVFPQ_RESIDUALS_H
#define ANN_IVFPQ_RESIDUALS_H

#include "engine/ivfpq/build.h"

typedef struct AnnResiduals {
    size_t capacity; /* rows: as many as were wanted, or a multiple of ANN_PQ_GROUP_ROWS */
    float *values;   /* [capacity][rot_dim], zero padded and not yet rotated */
    uint32_t *rows;
    uint32_t *lists;
    uint32_t *host_lists;
} AnnResiduals;

AnnResiduals ann_residuals_open(AnnScope *scope, const AnnPqBuild *build, size_t n_wanted);
/* Fills values and lists for these rows, unless the build has been cancelled. */
AnnStatus ann_residuals_load(const AnnPqBuild *build, const AnnResiduals *residuals,
                             const uint32_t *host_rows, size_t count);
/* Both matrices are [count][rot_dim]. */
void ann_residuals_rotate(const AnnPqBuild *build, float *to, const float *from, size_t count);

#endif
