/* One round of search over all the parts of a resident index. */
#ifndef ANN_SEARCH_H
#define ANN_SEARCH_H

#include "engine/server/residency.h"

/* Queries that share a request, and where each one's answer goes. */
typedef struct AnnSearchBatch {
    AnnSearchRequest request;
    uint32_t n_queries;
    const float **queries;
    AnnSearchResult **results;
    AnnCandidate **candidates;
    const AnnTid *mask;
    uint32_t n_mask_tids; /* 0 for no mask */
} AnnSearchBatch;

/*
 * Fails with ANN_STALE if the index must be loaded first, and with ANN_TOO_LARGE if the answers
 * need more room or the index is on another device than the queue.
 */
AnnStatus ann_search(AnnQueue *queue, AnnResident *resident, const AnnSearchBatch *batch,
                     AnnError *error);

/* The pool to take a queue from. */
AnnPool *ann_search_pool(AnnResident *resident);

#endif
