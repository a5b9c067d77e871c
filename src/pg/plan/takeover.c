#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"

#include "pg/handler.h"
#include "pg/plan/monotone.h"
#include "pg/plan/takeover.h"

typedef struct Substitution {
    const OpExpr *distance;
    ParamListInfo parameters;
} Substitution;

/* Clients often bind the one vector twice. */
static bool is_same_vector(const Substitution *substitution, Node *vector)
{
    Node *query = lsecond(substitution->distance->args);

    if (equal(vector, query))
        return true;
    if (!substitution->parameters || !ann_is_row_independent(vector))
        return false;

    PlannerGlobal global = {.type = T_PlannerGlobal, .boundParams = substitution->parameters};
    PlannerInfo root = {.type = T_PlannerInfo, .glob = &global};

    return equal(estimate_expression_value(&root, vector), estimate_expression_value(&root, query));
}

/* Clients also call the operator's function by name. */
static const List *arguments_of(const Node *node, Oid function)
{
    if (node && IsA(node, OpExpr) && ((const OpExpr *)node)->opfuncid == function)
        return ((const OpExpr *)node)->args;
    if (node && IsA(node, FuncExpr) && ((const FuncExpr *)node)->funcid == function)
        return ((const FuncExpr *)node)->args;
    return NIL;
}

static bool is_distance(const Substitution *substitution, const Node *node)
{
    const List *arguments = arguments_of(node, substitution->distance->opfuncid);
    const Node *column = linitial(substitution->distance->args);

    if (!arguments)
        return false;
    if (equal(linitial(arguments), column))
        return is_same_vector(substitution, lsecond(arguments));
    return equal(lsecond(arguments), column) && is_same_vector(substitution, linitial(arguments));
}

/* Nothing else sets an executor node's domain value, so it can carry the scan's distance. */
static Node *substitute(Node *node, Substitution *substitution)
{
    if (is_distance(substitution, node)) {
        CoerceToDomainValue *value = makeNode(CoerceToDomainValue);

        value->typeId = FLOAT8OID;
        value->typeMod = -1;
        value->location = -1;
        return (Node *)value;
    }
    return expression_tree_mutator(node, substitute, substitution);
}

static bool has_distance(Node *node, Substitution *substitution)
{
    return is_distance(substitution, node) ||
           expression_tree_walker(node, has_distance, substitution);
}

static void take_over_output(AnnGuide *guide, ScanState *output, Substitution *substitution)
{
    PlanState *node = &output->ps;

    if (!node->ps_ProjInfo || !has_distance((Node *)node->plan->targetlist, substitution))
        return;
    node->ps_ProjInfo = ExecBuildProjectionInfo(
        (List *)substitute((Node *)node->plan->targetlist, substitution), node->ps_ExprContext,
        node->ps_ResultTupleSlot, node, output->ss_ScanTupleSlot->tts_tupleDescriptor);
    guide->distance_context = node->ps_ExprContext;
}

static bool can_change_at_rescan(Node *node, void *unused)
{
    if (node &&
        (IsA(node, SubPlan) || (IsA(node, Param) && ((Param *)node)->paramkind == PARAM_EXEC)))
        return true;
    return expression_tree_walker(node, can_change_at_rescan, unused);
}

static void take_over_conditions(AnnGuide *guide, Substitution *substitution)
{
    PlanState *node = &guide->node->ss.ps;
    List *radius = NIL;
    List *filter = NIL;
    ListCell *cell;

    foreach (cell, node->plan->qual) {
        if (is_distance(substitution, (Node *)ann_bounded_core(lfirst(cell))))
            radius = lappend(radius, substitute(lfirst(cell), substitution));
        else
            filter = lappend(filter, lfirst(cell));
    }
    guide->radius = ExecInitQual(radius, node);
    guide->filter = radius ? ExecInitQual(filter, node) : node->qual;
    guide->is_filter_fixed = !can_change_at_rescan((Node *)filter, NULL);
    node->qual = NULL;
}

AnnGuide *ann_take_over(IndexScanState *node, ScanState *output, bool is_repeatable)
{
    /* EXPLAIN without ANALYZE sets up no keys, and does not open the index. */
    if (node->iss_NumOrderByKeys == 0 || node->iss_RelationDesc->rd_indam->ambuild != ann_build)
        return NULL;

    AnnGuide *guide = palloc0(sizeof(*guide));
    Substitution substitution = {linitial(((IndexScan *)node->ss.ps.plan)->indexorderbyorig),
                                 node->ss.ps.state->es_param_list_info};

    guide->node = node;
    /* A second distance makes the executor reorder rows, which parts them from the scan's. */
    if (node->iss_NumOrderByKeys == 1)
        take_over_output(guide, output, &substitution);
    /* The scan tests more rows than the query takes, which a volatile filter would notice. */
    if (is_repeatable)
        take_over_conditions(guide, &substitution);
    ann_guide_attach(guide, node->iss_OrderByKeys);
    return guide;
}
