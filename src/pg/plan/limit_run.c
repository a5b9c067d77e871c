/*
 * Runs AnnLimit. An approximate scan drops rows that it finds too late, which could leave the query
 * short. So the node holds back its Limit's rows until it knows, and if need be runs it again with
 * exact scans. If most of a scan's rows are being discarded, it goes to its fallback plan instead.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/tuplestore.h"

#include "pg/plan/explain.h"
#include "pg/plan/limit.h"
#include "pg/plan/search.h"
#include "pg/plan/takeover.h"

typedef struct AnnLimitState {
    CustomScanState node;
    List *guides;
    bool is_repeatable;
    bool may_approximate;
    bool is_filled;
    Tuplestorestate *rows;
    ItemPointerData *locked; /* for each row, the tuple of each table that it locked */
    int64 n_rows;
    int64 n_returned;
    uint64 n_reruns;
} AnnLimitState;

static LimitState *limit_of(const AnnLimitState *state)
{
    return castNode(LimitState, outerPlanState(state));
}

static void add_guide(AnnLimitState *state, AnnGuide *guide)
{
    if (!guide)
        return;
    guide->limit = limit_of(state);
    state->guides = lappend(state->guides, guide);
}

/* Follows the inputs whose order a node passes on, as limit_plan.c did. */
static void guide_scans(AnnLimitState *state, PlanState *node)
{
    switch (node ? nodeTag(node) : T_Invalid) {
    case T_IndexScanState:
        add_guide(state,
                  ann_take_over((IndexScanState *)node, (ScanState *)node, state->is_repeatable));
        break;
    case T_CustomScanState:
        add_guide(state, ann_search_guide((CustomScanState *)node));
        break;
    case T_SubqueryScanState:
        guide_scans(state, ((SubqueryScanState *)node)->subplan);
        break;
    case T_AppendState:
        for (int i = 0; i < ((AppendState *)node)->as_nplans; i++)
            guide_scans(state, ((AppendState *)node)->appendplans[i]);
        break;
    case T_MergeAppendState:
        for (int i = 0; i < ((MergeAppendState *)node)->ms_nplans; i++)
            guide_scans(state, ((MergeAppendState *)node)->mergeplans[i]);
        break;
    case T_ResultState:
    case T_ProjectSetState:
    case T_LockRowsState:
    case T_WindowAggState:
    case T_UniqueState:
    case T_IncrementalSortState:
    case T_NestLoopState:
        guide_scans(state, outerPlanState(node));
        break;
    default:
        break;
    }
}

static void begin(CustomScanState *node, EState *estate, int flags)
{
    AnnLimitState *state = (AnnLimitState *)node;
    const CustomScan *plan = (const CustomScan *)node->ss.ps.plan;

    outerPlanState(node) = ExecInitNode(outerPlan(plan), estate, flags);
    innerPlanState(node) = ExecInitNode(innerPlan(plan), estate, flags);
    node->ss.ps.resultopsset = true;
    node->ss.ps.resultopsfixed = false;
    state->is_repeatable = boolVal(list_nth(plan->custom_private, ANN_LIMIT_IS_REPEATABLE));
    /* A tie that an approximate scan misses would change the count. */
    state->may_approximate =
        state->is_repeatable && limit_of(state)->limitOption != LIMIT_OPTION_WITH_TIES;
    guide_scans(state, outerPlanState(limit_of(state)));

    int link = intVal(list_nth(plan->custom_private, ANN_LIMIT_LINK));

    if (link >= 0)
        estate->es_param_exec_vals[link].value = PointerGetDatum(state->guides);
}

static const List *row_marks(const AnnLimitState *state)
{
    const PlanState *top = outerPlanState(limit_of(state));

    return IsA(top, LockRowsState) ? ((const LockRowsState *)top)->lr_arowMarks : NIL;
}

/* WHERE CURRENT OF goes by the tuples last locked, which must be those of the row last returned. */
static void copy_marks(AnnLimitState *state, int64 row, bool restores)
{
    const List *marks = row_marks(state);

    if (marks && !restores && (row & (row - 1)) == 0) {
        size_t bytes = (2 * row + 1) * list_length(marks) * sizeof(ItemPointerData);

        state->locked = state->locked ? repalloc_huge(state->locked, bytes) : palloc(bytes);
    }
    for (int i = 0; i < list_length(marks); i++) {
        ItemPointer current = &((ExecAuxRowMark *)list_nth(marks, i))->rowmark->curCtid;
        ItemPointer kept = &state->locked[row * list_length(marks) + i];

        ItemPointerCopy(restores ? kept : current, restores ? current : kept);
    }
}

static void hold_rows(AnnLimitState *state, PlanState *plan)
{
    TupleTableSlot *slot;

    tuplestore_clear(state->rows);
    for (state->n_rows = 0; (slot = ExecProcNode(plan)) && !TTS_EMPTY(slot); state->n_rows++) {
        tuplestore_puttupleslot(state->rows, slot);
        copy_marks(state, state->n_rows, false);
    }
}

/* Returns the plan to run instead, or NULL if the rows are as many as an exact run would give. */
static PlanState *run_limit(AnnLimitState *state, bool may_approximate)
{
    const List *private = ((const CustomScan *)state->node.ss.ps.plan)->custom_private;
    LimitState *limit = limit_of(state);
    PlanState *instead = nullptr;
    ListCell *cell;

    foreach (cell, state->guides) {
        AnnGuide *guide = lfirst(cell);

        guide->may_approximate = may_approximate;
        guide->patience = intVal(list_nth(private, ANN_LIMIT_PATIENCE));
        guide->was_approximate = guide->ran_out_inexactly = guide->gave_up = false;
    }
    hold_rows(state, &limit->ps);
    foreach (cell, state->guides) {
        const AnnGuide *guide = lfirst(cell);

        if (guide->gave_up && innerPlanState(state))
            return innerPlanState(state);
        if (guide->gave_up || guide->ran_out_inexactly ||
            (guide->was_approximate && state->n_rows < limit->count))
            instead = &limit->ps;
    }
    return instead;
}

static void fill(AnnLimitState *state)
{
    if (!state->rows)
        state->rows = tuplestore_begin_heap(false, false, work_mem);

    PlanState *instead = run_limit(state, true);

    if (instead) {
        state->n_reruns++;
        ExecReScan(instead);
        if (instead == innerPlanState(state))
            hold_rows(state, instead);
        else
            run_limit(state, false);
    }
    state->is_filled = true;
    state->n_returned = 0;
}

static TupleTableSlot *next_row(CustomScanState *node)
{
    AnnLimitState *state = (AnnLimitState *)node;

    if (!state->may_approximate)
        return ExecProcNode(outerPlanState(node));
    if (!state->is_filled)
        fill(state);
    if (tuplestore_gettupleslot(state->rows, true, false, node->ss.ss_ScanTupleSlot))
        copy_marks(state, state->n_returned++, true);
    return node->ss.ss_ScanTupleSlot;
}

static void restart(CustomScanState *node)
{
    ((AnnLimitState *)node)->is_filled = false;
    ExecClearTuple(node->ss.ss_ScanTupleSlot);
    if (!outerPlanState(node)->chgParam)
        ExecReScan(outerPlanState(node));
}

static void end(CustomScanState *node)
{
    AnnLimitState *state = (AnnLimitState *)node;

    if (state->rows)
        tuplestore_end(state->rows);
    ExecEndNode(outerPlanState(node));
    ExecEndNode(innerPlanState(node));
}

static void explain(CustomScanState *node, List *ancestors, ExplainState *output)
{
    const AnnLimitState *state = (const AnnLimitState *)node;

    if (!output->analyze)
        return;
    ann_explain_scans(state->guides, output);
    ExplainPropertyUInteger("Exact Reruns", nullptr, state->n_reruns, output);
}

static const CustomExecMethods exec_methods = {.CustomName = ANN_LIMIT_NAME,
                                               .BeginCustomScan = begin,
                                               .ExecCustomScan = next_row,
                                               .EndCustomScan = end,
                                               .ReScanCustomScan = restart,
                                               .ExplainCustomScan = explain};

static Node *make_state(CustomScan *plan)
{
    AnnLimitState *state = (AnnLimitState *)newNode(sizeof(AnnLimitState), T_CustomScanState);

    state->node.methods = &exec_methods;
    state->node.slotOps = &TTSOpsMinimalTuple;
    return (Node *)state;
}

const CustomScanMethods ann_limit_plan_methods = {ANN_LIMIT_NAME, make_state};
