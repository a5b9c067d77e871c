/* Settles candidates against the table, with the SQL operator's own function. */
#include "postgres.h"

#include "executor/executor.h"
#include "utils/float.h"

#include "pg/scan/scan.h"

AnnFetcher *ann_row_fetcher(AnnScan *scan)
{
    if (!scan->fetcher) {
        IndexScanDesc descriptor = scan->descriptor;
        MemoryContext caller = MemoryContextSwitchTo(scan->scan_context);

        scan->fetcher = ann_fetcher_open(descriptor->heapRelation, descriptor->indexRelation);
        MemoryContextSwitchTo(caller);
    }
    return scan->fetcher;
}

static bool find(AnnScan *scan, const AnnRow *row)
{
    return ann_fetcher_find(ann_row_fetcher(scan), &row->tid, scan->descriptor->xs_snapshot);
}

bool ann_row_passes(const AnnScan *scan, ExprState *condition, TupleTableSlot *slot)
{
    ExprContext *context = scan->guide->node->ss.ps.ps_ExprContext;

    context->ecxt_scantuple = slot;
    return ExecQualAndReset(condition, context);
}

bool ann_row_is_indexed(AnnScan *scan, TupleTableSlot *slot)
{
    if (!scan->predicate) {
        MemoryContext caller = MemoryContextSwitchTo(scan->scan_context);

        scan->predicate =
            ExecInitQual(RelationGetIndexPredicate(scan->descriptor->indexRelation), nullptr);
        MemoryContextSwitchTo(caller);
    }
    return !scan->predicate || ann_row_passes(scan, scan->predicate, slot);
}

bool ann_radius_admits(const AnnScan *scan, double distance)
{
    if (!scan->conditions->radius)
        return true;

    ExprContext *context = scan->guide->node->ss.ps.ps_ExprContext;

    context->domainValue_datum = Float8GetDatum(distance);
    context->domainValue_isNull = false;
    return ExecQualAndReset(scan->conditions->radius, context);
}

static bool passes_filter(AnnScan *scan)
{
    const AnnGuide *guide = scan->guide;
    TupleTableSlot *slot = scan->fetcher->slot;

    if (!scan->conditions->filter)
        return true;
    /* The planner leaves a partial index's predicate out of the filter. */
    if ((scan->search.remainder != ANN_REMAINDER_MASK || ann_row_is_indexed(scan, slot)) &&
        ann_row_passes(scan, scan->conditions->filter, slot))
        return true;
    InstrCountFiltered1(guide->node, 1);
    return false;
}

static void measure(AnnScan *scan, AnnRow *row, Datum value)
{
    const AnnVector *vector = ann_toast_read(scan->fetcher->toast, value, false);

    row->is_settled = true;
    row->lower = row->upper = DatumGetFloat8(FunctionCall2(&scan->distance, PointerGetDatum(vector),
                                                           PointerGetDatum(scan->search.query)));
    scan->guide->stats.n_refined++;
}

static void settle(AnnScan *scan, AnnRow *row)
{
    const AnnVector *query = scan->search.query;
    Datum value = query ? ann_fetcher_value(scan->fetcher, &row->is_null) : 0;

    row->is_settled = true;
    row->is_null = !query || row->is_null;
    if (!row->is_null)
        measure(scan, row, value);
}

bool ann_row_check(AnnScan *scan, AnnRow *row, bool settles)
{
    Datum known = settles && scan->search.query && !scan->conditions->filter
                      ? ann_fetcher_known_value(ann_row_fetcher(scan), &row->tid)
                      : 0;

    if (known) {
        measure(scan, row, known);
        return true;
    }
    if (!find(scan, row) || !passes_filter(scan))
        return false;
    if (settles)
        settle(scan, row);
    return true;
}

bool ann_row_drop_if_late(AnnScan *scan, const AnnRow *row)
{
    AnnScanQuery *search = &scan->search;

    if (!search->is_lossy || row->is_null || float8_ge(row->lower, search->last.upper))
        return false;
    if (!search->last.is_settled && find(scan, &search->last))
        settle(scan, &search->last);
    if (float8_ge(row->lower, search->last.upper))
        return false;
    search->n_dropped++;
    return true;
}
