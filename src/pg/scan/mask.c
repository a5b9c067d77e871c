/*
 * Lists the rows that may pass the filter, so that the device searches only those. A list comes
 * from other indexes or, dearer and tighter, from a scan of the table that reads no vector.
 *
 * Estimates of a filter are often wrong, and say nothing of where its rows lie. So a scan takes the
 * next list once widening without it is about to cost as much, which at worst doubles the cost.
 */
#include "postgres.h"

#include <math.h>

#include "access/heapam.h"
#include "catalog/pg_am.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/tidbitmap.h"
#include "storage/bufmgr.h"

#include "pg/compat.h"
#include "pg/scan/ahead.h"
#include "pg/scan/prices.h"
#include "pg/scan/scan.h"

#define FIRST_CAPACITY 1024
#define STANDING_SEARCHES 50
/* A longer list is given up, and the scan goes on widening. */
#define MAX_MASK_TIDS ((uint32)1 << 24)

static void add(AnnScanMask *mask, BlockNumber block, OffsetNumber offset)
{
    if (mask->n_tids == MAX_MASK_TIDS) {
        mask->is_too_long = true;
        return;
    }
    if (mask->n_tids == mask->capacity) {
        mask->capacity *= 2;
        mask->tids = repalloc(mask->tids, mask->capacity * sizeof(AnnTid));
    }
    mask->tids[mask->n_tids++] = (AnnTid){block >> 16, (uint16)block, offset};
    mask->has_whole_blocks |= offset == InvalidOffsetNumber;
}

/* A lossy page has a negative count. */
static void add_page(AnnScanMask *mask, BlockNumber block, const OffsetNumber *offsets, int count)
{
    CHECK_FOR_INTERRUPTS();
    if (count < 0)
        add(mask, block, InvalidOffsetNumber);
    for (int i = 0; i < count; i++)
        add(mask, block, offsets[i]);
}

static void add_pages(AnnScanMask *mask, TIDBitmap *bitmap)
{
#if PG_VERSION_NUM >= 180000
    TBMPrivateIterator *pages = tbm_begin_private_iterate(bitmap);
    OffsetNumber offsets[TBM_MAX_TUPLES_PER_PAGE];
    TBMIterateResult page;

    while (tbm_private_iterate(pages, &page)) {
        int n_offsets = page.lossy ? -1 : tbm_extract_page_tuple(&page, offsets, lengthof(offsets));

        add_page(mask, page.blockno, offsets, n_offsets);
    }
    tbm_end_private_iterate(pages);
#else
    TBMIterator *pages = tbm_begin_iterate(bitmap);
    const TBMIterateResult *page;

    while ((page = tbm_iterate(pages)))
        add_page(mask, page->blockno, page->offsets, page->ntuples);
    tbm_end_iterate(pages);
#endif
}

/* Making and ordering a bitmap takes several times longer than finding its rows in a b-tree. */
static void read_btree(AnnScan *scan, BitmapIndexScanState *node)
{
    Instrumentation *instrument = node->ss.ps.instrument;
    IndexScanDesc entries =
        ann_index_scan_begin(scan->descriptor->heapRelation, node->biss_RelationDesc,
                             scan->descriptor->xs_snapshot, node->biss_NumScanKeys, 0);
    const ItemPointerData *tid;

#if PG_VERSION_NUM >= 180000
    entries->instrument = &node->biss_Instrument;
#endif
    if (instrument)
        InstrStartNode(instrument);
    index_rescan(entries, node->biss_ScanKeys, node->biss_NumScanKeys, nullptr, 0);
    while (!scan->mask.is_too_long && (tid = index_getnext_tid(entries, ForwardScanDirection)))
        add(&scan->mask, ItemPointerGetBlockNumber(tid), ItemPointerGetOffsetNumber(tid));
    index_endscan(entries);
    if (instrument)
        InstrStopNode(instrument, scan->mask.n_tids);
}

static void read_bitmap(AnnScan *scan)
{
    PlanState *node = scan->guide->bitmap.node;

    /* This computes its keys. */
    ExecReScan(node);
    if (IsA(node, BitmapIndexScanState) &&
        ((BitmapIndexScanState *)node)->biss_RelationDesc->rd_rel->relam == BTREE_AM_OID) {
        read_btree(scan, (BitmapIndexScanState *)node);
        return;
    }

    TIDBitmap *bitmap = (TIDBitmap *)MultiExecProcNode(node);

    add_pages(&scan->mask, bitmap);
    tbm_free(bitmap);
}

typedef struct Roots {
    BlockNumber block;
    OffsetNumber offsets[MaxHeapTuplesPerPage];
} Roots;

/* Index entries name the first line pointer of a HOT chain. */
static OffsetNumber find_root(Roots *roots, const BufferHeapTupleTableSlot *slot)
{
    const HeapTupleData *tuple = slot->base.tuple;

    if (!HeapTupleIsHeapOnly(tuple))
        return ItemPointerGetOffsetNumber(&tuple->t_self);
    if (roots->block != ItemPointerGetBlockNumber(&tuple->t_self)) {
        roots->block = ItemPointerGetBlockNumber(&tuple->t_self);
        LockBuffer(slot->buffer, BUFFER_LOCK_SHARE);
        heap_get_root_tuples(BufferGetPage(slot->buffer), roots->offsets);
        LockBuffer(slot->buffer, BUFFER_LOCK_UNLOCK);
    }
    return roots->offsets[ItemPointerGetOffsetNumber(&tuple->t_self) - 1];
}

static void read_table(AnnScan *scan)
{
    Relation table = scan->descriptor->heapRelation;
    TupleTableSlot *slot = table_slot_create(table, nullptr);
    TableScanDesc rows = table_beginscan(table, scan->descriptor->xs_snapshot, 0, nullptr);
    Roots roots = {.block = InvalidBlockNumber};

    while (table_scan_getnextslot(rows, ForwardScanDirection, slot)) {
        CHECK_FOR_INTERRUPTS();
        if (ann_row_is_indexed(scan, slot) && ann_row_passes(scan, scan->conditions->filter, slot))
            add(&scan->mask, ItemPointerGetBlockNumber(&slot->tts_tid),
                find_root(&roots, (BufferHeapTupleTableSlot *)slot));
    }
    table_endscan(rows);
    ExecDropSingleTupleTableSlot(slot);
}

static void read_mask(AnnScan *scan, AnnMaskSource source)
{
    MemoryContext caller = MemoryContextSwitchTo(scan->scan_context);

    ann_mask_forget(scan);
    scan->mask = (AnnScanMask){.source = source,
                               .tids = palloc(FIRST_CAPACITY * sizeof(AnnTid)),
                               .capacity = FIRST_CAPACITY};
    (source == ANN_MASK_BITMAP ? read_bitmap : read_table)(scan);
    scan->guide->stats.n_mask_rows += scan->mask.n_tids;
    MemoryContextSwitchTo(caller);
}

void ann_mask_forget(AnnScan *scan)
{
    if (!scan->mask.tids)
        return;
    if (scan->guide->ahead)
        ann_ahead_forget(scan->guide->ahead);
    pfree(scan->mask.tids);
    scan->mask = (AnnScanMask){};
}

static double table_ns(Relation table)
{
    const FormData_pg_class *class = table->rd_rel;
    double rows_per_page = class->relpages > 0 && class->reltuples > 0
                               ? (double)class->reltuples / class->relpages
                               : MaxHeapTuplesPerPage / 4.0;

    if (table->rd_tableam != GetHeapamTableAmRoutine())
        return INFINITY;
    return RelationGetNumberOfBlocks(table) *
           (ANN_TABLE_PAGE_NS + rows_per_page * ANN_TABLE_ROW_NS);
}

/* Returns the next tighter list that costs no more than the budget, or ANN_MASK_NONE. */
static AnnMaskSource choose_source(const AnnScan *scan, double budget_ns)
{
    const AnnGuideBitmap *bitmap = &scan->guide->bitmap;
    const AnnScanMask *mask = &scan->mask;

    if (mask->source > ANN_MASK_NONE && !mask->is_too_long && !scan->search.is_masked)
        return mask->n_tids * ANN_MASK_ROW_NS <= budget_ns ? mask->source : ANN_MASK_NONE;
    if (mask->source < ANN_MASK_BITMAP && bitmap->node &&
        bitmap->n_rows * (ANN_BITMAP_ROW_NS + ANN_MASK_ROW_NS) <= budget_ns)
        return ANN_MASK_BITMAP;
    if (mask->source < ANN_MASK_TABLE && scan->search.round.k > 0 &&
        table_ns(scan->descriptor->heapRelation) <= budget_ns)
        return ANN_MASK_TABLE;
    return ANN_MASK_NONE;
}

/*
 * Later rounds run one by one, while a block of queries shares one mask. So queries that are read
 * ahead all start with a mask once their later rounds keep costing more than masked searches would.
 */
static bool has_standing_mask(AnnScan *scan, double round_ns)
{
    double masked_ns = ann_prices(scan->descriptor->indexRelation).masked_search_ns;

    if (scan->widening_ns < STANDING_SEARCHES * masked_ns)
        scan->widening_ns =
            Max(scan->widening_ns + (scan->search.round.k == 0 ? -masked_ns / 2 : round_ns), 0);
    return scan->widening_ns >= STANDING_SEARCHES * masked_ns;
}

bool ann_mask_narrow(AnnScan *scan, double round_ns)
{
    const AnnGuide *guide = scan->guide;
    AnnScanQuery *search = &scan->search;

    if (!scan->conditions->filter)
        return false;
    if (guide->ahead && guide->is_filter_fixed && has_standing_mask(scan, round_ns) &&
        !search->is_masked)
        round_ns = INFINITY;

    AnnMaskSource source = choose_source(scan, round_ns);

    if (source == ANN_MASK_NONE)
        return false;
    if (source != scan->mask.source)
        read_mask(scan, source);
    search->is_masked = !scan->mask.is_too_long;
    return search->is_masked;
}

bool ann_mask_is_few(const AnnScan *scan)
{
    AnnPrices prices = ann_prices(scan->descriptor->indexRelation);

    return !scan->mask.has_whole_blocks &&
           scan->mask.n_tids <= ann_prices_few_rows(&prices, scan->search.params.k);
}
