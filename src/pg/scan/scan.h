/* The state that a scan's stages share. */
#ifndef ANN_SCAN_H
#define ANN_SCAN_H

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
    uint32 k;
    uint32 next;
    uint32 n_passed; /* of those before next, the ones that are visible and pass the filter */
} AnnRound;

typedef enum AnnStage {
    ANN_STAGE_START,
    ANN_STAGE_RANKED,    /* rounds of candidates from the engine */
    ANN_STAGE_LEFTOVERS, /* whatever those did not cover, sorted here */
} AnnStage;

/* What one query's scan holds. It starts as zeros, and its memory goes at the next rescan. */
typedef struct AnnSearch {
    AnnStage stage;
    const AnnVector *query; /* NULL for a NULL, or for a scan with no order */
    float *prepared_query;
    AnnSearchParams params; /* of the first round */
    uint32 first_window;
    AnnRound round;

    struct seen_hash *seen;
    pairingheap waiting; /* taken from a round and not yet returned, by lower bound */
    AnnRow last;         /* the row last returned */
    uint64 n_returned;
    uint64 n_dropped;
    bool is_lossy; /* a row was returned that may not be the next nearest */

    Tuplesortstate *leftovers;
    TupleTableSlot *leftover;
} AnnSearch;

typedef struct AnnScan {
    IndexScanDesc descriptor;
    AnnColumn column;
    AnnGuide *guide; /* never NULL */
    AnnGuide no_guide;
    bool needs_distances;
    FmgrInfo distance;
    AnnFetcher *fetcher; /* opened on first use */
    MemoryContext scan_context;
    MemoryContext search_context;
    AnnSearch search;
} AnnScan;

/* refine.c */

/* Whether the row is visible and passes the filter. If so, and if asked, also settles it. */
bool ann_row_check(AnnScan *scan, AnnRow *row, bool settles);
/* Whether a lossy scan has passed this row's place, in which case it counts as dropped. */
bool ann_row_drop_if_late(AnnScan *scan, const AnnRow *row);

/* rounds.c */

void ann_rounds_start(AnnScan *scan);
/* Returns false if the engine cannot help. */
bool ann_rounds_next(AnnScan *scan);

/* ranked.c */

void ann_ranked_start(AnnScan *scan);
/* Returns false when the leftovers must take over. */
bool ann_ranked_next(AnnScan *scan, AnnRow *row);
bool ann_ranked_has_seen(const AnnScan *scan, const ItemPointerData *tid);

/* leftovers.c */

void ann_leftovers_start(AnnScan *scan);
bool ann_leftovers_next(AnnScan *scan, AnnRow *row);
void ann_leftovers_end(AnnScan *scan);

#endif
