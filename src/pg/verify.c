/* ann_verify(): checks every page of an index, and that it has each visible row exactly once. */
#include "postgres.h"

#include "access/tableam.h"
#include "catalog/index.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"
#include "utils/tuplesort.h"

#include "pg/fetch.h"
#include "pg/owner.h"
#include "pg/store/entries.h"
#include "pg/store/stream.h"
#include "pg/target.h"

#define READ_BYTES (128 * ANN_PAGE_PAYLOAD)

/* Entries and rows are sorted together by address, each entry just before its row. */
enum {
    FROM_INDEX = 0,
    FROM_TABLE = 1
};

static void add_address(Tuplesortstate *sort, ItemPointerData tid, int source)
{
    tuplesort_putdatum(sort, Int64GetDatum(itemptr_encode(&tid) * 2 + source), false);
}

static void add_entry(void *sort, uint32 number, const AnnEntry *entry, const float *vector)
{
    add_address(sort, ann_tid_unpack(entry->tid), FROM_INDEX);
}

static void add_row(Relation index, ItemPointer tid, Datum *values, bool *is_null, bool is_alive,
                    void *sort)
{
    add_address(sort, *tid, FROM_TABLE);
}

/* Visiting entries leaves out the bulk of each segment. Reading a page checks it. */
static bool read_segments(Relation index, const AnnMeta *meta)
{
    char *ignored = palloc(READ_BYTES);
    bool is_whole = true;

    for (int part = 0; part < (int)meta->header.n_parts; part++) {
        const AnnPartSummary *summary = &meta->parts[part].summary;
        uint64 length = summary->bytes[ANN_STREAM_DATA];

        if (meta->parts[part].state == ANN_PART_PENDING || summary->kind == ANN_PART_LOG)
            continue;
        for (uint64 offset = 0; offset < length && is_whole; offset += READ_BYTES)
            is_whole = ann_stream_read(index, meta, part, ANN_STREAM_DATA, offset, ignored,
                                       Min(length - offset, READ_BYTES));
    }
    pfree(ignored);
    return is_whole;
}

/* NULL if maintenance replaced or moved a part meanwhile. */
static Tuplesortstate *sort_entries(Relation index)
{
    Tuplesortstate *sort = tuplesort_begin_datum(INT8OID, Int8LessOperator, InvalidOid, false,
                                                 maintenance_work_mem, nullptr, TUPLESORT_NONE);
    AnnMeta meta;

    ann_meta_read(index, &meta);
    if (ann_space_has_overlap(&meta))
        ann_report_damage(index, "Two parts claim the same page.");
    if (read_segments(index, &meta) && ann_entries_visit_all(index, &meta, add_entry, sort))
        return sort;
    tuplesort_end(sort);
    return nullptr;
}

static void report_row(Relation index, int64 key, const char *fault)
{
    ItemPointerData tid;

    itemptr_decode(&tid, key / 2);
    ann_report_damage(index, psprintf("The row at (%u,%u) %s.", ItemPointerGetBlockNumber(&tid),
                                      ItemPointerGetOffsetNumber(&tid), fault));
}

static void compare_sorted(Relation index, Tuplesortstate *sort)
{
    int64 previous = -1;
    Datum value;
    bool is_null;

    while (tuplesort_getdatum(sort, true, false, &value, &is_null, nullptr)) {
        int64 key = DatumGetInt64(value);

        CHECK_FOR_INTERRUPTS();
        if (key == previous)
            report_row(index, key, "has two entries");
        if (key % 2 == FROM_TABLE && previous != key - 1)
            report_row(index, key, "has no entry");
        previous = key;
    }
}

static void check_rows(Relation table, Relation index)
{
    IndexInfo *info = BuildIndexInfo(index);
    Snapshot snapshot = RegisterSnapshot(GetActiveSnapshot());
    Tuplesortstate *sort;

    /* An index built after an old snapshot was taken may lack rows that only it sees. */
    if (index->rd_index->indcheckxmin &&
        !TransactionIdPrecedes(HeapTupleHeaderGetXmin(index->rd_indextuple->t_data),
                               snapshot->xmin))
        ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
                        errmsg("index \"%s\" is too new for this transaction's snapshot",
                               RelationGetRelationName(index))));
    while (!(sort = sort_entries(index))) {
    }
    /* A concurrent build's scan is the one that goes by an ordinary snapshot. */
    info->ii_Concurrent = true;
    table_index_build_scan(table, index, info, true, false, add_row, sort,
                           table_beginscan(table, snapshot, 0, nullptr));
    tuplesort_performsort(sort);
    compare_sorted(index, sort);
    tuplesort_end(sort);
    UnregisterSnapshot(snapshot);
}

PG_FUNCTION_INFO_V1(ann_verify);
Datum ann_verify(PG_FUNCTION_ARGS)
{
    AnnTarget target = ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_MAINTAIN, AccessShareLock);
    AnnIdentity caller = ann_become_owner(target.table);

    check_rows(target.table, target.index);
    ann_restore_identity(caller);
    ann_target_close(target);
    PG_RETURN_VOID();
}
