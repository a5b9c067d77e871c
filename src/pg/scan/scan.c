/* The index scan callbacks. */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "executor/executor.h"
#include "pgstat.h"
#include "utils/datum.h"
#include "utils/memutils.h"

#include "pg/build/maintain.h"
#include "pg/handler.h"
#include "pg/scan/ahead.h"
#include "pg/scan/scan.h"

IndexScanDesc ann_scan_begin(Relation index, int n_keys, int n_order_keys)
{
    IndexScanDesc descriptor = RelationGetIndexScan(index, n_keys, n_order_keys);
    AnnScan *scan = palloc0(sizeof(*scan));

    scan->descriptor = descriptor;
    scan->column = ann_column(index);
    scan->guide = &scan->no_guide;
    scan->scan_context = CurrentMemoryContext;
    scan->search_context =
        AllocSetContextCreate(CurrentMemoryContext, "ann search", ALLOCSET_DEFAULT_SIZES);
    descriptor->opaque = scan;
    descriptor->xs_orderbyvals = palloc0(n_order_keys * sizeof(Datum));
    descriptor->xs_orderbynulls = palloc0(n_order_keys * sizeof(bool));

    /* The executor breaks ties by any further distances, for which we only give a lower bound. */
    descriptor->xs_recheckorderby = n_order_keys > 1;
    for (int i = 1; i < n_order_keys; i++)
        descriptor->xs_orderbyvals[i] = Float8GetDatum(-INFINITY);
    return descriptor;
}

void ann_scan_restart(IndexScanDesc descriptor, ScanKey keys, int n_keys, ScanKey order_keys,
                      int n_order_keys)
{
    AnnScan *scan = descriptor->opaque;

    if (order_keys && descriptor->numberOfOrderBys > 0) {
        memmove(descriptor->orderByData, order_keys,
                descriptor->numberOfOrderBys * sizeof(ScanKeyData));
        if (ann_guide_of(order_keys))
            scan->guide = ann_guide_of(order_keys);
        if (!scan->distance.fn_addr)
            fmgr_info_copy(&scan->distance, &order_keys->sk_func, scan->scan_context);
    }
    scan->needs_distances = scan->guide->distance_context || descriptor->xs_recheckorderby;
    if (!scan->guide->is_filter_fixed)
        ann_mask_forget(scan);
    ann_leftovers_end(scan);
    MemoryContextReset(scan->search_context);
    scan->search = (AnnScanQuery){};
}

static void read_query(AnnScan *scan)
{
    const ScanKeyData *key = scan->descriptor->orderByData;
    AnnScanQuery *search = &scan->search;

    if (scan->descriptor->numberOfOrderBys == 0 || (key->sk_flags & SK_ISNULL))
        return;
    search->query = (const AnnVector *)PG_DETOAST_DATUM(key->sk_argument);
    if (scan->guide->ahead && (search->prepared_query = ann_ahead_query(
                                   scan->guide->ahead, search->query, &search->header)))
        return;
    search->header = ann_meta_read_header(scan->descriptor->indexRelation);
    /* With another width the operator raises its error, if and when a row gets that far. */
    if (search->header.width == 0 ||
        search->header.width != ann_column_width(&scan->column, search->query))
        return;

    float *prepared = palloc(search->header.dims * sizeof(float));

    if (ann_column_read(&scan->column, search->query, prepared) == ANN_ROW_RANKED)
        search->prepared_query = prepared;
}

static bool are_twins_the_query(const AnnScan *scan)
{
    const AnnVector *query = scan->search.query;
    ListCell *cell;

    foreach (cell, scan->guide->twins) {
        bool is_null;
        Datum twin = ExecEvalExpr(lfirst(cell), scan->guide->node->ss.ps.ps_ExprContext, &is_null);

        if (!query || is_null || !datum_image_eq(twin, PointerGetDatum(query), false, -1))
            return false;
    }
    return scan->guide->twins != NIL;
}

static void start_leftovers(AnnScan *scan, AnnStage stage)
{
    scan->search.stage = stage;
    ann_leftovers_start(scan);
}

static void start_main_stage(AnnScan *scan)
{
    scan->search.remainder = ANN_REMAINDER_ALL;
    if (!scan->search.prepared_query) {
        start_leftovers(scan, ANN_STAGE_LEFTOVERS);
        return;
    }
    ann_rounds_start(scan);
    ann_ranked_start(scan);
    scan->search.stage = ANN_STAGE_RANKED;
}

static void start_search(AnnScan *scan)
{
    IndexScanDesc descriptor = scan->descriptor;

    pgstat_count_index_scan(descriptor->indexRelation);
#if PG_VERSION_NUM >= 180000
    if (descriptor->instrument)
        descriptor->instrument->nsearches++;
#endif
    if (descriptor->numberOfOrderBys > 0 && RelationUsesLocalBuffers(descriptor->indexRelation))
        ann_maintain_temporary(descriptor->heapRelation, descriptor->indexRelation);
    read_query(scan);
    scan->conditions =
        are_twins_the_query(scan) ? &scan->guide->twin_conditions : &scan->guide->conditions;
    if (!scan->guide->nulls_first && !scan->guide->nans_first) {
        start_main_stage(scan);
        return;
    }
    if (scan->search.prepared_query)
        scan->search.remainder = ANN_REMAINDER_UNRANKED;
    start_leftovers(scan, ANN_STAGE_FRONT);
}

static bool has_lost_patience(const AnnScan *scan)
{
    const AnnGuide *guide = scan->guide;

    return guide->may_approximate && guide->patience > 0 && !guide->limit->noCount &&
           (int64)scan->search.n_returned - guide->patience - guide->limit->offset >
               guide->limit->count;
}

static bool find_next(AnnScan *scan, AnnRow *row)
{
    AnnScanQuery *search = &scan->search;

    if (has_lost_patience(scan)) {
        scan->guide->gave_up = true;
        return false;
    }
    if (search->stage == ANN_STAGE_START)
        start_search(scan);
    if (search->stage == ANN_STAGE_FRONT) {
        if (ann_leftovers_next(scan, row))
            return true;
        ann_leftovers_end(scan);
        start_main_stage(scan);
    }
    if (search->stage == ANN_STAGE_RANKED) {
        if (ann_ranked_next(scan, row))
            return true;
        start_leftovers(scan, ANN_STAGE_LEFTOVERS);
    }
    return ann_leftovers_next(scan, row);
}

static void present(AnnScan *scan, const AnnRow *row)
{
    IndexScanDesc descriptor = scan->descriptor;
    ExprContext *context = scan->guide->distance_context;

    descriptor->xs_heaptid = row->tid;
    descriptor->xs_recheck = false;
    if (descriptor->numberOfOrderBys > 0) {
        descriptor->xs_orderbyvals[0] = Float8GetDatum(row->lower);
        descriptor->xs_orderbynulls[0] = row->is_null;
    }
    if (context) {
        context->domainValue_datum = descriptor->xs_orderbyvals[0];
        context->domainValue_isNull = row->is_null;
    }
    /* An index-only scan is only ever planned for a query that reads no column. */
    if (descriptor->xs_want_itup && !descriptor->xs_itup) {
        descriptor->xs_itupdesc = RelationGetDescr(descriptor->indexRelation);
        descriptor->xs_itup = index_form_tuple(descriptor->xs_itupdesc, &(Datum){}, &(bool){true});
    }
}

bool ann_scan_next(IndexScanDesc descriptor, ScanDirection direction)
{
    AnnScan *scan = descriptor->opaque;
    AnnScanQuery *search = &scan->search;
    MemoryContext caller = MemoryContextSwitchTo(scan->search_context);
    AnnRow row;
    bool found = find_next(scan, &row);

    MemoryContextSwitchTo(scan->scan_context);
    scan->guide->was_approximate |= search->is_lossy;
    scan->guide->ran_out_inexactly |=
        !found && (search->n_dropped > 0 || (search->is_lossy && scan->conditions->radius));
    if (found && search->stage != ANN_STAGE_FRONT) {
        search->last = row;
        search->n_returned++;
    }
    if (found)
        present(scan, &row);
    MemoryContextSwitchTo(caller);
    return found;
}

void ann_scan_end(IndexScanDesc descriptor)
{
    AnnScan *scan = descriptor->opaque;

    ann_leftovers_end(scan);
    if (scan->fetcher)
        ann_fetcher_close(scan->fetcher);
    MemoryContextDelete(scan->search_context);
    pfree(scan);
}
