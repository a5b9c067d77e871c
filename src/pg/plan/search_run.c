/* Runs AnnSearch, which guides its index scan and projects that scan's rows. */
#include "postgres.h"

#include "executor/executor.h"

#include "pg/plan/explain.h"
#include "pg/plan/search.h"
#include "pg/plan/takeover.h"

typedef struct AnnSearchState {
    CustomScanState node;
    AnnGuide *guide; /* NULL if the scan will not run */
} AnnSearchState;

static void instruct(AnnGuide *guide, const List *private, PlanState *bitmap)
{
    guide->nulls_first = boolVal(list_nth(private, ANN_SEARCH_NULLS_FIRST));
    guide->nans_first = boolVal(list_nth(private, ANN_SEARCH_NANS_FIRST));
    guide->filter_share = floatVal(list_nth(private, ANN_SEARCH_FILTER_SHARE));
    guide->bitmap = (AnnGuideBitmap){bitmap, floatVal(list_nth(private, ANN_SEARCH_BITMAP_ROWS)),
                                     floatVal(list_nth(private, ANN_SEARCH_BITMAP_SHARE))};
}

static void begin(CustomScanState *node, EState *estate, int flags)
{
    AnnSearchState *state = (AnnSearchState *)node;
    const CustomScan *plan = (const CustomScan *)node->ss.ps.plan;
    IndexScanState *scan = castNode(IndexScanState, ExecInitNode(outerPlan(plan), estate, flags));

    outerPlanState(node) = &scan->ss.ps;
    innerPlanState(node) = ExecInitNode(innerPlan(plan), estate, flags);
    node->ss.ss_ScanTupleSlot = scan->ss.ss_ScanTupleSlot;
    node->ss.ps.scanops = scan->ss.ps.scanops;
    ExecAssignScanProjectionInfo(&node->ss);
    /* Rechecking a row that was updated meanwhile runs the conditions, and not the scan. */
    if (!estate->es_epq_active && (state->guide = ann_take_over(scan, &node->ss, true)))
        instruct(state->guide, plan->custom_private, innerPlanState(node));
}

static TupleTableSlot *next_row(CustomScanState *node)
{
    PlanState *scan = outerPlanState(node);
    ExprContext *context = node->ss.ps.ps_ExprContext;

    ResetExprContext(context);

    const TupleTableSlot *found = ExecProcNode(scan);

    if (TupIsNull(found))
        return nullptr;
    context->ecxt_scantuple = scan->ps_ExprContext->ecxt_scantuple;
    return node->ss.ps.ps_ProjInfo ? ExecProject(node->ss.ps.ps_ProjInfo) : context->ecxt_scantuple;
}

static void restart(CustomScanState *node)
{
    if (!outerPlanState(node)->chgParam)
        ExecReScan(outerPlanState(node));
}

static void end(CustomScanState *node)
{
    ExecEndNode(outerPlanState(node));
    ExecEndNode(innerPlanState(node));
}

static void explain(CustomScanState *node, List *ancestors, ExplainState *output)
{
    AnnGuide *guide = ann_search_guide(node);

    /* An AnnLimit above shows these itself. */
    if (output->analyze && guide && !guide->limit)
        ann_explain_scans(list_make1(guide), output);
}

static const CustomExecMethods exec_methods = {.CustomName = ANN_SEARCH_NAME,
                                               .BeginCustomScan = begin,
                                               .ExecCustomScan = next_row,
                                               .EndCustomScan = end,
                                               .ReScanCustomScan = restart,
                                               .ExplainCustomScan = explain};

static Node *make_state(CustomScan *plan)
{
    AnnSearchState *state = (AnnSearchState *)newNode(sizeof(AnnSearchState), T_CustomScanState);

    state->node.methods = &exec_methods;
    return (Node *)state;
}

const CustomScanMethods ann_search_plan_methods = {ANN_SEARCH_NAME, make_state};

AnnGuide *ann_search_guide(const CustomScanState *node)
{
    return node->methods == &exec_methods ? ((const AnnSearchState *)node)->guide : nullptr;
}
