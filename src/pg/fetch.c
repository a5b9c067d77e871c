#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "utils/snapmgr.h"

#include "pg/fetch.h"
#include "pg/peek.h"

/* A tuple's header and first columns. */
#define LEADING_BYTES 64

AnnFetcher *ann_fetcher_open(Relation table, Relation index)
{
    AnnFetcher *fetcher = palloc0(sizeof(*fetcher));

    fetcher->slot = table_slot_create(table, nullptr);
    fetcher->table_fetch = table_index_fetch_begin(table);
    fetcher->toast = ann_toast_open();
    fetcher->attribute = index->rd_index->indkey.values[0];
    if (fetcher->attribute == 0) {
        fetcher->expression = ExecInitExpr(linitial(RelationGetIndexExpressions(index)), nullptr);
        fetcher->expression_context = CreateStandaloneExprContext();
        fetcher->expression_context->ecxt_scantuple = fetcher->slot;
    }
    return fetcher;
}

bool ann_fetcher_find(AnnFetcher *fetcher, const ItemPointerData *tid, Snapshot snapshot)
{
    ItemPointerData version = *tid;
    bool has_more = false;
    bool found = table_index_fetch_tuple(fetcher->table_fetch, &version, snapshot, fetcher->slot,
                                         &has_more, nullptr);

    /* A failed step overwrites the tuple that the slot points to, so keep a copy of each. */
    while (has_more) {
        ExecMaterializeSlot(fetcher->slot);
        table_index_fetch_tuple(fetcher->table_fetch, &version, snapshot, fetcher->slot, &has_more,
                                nullptr);
    }
    return found;
}

bool ann_fetcher_seems_visible(const AnnFetcher *fetcher, const ItemPointerData *tid)
{
    BlockNumber block = ItemPointerGetBlockNumberNoCheck(tid);

    return fetcher->visible_ends[block % ANN_VISIBLE_PAGES] == block + 1;
}

static uint32 place_row(const ItemPointerData *tid)
{
    return (ItemPointerGetBlockNumberNoCheck(tid) * MaxHeapTuplesPerPage + tid->ip_posid) %
           ANN_KNOWN_ROWS;
}

Datum ann_fetcher_known_value(const AnnFetcher *fetcher, const ItemPointerData *tid)
{
    const AnnKnownRow *row = &fetcher->known_rows[place_row(tid)];

    return memcmp(&row->tid, tid, sizeof(*tid)) == 0 ? PointerGetDatum(row->pointer) : 0;
}

bool ann_fetcher_is_intact(AnnFetcher *fetcher)
{
    TupleTableSlot *slot = fetcher->slot;

    slot_getallattrs(slot);
    for (int i = 0; i < slot->tts_nvalid; i++) {
        const FormData_pg_attribute *attribute = TupleDescAttr(slot->tts_tupleDescriptor, i);

        if (attribute->attlen == -1 && !attribute->attisdropped && !slot->tts_isnull[i] &&
            !ann_toast_is_intact(fetcher->toast, slot->tts_values[i]))
            return false;
    }
    return true;
}

Datum ann_fetcher_value(AnnFetcher *fetcher, bool *is_null)
{
    if (fetcher->attribute != 0)
        return slot_getattr(fetcher->slot, fetcher->attribute, is_null);
    ResetExprContext(fetcher->expression_context);
    return ExecEvalExprSwitchContext(fetcher->expression, fetcher->expression_context, is_null);
}

static ItemId find_line(Page page, OffsetNumber offset)
{
    return offset - 1U < PageGetMaxOffsetNumber(page) ? PageGetItemId(page, offset) : nullptr;
}

/* The value in the first version of a row, or 0. The page must be locked. */
static Datum find_stored_value(const AnnFetcher *fetcher, Page page, OffsetNumber offset)
{
    ItemId line = find_line(page, offset);

    if (line && ItemIdIsRedirected(line))
        line = find_line(page, ItemIdGetRedirect(line));
    if (!line || !ItemIdIsNormal(line))
        return 0;

    HeapTupleData tuple = {.t_data = (HeapTupleHeader)PageGetItem(page, line)};
    bool is_null;
    Datum value =
        heap_getattr(&tuple, fetcher->attribute, fetcher->slot->tts_tupleDescriptor, &is_null);

    return is_null ? 0 : value;
}

/* The page must be locked. A standby's pages are marked for the primary's snapshots. */
static void remember_value(AnnFetcher *fetcher, Page page, const ItemPointerData *tid, Datum value)
{
    AnnKnownRow *row = &fetcher->known_rows[place_row(tid)];

    if (PageIsAllVisible(page) && !TransactionStartedDuringRecovery()) {
        row->tid = *tid;
        memcpy(row->pointer, DatumGetPointer(value), sizeof(row->pointer));
    }
}

void ann_fetcher_prefetch(AnnFetcher *fetcher, const ItemPointerData *tids, const bool *needs_value,
                          uint32 count)
{
    Relation table = fetcher->table_fetch->rel;
    Buffer buffers[ANN_PEEK_GROUP];
    varatt_external pointers[ANN_PEEK_GROUP];
    uint32 n_pointers = 0;

    if (table->rd_tableam != GetHeapamTableAmRoutine())
        return;
    ann_peek_tuples(table, tids, count, LEADING_BYTES, buffers);
    for (uint32 i = 0; i < count; i++) {
        BlockNumber block = ItemPointerGetBlockNumberNoCheck(&tids[i]);

        if (buffers[i] == InvalidBuffer)
            PrefetchBuffer(table, MAIN_FORKNUM, block);
        else if (PageIsAllVisible(BufferGetPage(buffers[i])))
            fetcher->visible_ends[block % ANN_VISIBLE_PAGES] = block + 1;
        if (!needs_value[i] || fetcher->attribute == 0 || !ann_peek_lock(table, block, buffers[i]))
            continue;

        Datum value = find_stored_value(fetcher, BufferGetPage(buffers[i]), tids[i].ip_posid);

        if (value && ann_toast_pointer(value, &pointers[n_pointers])) {
            remember_value(fetcher, BufferGetPage(buffers[i]), &tids[i], value);
            n_pointers++;
        } else if (value) {
            ann_prefetch_bytes(DatumGetPointer(value), VARSIZE_ANY(DatumGetPointer(value)));
        }
        UnlockReleaseBuffer(buffers[i]);
    }
    /* cppcheck-suppress uninitvar ; an empty array is not read */
    ann_toast_prefetch(fetcher->toast, pointers, n_pointers);
}

void ann_fetcher_close(AnnFetcher *fetcher)
{
    if (fetcher->expression_context)
        FreeExprContext(fetcher->expression_context, true);
    ann_toast_close(fetcher->toast);
    ExecDropSingleTupleTableSlot(fetcher->slot);
    table_index_fetch_end(fetcher->table_fetch);
    pfree(fetcher);
}
