/*
 * Runs AnnLimit. An approximate scan drops rows that it finds too late, which could leave the query
 * short. So the node holds back its Limit's rows until it knows, and if need be runs it again with
 * exact scans.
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

/* Returns whether the rows can be trusted to be as many as an exact run would give. */
static bool run_limit(AnnLimitState *state, bool may_approximate)
{
    LimitState *limit = limit_of(state);
    TupleTableSlot *slot;
    int64 n_rows = 0;
    ListCell *cell;

    foreach (cell, state->guides) {
        AnnGuide *guide = lfirst(cell);

        guide->may_approximate = may_approximate;
        guide->was_approximate = guide->ran_out_after_dropping = false;
    }
    tuplestore_clear(state->rows);
    for (; (slot = ExecProcNode(&limit->ps)) && !TTS_EMPTY(slot); n_rows++)
        tuplestore_puttupleslot(state->rows, slot);
    foreach (cell, state->guides) {
        const AnnGuide *guide = lfirst(cell);

        if (guide->ran_out_after_dropping || (guide->was_approximate && n_rows < limit->count))
            return false;
    }
    return true;
}

static TupleTableSlot *next_row(CustomScanState *node)
{
    AnnLimitState *state = (AnnLimitState *)node;

    if (!state->may_approximate)
        return ExecProcNode(outerPlanState(node));
    if (!state->rows)
        state->rows = tuplestore_begin_heap(false, false, work_mem);
    if (!state->is_filled && !run_limit(state, true)) {
        state->n_reruns++;
        ExecReScan(outerPlanState(node));
        run_limit(state, false);
    }
    state->is_filled = true;
    tuplestore_gettupleslot(state->rows, true, false, node->ss.ss_ScanTupleSlot);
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
}

static void explain(CustomScanState *node, List *ancestors, ExplainState *output)
{
    const AnnLimitState *state = (const AnnLimitState *)node;

    if (!output->analyze)
        return;
    ann_explain_scans(state->guides, output);
    ExplainPropertyUInteger("Exact Reruns", NULL, state->n_reruns, output);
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
