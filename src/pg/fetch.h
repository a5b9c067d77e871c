/* Finds the heap row that an index entry names, and the indexed value in it. */
#ifndef ANN_FETCH_H
#define ANN_FETCH_H

#include "access/detoast.h"
#include "access/tableam.h"
#include "nodes/execnodes.h"

#include "pg/toast.h"

#define ANN_VISIBLE_PAGES 256
/* Well above a group's size, since rows that collide are found again. */
#define ANN_KNOWN_ROWS 251

/* A row that every snapshot sees, and the pointer to its TOASTed value. */
typedef struct AnnKnownRow {
    ItemPointerData tid;
    char pointer[TOAST_POINTER_SIZE];
} AnnKnownRow;

typedef struct AnnFetcher {
    TupleTableSlot *slot; /* the row last found */
    IndexFetchTableData *table_fetch;
    AnnToastReader *toast;
    AttrNumber attribute; /* 0 for an expression */
    ExprState *expression;
    ExprContext *expression_context;
    /* One more than the numbers of some pages that were peeked at, and were all visible. */
    BlockNumber visible_ends[ANN_VISIBLE_PAGES];
    AnnKnownRow known_rows[ANN_KNOWN_ROWS];
} AnnFetcher;

AnnFetcher *ann_fetcher_open(Relation table, Relation index);
/*
 * Looks along the HOT chain for the last version that the snapshot accepts. Versions from before
 * the index was built may hold another value.
 */
bool ann_fetcher_find(AnnFetcher *fetcher, const ItemPointerData *tid, Snapshot snapshot);
/* A hint from prefetching that every snapshot sees that page's rows. This one may be gone. */
bool ann_fetcher_seems_visible(const AnnFetcher *fetcher, const ItemPointerData *tid);
/*
 * The value of a row that prefetching proved visible, or 0. That holds for a snapshot taken before
 * then, which also keeps the value from VACUUM.
 */
Datum ann_fetcher_known_value(const AnnFetcher *fetcher, const ItemPointerData *tid);
/* Whether a dead row last found still has its TOASTed values. */
bool ann_fetcher_is_intact(AnnFetcher *fetcher);
/* The value in the row last found, perhaps TOASTed. Lasts until the next call. */
Datum ann_fetcher_value(AnnFetcher *fetcher, bool *is_null);
/*
 * Starts to read up to ANN_PEEK_GROUP rows that are about to be found, and the values of those that
 * are marked. No snapshot is involved, so SERIALIZABLE does not count them as read.
 */
void ann_fetcher_prefetch(AnnFetcher *fetcher, const ItemPointerData *tids, const bool *needs_value,
                          uint32 count);
void ann_fetcher_close(AnnFetcher *fetcher);

static inline ItemPointerData ann_tid_unpack(AnnTid tid)
{
    return (ItemPointerData){{tid.block_high, tid.block_low}, tid.offset};
}

static inline AnnTid ann_tid_pack(const ItemPointerData *tid)
{
    return (AnnTid){tid->ip_blkid.bi_hi, tid->ip_blkid.bi_lo, tid->ip_posid};
}

#endif
