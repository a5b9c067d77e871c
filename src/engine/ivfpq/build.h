/* The steps of an IVF-PQ build, in order, and the state that they hand on. */
#ifndef ANN_IVFPQ_BUILD_H
#define ANN_IVFPQ_BUILD_H

#include "engine/format.h"
#include "engine/frame.h"
#include "engine/support/sampling.h"
#include "engine/support/scope.h"

typedef struct AnnPqBuild {
    AnnQueue *queue;
    const atomic_bool *cancelled;
    const AnnFrame *frame;
    AnnRandom random;

    const float *rows; /* device, framed */
    uint32_t n_rows;
    uint32_t dims;
    uint32_t rot_dim;
    float far_norm; /* few rows are longer */

    AnnSegment *segment;
    const AnnPqShape *shape;

    /* Host arrays of row numbers. The first two are in random order and share no row. */
    uint32_t *held_out;
    uint32_t n_held_out;
    uint32_t *trainable;
    uint32_t n_trainable;
    uint32_t *lists;       /* the list of each row */
    uint32_t *order;       /* the row at each position of the segment */
    uint32_t *list_starts; /* positions */
} AnnPqBuild;

/* Allocates and fills a segment, but for what every kind has. The rows are in the frame. */
AnnStatus ann_ivfpq_build(AnnQueue *queue, const AnnBuildInput *input, const AnnFrame *frame,
                          AnnSegment *segment);

AnnPqShape ann_ivfpq_choose_shape(const AnnBuildOptions *options, uint32_t dims, uint32_t n_rows,
                                  uint32_t n_trainable);
AnnStatus ann_ivfpq_make_lists(AnnPqBuild *build);
AnnStatus ann_ivfpq_train_rotation(AnnPqBuild *build);
AnnStatus ann_ivfpq_train_codebooks(AnnPqBuild *build);
AnnStatus ann_ivfpq_encode(AnnPqBuild *build);
AnnStatus ann_ivfpq_calibrate(AnnPqBuild *build);

static inline float *ann_ivfpq_centroids(const AnnPqBuild *build)
{
    return ann_segment_section(build->segment, build->segment->layout.centroids);
}

#endif
