/*
 * Rows that no round ranks are settled and sorted here. After complete rounds those are only NULLs
 * and NaNs, which some orders want before the rounds instead. They are also all of a short mask,
 * and all entries where there is no engine, no query that can be ranked, or no order.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"

#include "pg/scan/scan.h"
#include "pg/store/entries.h"

enum {
    DISTANCE = 0,
    ADDRESS = 1,
    N_COLUMNS = 2
};

static bool is_at_front(const AnnScan *scan)
{
    return scan->search.stage == ANN_STAGE_FRONT;
}

static void start_sort(AnnScan *scan)
{
    AnnScanQuery *search = &scan->search;
    TupleDesc description = CreateTemplateTupleDesc(N_COLUMNS);
    AttrNumber columns[] = {DISTANCE + 1, ADDRESS + 1};
    Oid operators[] = {Float8LessOperator, TIDLessOperator};
    Oid collations[] = {InvalidOid, InvalidOid};
    bool nulls_first[] = {is_at_front(scan), false};

    TupleDescInitEntry(description, DISTANCE + 1, nullptr, FLOAT8OID, -1, 0);
    TupleDescInitEntry(description, ADDRESS + 1, nullptr, TIDOID, -1, 0);
    search->leftover = MakeSingleTupleTableSlot(description, &TTSOpsMinimalTuple);
    search->leftovers = tuplesort_begin_heap(description, N_COLUMNS, columns, operators, collations,
                                             nulls_first, work_mem, nullptr, TUPLESORT_NONE);
}

static bool belongs(AnnScan *scan, const AnnRow *row)
{
    const AnnGuide *guide = scan->guide;
    bool goes_first = row->is_null ? guide->nulls_first : isnan(row->lower) && guide->nans_first;

    if (row->is_null && scan->conditions->radius)
        return false;
    return goes_first == is_at_front(scan) && ann_radius_admits(scan, row->lower);
}

static void add_row(AnnScan *scan, AnnRow *row)
{
    TupleTableSlot *slot = scan->search.leftover;

    /* Checking visibility here also keeps an index-only scan safe from a concurrent VACUUM. */
    if (!row->is_settled && (!ann_row_check(scan, row, true) || ann_row_drop_if_late(scan, row)))
        return;
    if (!belongs(scan, row))
        return;
    ExecClearTuple(slot);
    slot->tts_values[DISTANCE] = Float8GetDatum(row->lower);
    slot->tts_isnull[DISTANCE] = row->is_null;
    slot->tts_values[ADDRESS] = ItemPointerGetDatum(&row->tid);
    slot->tts_isnull[ADDRESS] = false;
    tuplesort_puttupleslot(scan->search.leftovers, ExecStoreVirtualTuple(slot));
}

static void add_unless_seen(AnnScan *scan, AnnTid tid)
{
    AnnRow row = {.tid = ann_tid_unpack(tid)};

    CHECK_FOR_INTERRUPTS();
    if (!ann_ranked_has_seen(scan, &row.tid))
        add_row(scan, &row);
}

static void add_entry(void *context, uint32 number, const AnnEntry *entry, const float *vector)
{
    add_unless_seen(context, entry->tid);
}

static bool add_remainder(AnnScan *scan)
{
    Relation index = scan->descriptor->indexRelation;
    AnnMeta meta;

    if (scan->search.remainder == ANN_REMAINDER_MASK) {
        for (uint32 i = 0; i < scan->mask.n_tids; i++)
            add_unless_seen(scan, scan->mask.tids[i]);
        return true;
    }
    /* A radius turns NULLs away, and most also NaNs. */
    if (scan->search.remainder == ANN_REMAINDER_UNRANKED && !ann_radius_admits(scan, NAN))
        return true;
    ann_meta_read(index, &meta);
    if (scan->search.remainder == ANN_REMAINDER_UNRANKED)
        return ann_entries_visit_unranked(index, &meta, add_entry, scan);
    scan->guide->stats.searched_alone = true;
    return ann_entries_visit_all(index, &meta, add_entry, scan);
}

void ann_leftovers_start(AnnScan *scan)
{
    AnnScanQuery *search = &scan->search;

    start_sort(scan);
    while (!add_remainder(scan)) {
        ann_leftovers_end(scan);
        start_sort(scan);
    }
    while (!pairingheap_is_empty(&search->waiting)) {
        AnnRow *row = (AnnRow *)pairingheap_remove_first(&search->waiting);

        if (isnan(row->lower) || ann_radius_admits(scan, row->lower))
            add_row(scan, row);
    }
    tuplesort_performsort(search->leftovers);
}

bool ann_leftovers_next(AnnScan *scan, AnnRow *row)
{
    TupleTableSlot *slot = scan->search.leftover;

    if (!tuplesort_gettupleslot(scan->search.leftovers, true, false, slot, nullptr))
        return false;
    slot_getallattrs(slot);
    *row = (AnnRow){.tid = *DatumGetItemPointer(slot->tts_values[ADDRESS]),
                    .is_settled = true,
                    .is_null = slot->tts_isnull[DISTANCE]};
    if (!row->is_null)
        row->lower = row->upper = DatumGetFloat8(slot->tts_values[DISTANCE]);
    return true;
}

void ann_leftovers_end(AnnScan *scan)
{
    AnnScanQuery *search = &scan->search;

    if (search->leftovers) {
        ExecDropSingleTupleTableSlot(search->leftover);
        tuplesort_end(search->leftovers);
    }
    search->leftovers = nullptr;
}
