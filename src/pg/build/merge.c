#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "pg/build/feeder.h"
#include "pg/build/merge.h"
#include "pg/fetch.h"
#include "pg/interrupts.h"
#include "pg/store/entries.h"
#include "pg/store/parts.h"

/* Segments hold only approximations, so their vectors are read again, in the table's order. */
typedef struct Merge {
    AnnFeeder *feeder;
    AnnFetcher *fetcher;
    SnapshotData not_dead;
    ItemPointerData *tids;
    size_t n_tids;
    size_t capacity;
} Merge;

#define ST_SORT sort_tids
#define ST_ELEMENT_TYPE ItemPointerData
#define ST_COMPARE(a, b) ItemPointerCompare(a, b)
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/*
 * A row that is dead here may still be visible on a standby, and dropping its entry would raise no
 * recovery conflict there. So it stays until pruning, which does raise one, has taken its data.
 */
static bool find_row(Merge *merge, const ItemPointerData *tid)
{
    return ann_fetcher_find(merge->fetcher, tid, &merge->not_dead) ||
           (ann_fetcher_find(merge->fetcher, tid, SnapshotAny) &&
            ann_fetcher_is_intact(merge->fetcher));
}

static void feed_row(Merge *merge, const ItemPointerData *tid)
{
    if (!find_row(merge, tid))
        return;

    bool is_null;
    Datum value = ann_fetcher_value(merge->fetcher, &is_null);
    const AnnVector *vector =
        is_null ? nullptr : ann_toast_read(merge->fetcher->toast, value, true);

    if (is_null || vector)
        ann_feeder_add_value(merge->feeder, tid, vector);
    else if (ann_fetcher_find(merge->fetcher, tid, GetActiveSnapshot()))
        ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
                        errmsg("the live row at (%u,%u) has lost its TOAST data",
                               ItemPointerGetBlockNumber(tid), ItemPointerGetOffsetNumber(tid))));
}

static void feed_rows(Merge *merge)
{
    sort_tids(merge->tids, merge->n_tids);
    for (size_t i = 0; i < merge->n_tids; i++) {
        ann_check_for_interrupts();
        feed_row(merge, &merge->tids[i]);
    }
    merge->n_tids = 0;
}

static void take_entry(void *context, uint32 number, const AnnEntry *entry, const float *vector)
{
    Merge *merge = context;

    if (vector || entry->row_class != ANN_ROW_RANKED) {
        ann_feeder_add_entry(merge->feeder, entry, vector);
        return;
    }
    merge->tids[merge->n_tids++] = ann_tid_unpack(entry->tid);
    if (merge->n_tids == merge->capacity)
        feed_rows(merge);
}

static uint64 count_live(Relation index, const AnnMeta *meta, const uint64 *ids, int n_ids)
{
    uint64 n_live = 0;

    for (int i = 0; i < n_ids; i++)
        n_live += ann_entries_live(&meta->parts[ann_meta_get_part(index, meta, ids[i])]);
    return n_live;
}

static bool replace_parts(Relation table, Relation index, const uint64 *ids, int n_ids)
{
    AnnMeta meta;

    ann_meta_read(index, &meta);

    uint64 n_live = count_live(index, &meta, ids, n_ids);
    Merge merge = {.feeder = ann_feeder_start(index, n_live)};

    if (!merge.feeder)
        return false;
    merge.capacity = Min(n_live + 1, (size_t)maintenance_work_mem * 512 / sizeof(*merge.tids));
    merge.tids = palloc_extended(merge.capacity * sizeof(*merge.tids), MCXT_ALLOC_HUGE);
    merge.fetcher = ann_fetcher_open(table, index);
    InitNonVacuumableSnapshot(merge.not_dead, GlobalVisTestFor(table));
    for (int i = 0; i < n_ids; i++)
        ann_entries_visit_locked(index, &meta, ann_meta_get_part(index, &meta, ids[i]), take_entry,
                                 &merge);
    feed_rows(&merge);
    ann_fetcher_close(merge.fetcher);
    if (!ann_feeder_finish(merge.feeder, false, 0))
        return false;
    ann_parts_publish(index, ids, n_ids);
    if (ann_feeder_is_resident(merge.feeder))
        ann_feeder_load(merge.feeder);
    return true;
}

bool ann_merge(Relation table, Relation index, const uint64 *ids, int n_ids)
{
    MemoryContext context =
        AllocSetContextCreate(CurrentMemoryContext, "ann merge", ALLOCSET_DEFAULT_SIZES);
    MemoryContext caller = MemoryContextSwitchTo(context);
    bool is_whole = replace_parts(table, index, ids, n_ids);

    MemoryContextSwitchTo(caller);
    MemoryContextDelete(context);
    if (!is_whole)
        ann_parts_discard_pending(index);
    return is_whole;
}
