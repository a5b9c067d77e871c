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
    /* Whether one group may be assigned by products of halves, which are several times faster. */
    bool is_rough;
    const atomic_bool *cancelled;
} AnnKmeans;

/* Starts each centroid at a point of its group. */
AnnStatus ann_kmeans_seed(AnnQueue *queue, const AnnKmeans *kmeans, AnnRandom *random);
AnnStatus ann_kmeans_iterate(AnnQueue *queue, const AnnKmeans *kmeans, uint32_t n_iters);
/* Labels each point with its nearest centroid. */
AnnStatus ann_kmeans_assign(AnnQueue *queue, const AnnKmeans *kmeans);
/* Whether halves tell one group's centroids apart. In tight, distant clusters they cannot. */
bool ann_kmeans_may_be_rough(AnnQueue *queue, const AnnKmeans *kmeans);

#endif
