/* Lloyd's algorithm, on many independent groups of points at once. */
#ifndef ANN_KMEANS_H
#define ANN_KMEANS_H

#include "engine/support/sampling.h"
#include "engine/support/scope.h"

typedef struct AnnKmeans {
    float *centroids;
    const float *points;
    uint32_t *labels; /* for each point */
    uint32_t width;
    const AnnGroup *groups; /* host; in order, with no gap in points or centroids */
    uint32_t n_groups;
    /* Whether to even out the clusters' sizes, as well as to refill empty ones. */
    bool balanced;
    /* The points again, for one group that needs no more precision than this. May be NULL. */
    const AnnFlat *halves;
    const atomic_bool *cancelled;
} AnnKmeans;

/* Starts each centroid at a point of its group. */
AnnStatus ann_kmeans_seed(AnnQueue *queue, const AnnKmeans *kmeans, AnnRandom *random);
AnnStatus ann_kmeans_iterate(AnnQueue *queue, const AnnKmeans *kmeans, uint32_t n_iters);
/* Labels each point with its nearest centroid. */
AnnStatus ann_kmeans_assign(AnnQueue *queue, const AnnKmeans *kmeans);

#endif
