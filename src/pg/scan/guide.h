/*
 * What ann's plan nodes tell an index scan beneath them, and what the scan reports back. A scan
 * without a guide is exact, and knows nothing of its filter.
 */
#ifndef ANN_GUIDE_H
#define ANN_GUIDE_H

#include "access/skey.h"
#include "nodes/execnodes.h"

#include "protocol/types.h"

typedef struct AnnScanStats {
    uint64 n_rounds;
    uint64 n_exact_rounds;
    uint64 n_masked_rounds;
    uint64 n_mask_rows;
    uint64 n_persistent_rounds;
    uint64 breadth;
    uint64 n_candidates;
    uint64 n_refined;
    uint64 engine_ns;
    bool used_gpu;
    bool used_cpu;
    bool searched_alone;
} AnnScanStats;

/* Other indexes that find a superset of the rows that pass the filter. */
typedef struct AnnGuideBitmap {
    PlanState *node; /* NULL if there are none */
    double n_rows;   /* these two are the planner's estimates */
    double share;
} AnnGuideBitmap;

/* The node's conditions, which the scan applies itself. Either may be NULL. */
typedef struct AnnConditions {
    ExprState *filter; /* is tested before a row's vector is read */
    ExprState *radius; /* reads a distance from the domain value, and fails from some distance on */
} AnnConditions;

typedef struct AnnGuide {
    IndexScanState *node;
    const LimitState *limit; /* has its count by the time the scan is asked for a row */
    bool may_approximate;
    int64 patience; /* rows beyond the LIMIT after which such a scan gives up; 0 for never */
    bool nulls_first;
    bool nans_first;
    AnnTid left_out; /* a row that rounds treat as never indexed, to measure recall with it */

    AnnConditions conditions;
    /* Those to use instead when each of these vectors turns out to be the query. */
    AnnConditions twin_conditions;
    List *twins;
    bool is_filter_fixed; /* the same rows pass at every rescan */
    double filter_share;  /* of the rows that are expected to pass; 0 if unknown */
    AnnGuideBitmap bitmap;
    /* Where the output reads the distance, as the domain value. NULL if it does not. */
    ExprContext *distance_context;
    struct AnnAhead *ahead; /* NULL unless queries are read ahead */

    /* Since AnnLimit last reset them: */
    bool was_approximate;
    bool ran_out_inexactly;
    bool gave_up;

    AnnScanStats stats;
} AnnGuide;

/* Bits 16 to 31 of a key's flags are the access method's. The executor never calls this key. */
#define ANN_KEY_HAS_GUIDE 0x00010000

static inline void ann_guide_attach(AnnGuide *guide, ScanKeyData *key)
{
    key->sk_flags |= ANN_KEY_HAS_GUIDE;
    key->sk_func.fn_extra = guide;
}

static inline AnnGuide *ann_guide_of(const ScanKeyData *key)
{
    return key->sk_flags & ANN_KEY_HAS_GUIDE ? key->sk_func.fn_extra : nullptr;
}

#endif
