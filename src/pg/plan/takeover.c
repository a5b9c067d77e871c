#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"

#include "pg/handler.h"
#include "pg/plan/monotone.h"
#include "pg/plan/takeover.h"

typedef struct Substitution {
    const OpExpr *distance;
    ParamListInfo parameters;
    List *twins; /* vectors that are taken to be the query */
} Substitution;

static bool is_parameter(const Node *node, ParamKind kind)
{
    return node && IsA(node, Param) && ((const Param *)node)->paramkind == kind;
}

/* Nothing is computed, since that might fail where the query itself would not get so far. */
static Node *insert_values(Node *node, ParamListInfo values)
{
    const Param *parameter = (const Param *)node;
    ParamExternData fetched;
    int16 length;
    bool is_by_value;

    if (!is_parameter(node, PARAM_EXTERN) || parameter->paramid > values->numParams)
        return expression_tree_mutator(node, insert_values, values);

    const ParamExternData *value =
        values->paramFetch ? values->paramFetch(values, parameter->paramid, true, &fetched)
                           : &values->params[parameter->paramid - 1];

    if (value->ptype != parameter->paramtype)
        return node;
    get_typlenbyval(value->ptype, &length, &is_by_value);
    return (Node *)makeConst(value->ptype, -1, InvalidOid, length, value->value, value->isnull,
                             is_by_value);
}

/* Clients often bind the one vector twice. */
static bool is_same_vector(const Substitution *substitution, Node *vector)
{
    Node *query = lsecond(substitution->distance->args);
    ParamListInfo values = substitution->parameters;

    return equal(vector, query) ||
           (values && equal(insert_values(vector, values), insert_values(query, values)));
}

/* What a call of the distance's function compares the indexed column with, or NULL. */
static Node *find_vector(const OpExpr *distance, const Node *node)
{
    AnnCall call = ann_call_of(node);

    if (call.function != distance->opfuncid)
        return nullptr;
    if (equal(linitial(call.arguments), linitial(distance->args)))
        return lsecond(call.arguments);
    return equal(lsecond(call.arguments), linitial(distance->args)) ? linitial(call.arguments)
                                                                    : nullptr;
}

static bool is_distance(const Substitution *substitution, const Node *node)
{
    Node *vector = find_vector(substitution->distance, node);

    return vector &&
           (list_member(substitution->twins, vector) || is_same_vector(substitution, vector));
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
    return (node && IsA(node, SubPlan)) || is_parameter(node, PARAM_EXEC) ||
           expression_tree_walker(node, can_change_at_rescan, unused);
}

/* Returns the conditions that are left for the filter. */
static List *split_conditions(PlanState *node, Substitution *substitution, AnnConditions *split)
{
    List *radius = NIL;
    List *filter = NIL;
    ListCell *cell;

    foreach (cell, node->plan->qual) {
        if (is_distance(substitution, ann_bounded_core(lfirst(cell))))
            radius = lappend(radius, substitute(lfirst(cell), substitution));
        else
            filter = lappend(filter, lfirst(cell));
    }
    split->radius = ExecInitQual(radius, node);
    split->filter = radius ? ExecInitQual(filter, node) : node->qual;
    return filter;
}

static void take_over_conditions(AnnGuide *guide, Substitution substitution)
{
    PlanState *node = &guide->node->ss.ps;
    List *filter = split_conditions(node, &substitution, &guide->conditions);
    ListCell *cell;

    /* A subquery that is written twice is two parameters, whose values are not known yet. */
    foreach (cell, filter) {
        Node *vector = find_vector(substitution.distance, ann_bounded_core(lfirst(cell)));

        if (is_parameter(vector, PARAM_EXEC))
            substitution.twins = lappend(substitution.twins, vector);
    }
    if (substitution.twins) {
        guide->twins = ExecInitExprList(substitution.twins, node);
        split_conditions(node, &substitution, &guide->twin_conditions);
    }
    guide->is_filter_fixed = !can_change_at_rescan((Node *)filter, nullptr);
    node->qual = nullptr;
}

AnnGuide *ann_take_over(IndexScanState *node, ScanState *output, bool is_repeatable)
{
    /* EXPLAIN without ANALYZE sets up no keys, and does not open the index. */
    if (node->iss_NumOrderByKeys == 0 || !ann_is_index(node->iss_RelationDesc))
        return nullptr;

    AnnGuide *guide = palloc0(sizeof(*guide));
    Substitution substitution = {linitial(((IndexScan *)node->ss.ps.plan)->indexorderbyorig),
                                 node->ss.ps.state->es_param_list_info, NIL};

    guide->node = node;
    /* A second distance makes the executor reorder rows, which parts them from the scan's. */
    if (node->iss_NumOrderByKeys == 1)
        take_over_output(guide, output, &substitution);
    /* The scan tests more rows than the query takes, which a volatile filter would notice. */
    if (is_repeatable)
        take_over_conditions(guide, substitution);
    ann_guide_attach(guide, node->iss_OrderByKeys);
    return guide;
}
