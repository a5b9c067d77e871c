/*
 * Calibration searches for held-out rows, leaving the row itself out of the answers. A search with
 * p probes and a window of w finds a true neighbour if its list is among the first p and its
 * estimate among the first w, so those two ranks give the recall of every setting at once.
 */
#ifndef ANN_IVFPQ_TRIAL_H
#define ANN_IVFPQ_TRIAL_H

#include "engine/ivfpq/build.h"

#define ANN_TRIAL_MAX_NEIGHBOURS 1024
#define ANN_TRIAL_MAX_WINDOW 8192

typedef struct AnnNeighbour {
    float score; /* the same for rows that tie */
    uint32_t row;
    uint32_t probe_rank;    /* from 0 */
    uint32_t estimate_rank; /* from 0; max_window if it was not found */
} AnnNeighbour;

typedef struct AnnTrial {
    const float *queries; /* host: the first held-out rows, framed as queries */
    uint32_t n_queries;
    uint32_t n_neighbours;
    AnnNeighbour *neighbours; /* [n_queries][n_neighbours], nearest first */
    uint32_t max_probes;
    uint32_t max_window;
} AnnTrial;

/* Sets each neighbour's score and row, by exact search of the build's rows, packed in flat. */
AnnStatus ann_trial_find_neighbours(const AnnPqBuild *build, const AnnFlat *flat, AnnTrial *trial);
/* Sets their ranks, and max_probes. positions is the inverse of build->order. */
AnnStatus ann_trial_rank_neighbours(const AnnPqBuild *build, const uint32_t *positions,
                                    AnnTrial *trial);
/* For each of ann_calibrated_recalls, the cheapest setting that safely reaches it at this k. */
void ann_trial_choose_settings(const AnnPqBuild *build, const AnnTrial *trial, uint32_t k,
                               AnnSetting *settings);

static inline AnnNeighbour *ann_trial_neighbours(const AnnTrial *trial, size_t query)
{
    return trial->neighbours + query * trial->n_neighbours;
}

static inline AnnBatch ann_trial_batch(const AnnPqBuild *build, const AnnTrial *trial,
                                       AnnScope *scope, uint32_t k)
{
    return (AnnBatch){
        .score = ann_frame_score(build->frame),
        .queries = trial->queries,
        .n_queries = trial->n_queries,
        .k = k,
        .hits = ann_scope_host(scope, sizeof(AnnHit) * trial->n_queries * k),
    };
}

/* Runs a batch in pieces, to notice cancellation. It searches flat if that is not NULL. */
AnnStatus ann_trial_search(const AnnPqBuild *build, const AnnFlat *flat, const AnnProbe *probe,
                           const AnnBatch *batch);

#endif
