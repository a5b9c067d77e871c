/* The state that a scan's stages share. */
#ifndef ANN_SCAN_H
#define ANN_SCAN_H

#include "access/genam.h"
#include "access/relscan.h"
#include "lib/pairingheap.h"
#include "utils/tuplesort.h"

#include "pg/fetch.h"
#include "pg/link/ask.h"
#include "pg/scan/guide.h"

/* The operator's distance to a row is in [lower, upper]. Once settled, both are that distance. */
typedef struct AnnRow {
    pairingheap_node node;
    ItemPointerData tid;
    bool is_settled;
    bool is_null;
    double lower;
    double upper;
} AnnRow;

/* One search on the device, and how far the scan has got through its candidates. */
typedef struct AnnRound {
    AnnAnswer answer;
    bool was_read_ahead;
    uint32 k;
    uint32 next;
    uint32 n_prefetched;
    uint32 n_passed; /* of those before next, the ones that are visible and pass the filter */
} AnnRound;

/* Of estimates, against the distances that their rows turned out to have. */
typedef struct AnnErrors {
    double count;
    double sum;
    double squares;
} AnnErrors;

typedef enum AnnStage {
    ANN_STAGE_START,
    ANN_STAGE_FRONT,     /* NULLs and NaNs, where the order puts them first */
    ANN_STAGE_RANKED,    /* rounds of candidates from the engine */
    ANN_STAGE_LEFTOVERS, /* whatever those did not cover, sorted here */
} AnnStage;

/* Where the leftovers are. */
typedef enum AnnRemainder {
    ANN_REMAINDER_ALL,
    ANN_REMAINDER_UNRANKED,
    ANN_REMAINDER_MASK,
} AnnRemainder;

typedef enum AnnMaskSource {
    ANN_MASK_NONE,
    ANN_MASK_BITMAP,
    ANN_MASK_TABLE,
} AnnMaskSource;

/* A superset of the rows that pass the filter. An offset of 0 stands for a whole block. */
typedef struct AnnScanMask {
    AnnMaskSource source;
    AnnTid *tids;
    uint32 n_tids;
    uint32 capacity;
    bool has_whole_blocks;
    bool is_too_long; /* and so incomplete */
} AnnScanMask;

/* What one query's scan holds. It starts as zeros, and its memory goes at the next rescan. */
typedef struct AnnScanQuery {
    AnnStage stage;
    const AnnVector *query;      /* NULL for a NULL, or for a scan with no order */
    const float *prepared_query; /* NULL unless a device can rank rows by it */
    AnnMetaHeader header;
    AnnSearchParams params; /* of the first round */
    double first_window;    /* how many candidates that pass hold the first k rows */
    AnnRound round;
    bool is_masked;
    AnnErrors errors;

    struct seen_hash *seen;
    pairingheap waiting; /* taken from a round and not yet returned, by lower bound */
    AnnRow last;         /* the row last returned */
    uint64 n_returned;
    uint64 n_dropped;
    bool is_lossy; /* a row was returned that may not be the next nearest */

    AnnRemainder remainder;
    Tuplesortstate *leftovers;
    TupleTableSlot *leftover;
} AnnScanQuery;

typedef struct AnnScan {
    IndexScanDesc descriptor;
    AnnColumn column;
    AnnGuide *guide; /* never NULL */
    AnnGuide no_guide;
    const AnnConditions *conditions; /* of the guide, for this query */
    bool needs_distances;
    FmgrInfo distance;
    AnnFetcher *fetcher;  /* opened on first use */
    ExprState *predicate; /* of a partial index, made on first use */
    AnnScanMask mask;     /* outlasts a rescan if the filter is fixed */
    double widening_ns;   /* what queries that are read ahead would have saved with it */
    MemoryContext scan_context;
    MemoryContext search_context;
    AnnScanQuery search;
} AnnScan;

/* refine.c */

AnnFetcher *ann_row_fetcher(AnnScan *scan);
/* Whether the row is visible and passes the filter. If so, and if asked, also settles it. */
bool ann_row_check(AnnScan *scan, AnnRow *row, bool settles);
/* Whether a lossy scan has passed this row's place, in which case it counts as dropped. */
bool ann_row_drop_if_late(AnnScan *scan, const AnnRow *row);
/* These test a row of the table, for a scan that has a guide. */
bool ann_row_passes(const AnnScan *scan, ExprState *condition, TupleTableSlot *slot);
bool ann_row_is_indexed(AnnScan *scan, TupleTableSlot *slot);
bool ann_radius_admits(const AnnScan *scan, double distance);

/* rounds.c */

void ann_rounds_start(AnnScan *scan);
/* How many rows the scan is preparing to have handed out: its LIMIT, and then a few times that. */
uint32 ann_rounds_goal(const AnnScanQuery *search);
/* Returns false if the engine cannot help, or is not worth asking. */
bool ann_rounds_next(AnnScan *scan);

/* mask.c */

/* Starts to use a tighter mask, and says so, if one costs less than the next round would. */
bool ann_mask_narrow(AnnScan *scan, double round_ns);
/* Whether reading the vectors of all its rows costs less than a search. */
bool ann_mask_is_few(const AnnScan *scan);
void ann_mask_forget(AnnScan *scan);

/* prefetch.c */

/* To be called before each candidate of a round is taken. */
void ann_prefetch_candidates(AnnScan *scan);

/* ranked.c */

void ann_ranked_start(AnnScan *scan);
/* Returns false when the leftovers must take over. */
bool ann_ranked_next(AnnScan *scan, AnnRow *next);
bool ann_ranked_has_seen(const AnnScan *scan, const ItemPointerData *tid);

/* leftovers.c */

void ann_leftovers_start(AnnScan *scan);
bool ann_leftovers_next(AnnScan *scan, AnnRow *row);
void ann_leftovers_end(AnnScan *scan);

#endif
