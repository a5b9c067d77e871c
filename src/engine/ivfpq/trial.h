/*
 * Calibration searches for held-out rows, leaving their twins out of the answers. A search with
 * p probes and a window of w finds a true neighbour if its list is among the first p and its
 * estimate among the first w, so those two ranks give the recall of every setting at once.
 */
#ifndef ANN_IVFPQ_TRIAL_H
#define ANN_IVFPQ_TRIAL_H

#include "engine/ivfpq/build.h"
#include "engine/support/truth.h"

#define ANN_TRIAL_MAX_NEIGHBOURS 1024
#define ANN_TRIAL_MAX_WINDOW 8192

typedef struct AnnTrial {
    AnnTruth truth;
    float *margins;     /* [n_lists]: margins[p - 1] goes with p probes */
    bool fills_margins; /* trials start with the same queries, so one will do */
    uint32_t max_probes;
    uint32_t max_window;
} AnnTrial;

/* Sets the neighbours' ranks, margins and max_probes. positions is the inverse of build->order. */
AnnStatus ann_trial_rank_neighbours(const AnnPqBuild *build, const uint32_t *positions,
                                    AnnTrial *trial);
/*
 * For each of ann_calibrated_recalls, the cheapest setting that safely reaches it at this k.
 * Returns the best recall seen.
 */
float ann_trial_choose_settings(const AnnPqBuild *build, const AnnTrial *trial, uint32_t k,
                                AnnSetting *settings);

static inline AnnSample ann_trial_sample(const AnnPqBuild *build)
{
    return (AnnSample){build->queue, build->cancelled, build->frame,
                       build->rows,  build->n_rows,    build->held_out};
}

/* Searches the segment for the trial's queries. The hits last as long as the scope. */
AnnBatch ann_trial_search(AnnScope *scope, const AnnPqBuild *build, const AnnTrial *trial,
                          AnnProbe probe, uint32_t k);

#endif
