/*
 * What an AnnLimit node tells an index scan beneath it, and what the scan reports back. A scan
 * without a guide is exact.
 */
#ifndef ANN_GUIDE_H
#define ANN_GUIDE_H

#include "nodes/execnodes.h"

typedef struct AnnScanStats {
    uint64 n_rounds;
    uint64 n_exact_rounds;
    uint64 n_probes;
    uint64 n_candidates;
    uint64 n_refined;
    uint64 engine_ns;
    bool used_gpu;
    bool used_cpu;
    bool searched_alone;
} AnnScanStats;

typedef struct AnnGuide {
    const LimitState *limit; /* has its count by the time the scan is asked for a row */
    IndexScanState *node;
    bool may_approximate;
    /* The node's filter, which the scan then applies itself, before it reads a vector. */
    ExprState *filter;
    /* The node's output reads the distance from its expression context's domain value. */
    bool wants_distance;

    /* Since the node last reset them: */
    bool was_approximate;
    bool ran_out_after_dropping;

    AnnScanStats stats;
} AnnGuide;

/* Bits 16 to 31 of a key's flags are the access method's. The executor never calls this key. */
#define ANN_KEY_HAS_GUIDE 0x00010000

static inline void ann_guide_attach(AnnGuide *guide)
{
    guide->node->iss_OrderByKeys[0].sk_flags |= ANN_KEY_HAS_GUIDE;
    guide->node->iss_OrderByKeys[0].sk_func.fn_extra = guide;
}

static inline AnnGuide *ann_guide_of(const ScanKeyData *key)
{
    return key->sk_flags & ANN_KEY_HAS_GUIDE ? key->sk_func.fn_extra : NULL;
}

#endif
