/* Puts AnnBatch over the rows that feed a subquery's search. */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"

#include "pg/plan/batch.h"
#include "pg/plan/limit.h"

#define MAX_VECTOR_OPERATORS 10

/* What the outer query passes to a subquery. */
typedef struct Arguments {
    List *ids;
    List *values;
    const PathTarget *available;
    bool is_missing;
} Arguments;

/* The search may be deeper in the subquery, as under an aggregate that takes a vote. */
static AnnLimitLink find_link(PlannerInfo *subquery)
{
    AnnLimitLink link =
        ann_limit_link(fetch_upper_rel(subquery, UPPERREL_FINAL, nullptr)->cheapest_total_path);

    for (int i = 1; i < subquery->simple_rel_array_size && !link.vector; i++) {
        if (subquery->simple_rel_array[i] && subquery->simple_rel_array[i]->subroot) {
            link = find_link(subquery->simple_rel_array[i]->subroot);
            link.is_always_run = false;
        }
    }
    return link;
}

static Node *pass_arguments(Node *node, Arguments *arguments)
{
    const Param *parameter = (const Param *)node;

    if (!node || !IsA(node, Param) || parameter->paramkind != PARAM_EXEC)
        return expression_tree_mutator(node, pass_arguments, arguments);
    for (int i = 0; i < list_length(arguments->ids); i++)
        if (list_nth_int(arguments->ids, i) == parameter->paramid &&
            list_member(arguments->available->exprs, list_nth(arguments->values, i)))
            return copyObject(list_nth(arguments->values, i));
    arguments->is_missing = true;
    return node;
}

static Plan *make_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *target_list,
                       List *clauses, List *children)
{
    CustomScan *plan = makeNode(CustomScan);

    outerPlan(plan) = linitial(children);
    plan->scan.plan.targetlist = target_list;
    plan->custom_scan_tlist = copyObject(outerPlan(plan)->targetlist);
    plan->custom_private = list_make1(linitial(path->custom_private));
    plan->custom_exprs = list_make1(lsecond(path->custom_private));
    plan->methods = &ann_batch_plan_methods;
    return &plan->scan.plan;
}

static const CustomPathMethods path_methods = {.CustomName = ANN_BATCH_NAME,
                                               .PlanCustomPath = make_plan};

/* Reading ahead must not show, as it would in locked rows or in calls of a volatile function. */
static bool may_read_ahead(const PlannerInfo *root)
{
    Query source = *root->parse;

    source.targetList = source.returningList = NIL;
    source.onConflict = nullptr;
    return (source.commandType == CMD_SELECT || source.commandType == CMD_INSERT) &&
           !root->rowMarks && !contain_volatile_functions((Node *)&source);
}

/* An expression is computed twice, and may fail. So it must be cheap, and be due anyway. */
static bool may_compute_early(PlannerInfo *root, Node *vector, bool is_always_run)
{
    QualCost cost;

    if (IsA(vector, Var))
        return true;
    cost_qual_eval_node(&cost, vector, root);
    return is_always_run && root->tuple_fraction <= 0 &&
           cost.per_tuple <= MAX_VECTOR_OPERATORS * cpu_operator_cost;
}

static Path *wrap(PlannerInfo *root, Path *rows, AnnLimitLink link, Arguments arguments,
                  bool is_always_run)
{
    arguments.available = rows->pathtarget;

    Node *vector = pass_arguments((Node *)link.vector, &arguments);

    /* Rows that come from a search of their own are few, and that search must stay approximate. */
    if (arguments.is_missing || rows->param_info ||
        (root->parse->limitCount && ann_limit_suits(rows)) ||
        !may_compute_early(root, vector, is_always_run && link.is_always_run))
        return rows;

    CustomPath *path = makeNode(CustomPath);

    path->path = *rows;
    path->path.type = T_CustomPath;
    path->path.pathtype = T_CustomScan;
    path->path.parallel_aware = false;
    path->custom_paths = list_make1(rows);
    path->custom_private = list_make2(makeInteger(link.parameter), vector);
    path->methods = &path_methods;
    return &path->path;
}

static bool is_wrapped(const Path *path, AnnLimitLink link)
{
    const CustomPath *batch = (const CustomPath *)path;

    return IsA(path, CustomPath) && batch->methods == &path_methods &&
           intVal(linitial(batch->custom_private)) == link.parameter;
}

static void wrap_outer_sides(PlannerInfo *root, const List *joins, const RelOptInfo *inner,
                             AnnLimitLink link, Arguments arguments)
{
    ListCell *cell;

    foreach (cell, joins) {
        JoinPath *join = lfirst(cell);

        if (IsA(join, NestPath) && join->innerjoinpath->parent == inner &&
            !is_wrapped(join->outerjoinpath, link))
            join->outerjoinpath = wrap(root, join->outerjoinpath, link, arguments, true);
    }
}

void ann_batch_wrap_joins(PlannerInfo *root, RelOptInfo *join, RelOptInfo *inner)
{
    AnnLimitLink link = find_link(inner->subroot);
    Arguments arguments = {};
    ListCell *cell;

    if (!link.vector || !may_read_ahead(root))
        return;
    foreach (cell, inner->subplan_params) {
        const PlannerParamItem *passed = lfirst(cell);

        arguments.ids = lappend_int(arguments.ids, passed->paramId);
        arguments.values = lappend(arguments.values, passed->item);
    }
    wrap_outer_sides(root, join->pathlist, inner, link, arguments);
    wrap_outer_sides(root, join->partial_pathlist, inner, link, arguments);
}

static bool collect_subplans(Node *node, void *subplans)
{
    if (node && IsA(node, SubPlan))
        *(List **)subplans = lappend(*(List **)subplans, node);
    return expression_tree_walker(node, collect_subplans, subplans);
}

static void wrap_for_subplan(PlannerInfo *root, RelOptInfo *rel, const SubPlan *subplan,
                             bool is_always_run)
{
    AnnLimitLink link = find_link(list_nth(root->glob->subroots, subplan->plan_id - 1));
    Arguments arguments = {.ids = subplan->parParam, .values = subplan->args};
    ListCell *cell;

    if (!link.vector || !may_read_ahead(root))
        return;
    foreach (cell, rel->pathlist)
        lfirst(cell) = wrap(root, lfirst(cell), link, arguments, is_always_run);
}

void ann_batch_wrap_scans(PlannerInfo *root, RelOptInfo *rel)
{
    ListCell *entry;
    ListCell *cell;

    /* This may be a cursor's, and WHERE CURRENT OF goes by where the scan has got to. */
    if (!root->parent_root && root->tuple_fraction > 0 && !root->parse->limitCount)
        return;
    foreach (entry, root->processed_tlist) {
        Node *output = (Node *)lfirst_node(TargetEntry, entry)->expr;
        List *subplans = NIL;

        collect_subplans(output, &subplans);
        foreach (cell, subplans)
            wrap_for_subplan(root, rel, lfirst(cell),
                             lfirst(cell) == output && !root->parse->havingQual);
    }
}
