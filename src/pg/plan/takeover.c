#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"

#include "pg/plan/takeover.h"

typedef struct Substitution {
    const Node *distance;
    bool is_used;
} Substitution;

/* Nothing else sets an executor node's domain value, so it can carry the scan's distance. */
static Node *substitute(Node *node, Substitution *substitution)
{
    if (node && IsA(node, OpExpr) && equal(node, substitution->distance)) {
        CoerceToDomainValue *value = makeNode(CoerceToDomainValue);

        value->typeId = FLOAT8OID;
        value->typeMod = -1;
        value->location = -1;
        substitution->is_used = true;
        return (Node *)value;
    }
    return expression_tree_mutator(node, substitute, substitution);
}

static void take_over_distance(AnnGuide *guide)
{
    PlanState *node = &guide->node->ss.ps;
    Substitution substitution = {linitial(((IndexScan *)node->plan)->indexorderbyorig)};

    /* A second distance makes the executor reorder rows, and a subplan must be set up only once. */
    if (guide->node->iss_NumOrderByKeys > 1 || node->subPlan || !node->ps_ProjInfo)
        return;

    List *target_list = (List *)substitute((Node *)node->plan->targetlist, &substitution);

    if (!substitution.is_used)
        return;
    node->ps_ProjInfo =
        ExecBuildProjectionInfo(target_list, node->ps_ExprContext, node->ps_ResultTupleSlot, node,
                                guide->node->ss.ss_ScanTupleSlot->tts_tupleDescriptor);
    guide->wants_distance = true;
}

void ann_take_over(AnnGuide *guide, bool is_repeatable)
{
    PlanState *node = &guide->node->ss.ps;

    take_over_distance(guide);
    /* The scan tests more rows than the query takes, which a volatile filter would notice. */
    if (is_repeatable) {
        guide->filter = node->qual;
        node->qual = NULL;
    }
}
