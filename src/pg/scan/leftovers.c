/*
 * The end of every scan: entries that no round covered are read from the index's pages, settled and
 * sorted. After complete rounds those are only NULLs and NaNs. Without an engine, a query that can
 * be ranked, or an order, they are all of the entries.
 */
#include "postgres.h"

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

static void start_sort(AnnSearch *search)
{
    TupleDesc description = CreateTemplateTupleDesc(N_COLUMNS);
    AttrNumber columns[] = {DISTANCE + 1, ADDRESS + 1};
    Oid operators[] = {Float8LessOperator, TIDLessOperator};
    Oid collations[] = {InvalidOid, InvalidOid};
    bool nulls_first[] = {false, false};

    TupleDescInitEntry(description, DISTANCE + 1, NULL, FLOAT8OID, -1, 0);
    TupleDescInitEntry(description, ADDRESS + 1, NULL, TIDOID, -1, 0);
    search->leftover = MakeSingleTupleTableSlot(description, &TTSOpsMinimalTuple);
    search->leftovers = tuplesort_begin_heap(description, N_COLUMNS, columns, operators, collations,
                                             nulls_first, work_mem, NULL, TUPLESORT_NONE);
}

static void add_row(AnnScan *scan, AnnRow *row)
{
    TupleTableSlot *slot = scan->search.leftover;

    /* Checking visibility here also keeps an index-only scan safe from a concurrent VACUUM. */
    if (!row->is_settled && (!ann_row_check(scan, row, true) || ann_row_drop_if_late(scan, row)))
        return;
    ExecClearTuple(slot);
    slot->tts_values[DISTANCE] = Float8GetDatum(row->lower);
    slot->tts_isnull[DISTANCE] = row->is_null;
    slot->tts_values[ADDRESS] = ItemPointerGetDatum(&row->tid);
    slot->tts_isnull[ADDRESS] = false;
    tuplesort_puttupleslot(scan->search.leftovers, ExecStoreVirtualTuple(slot));
}

static void add_entry(void *context, uint32 number, const AnnEntry *entry, const float *vector)
{
    AnnScan *scan = context;
    AnnRow row = {.tid = ann_tid_unpack(entry->tid)};

    CHECK_FOR_INTERRUPTS();
    if ((entry->row_class == ANN_ROW_BLANK || !scan->search.round.answer.result.complete) &&
        !ann_ranked_has_seen(scan, &row.tid))
        add_row(scan, &row);
}

static bool add_entries(AnnScan *scan)
{
    Relation index = scan->descriptor->indexRelation;
    AnnMeta meta;

    ann_meta_read(index, &meta);
    return ann_entries_visit_all(index, &meta, add_entry, scan);
}

void ann_leftovers_start(AnnScan *scan)
{
    AnnSearch *search = &scan->search;

    scan->guide->stats.searched_alone |= !search->round.answer.result.complete;
    start_sort(search);
    while (!add_entries(scan)) {
        ann_leftovers_end(scan);
        start_sort(search);
    }
    while (!pairingheap_is_empty(&search->waiting))
        add_row(scan, (AnnRow *)pairingheap_remove_first(&search->waiting));
    tuplesort_performsort(search->leftovers);
}

bool ann_leftovers_next(AnnScan *scan, AnnRow *row)
{
    TupleTableSlot *slot = scan->search.leftover;

    if (!tuplesort_gettupleslot(scan->search.leftovers, true, false, slot, NULL))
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
    AnnSearch *search = &scan->search;

    if (search->leftovers) {
        ExecDropSingleTupleTableSlot(search->leftover);
        tuplesort_end(search->leftovers);
    }
    search->leftovers = NULL;
}
