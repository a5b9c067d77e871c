/* One round of search over all the parts of a resident index. */
#ifndef ANN_SEARCH_H
#define ANN_SEARCH_H

#include "engine/server/residency.h"
#include "engine/support/scope.h"

/* Queries that share a request, and where each one's answer goes. */
typedef struct AnnSearchBatch {
    AnnSearchRequest request;
    uint32_t n_queries;
    const float **queries;
    AnnSearchResult **results;
    AnnCandidate **candidates;
    const AnnTid *mask;
    uint32_t n_mask_tids; /* 0 for no mask */
    AnnTid left_out;      /* for a lone query with no mask; an offset of 0 for none */
} AnnSearchBatch;

/*
 * Fails with ANN_STALE if the index must be loaded first, and with ANN_TOO_LARGE if the answers
 * need more room or the index is on another device than the queue.
 */
AnnStatus ann_search(AnnQueue *queue, AnnResident *resident, const AnnSearchBatch *batch,
                     AnnError *error);

/* The pool to take a queue from. */
AnnPool *ann_search_pool(AnnResident *resident);

/* The steps of a search, for callers that run the parts themselves, under the index's lock. */

typedef struct AnnSearchPlan {
    AnnEffort efforts[ANN_MAX_PARTS];
    uint32_t n_wanted[ANN_MAX_PARTS]; /* 0 for a part with nothing to give */
    AnnSearchResult result;           /* n_candidates is the most that a query can get */
    uint64_t n_live;
} AnnSearchPlan;

AnnStatus ann_search_check(const AnnResident *resident, const AnnSearchRequest *request,
                           AnnError *error);
/* The scope is needed only for a mask. */
void ann_search_plan(AnnScope *scope, const AnnResident *resident, const AnnSearchBatch *batch,
                     AnnSearchPlan *plan);
/* Keeps the lowest of both lists in the first, and returns how many that is. */
uint32_t ann_search_merge(AnnCandidate *into, uint32_t n_into, const AnnCandidate *from,
                          uint32_t n_from, uint32_t most);
void ann_search_conclude(AnnSearchResult *result, uint64_t n_live, int64_t elapsed_ns);

#endif
