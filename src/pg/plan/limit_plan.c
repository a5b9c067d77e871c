/* Puts AnnLimit over each Limit whose order comes from an ann index. */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/planner.h"
#include "optimizer/tlist.h"

#include "pg/handler.h"
#include "pg/plan/limit.h"

/* The planner takes LIMIT $1 for a tenth of the table, and would never keep a generic plan. */
#define ASSUMED_LIMIT 10

static create_upper_paths_hook_type next_hook;

static bool is_led_by_ann(const Path *path);

static bool is_any_led_by_ann(const List *paths)
{
    ListCell *cell;

    foreach (cell, paths)
        if (is_led_by_ann(lfirst(cell)))
            return true;
    return false;
}

/* Follows the inputs whose order a node passes on, row by row. limit_run.c walks the same way. */
static bool is_led_by_ann(const Path *path)
{
    switch (nodeTag(path)) {
    case T_IndexPath:
        return ((const IndexPath *)path)->indexorderbys != NIL &&
               ((const IndexPath *)path)->indexinfo->amcostestimate == ann_cost_estimate;
    case T_ProjectionPath:
        return is_led_by_ann(((const ProjectionPath *)path)->subpath);
    case T_ProjectSetPath:
        return is_led_by_ann(((const ProjectSetPath *)path)->subpath);
    case T_SubqueryScanPath:
        return is_led_by_ann(((const SubqueryScanPath *)path)->subpath);
    case T_LockRowsPath:
        return is_led_by_ann(((const LockRowsPath *)path)->subpath);
    case T_WindowAggPath:
        return is_led_by_ann(((const WindowAggPath *)path)->subpath);
    case T_UpperUniquePath:
        return is_led_by_ann(((const UpperUniquePath *)path)->subpath);
    case T_IncrementalSortPath:
        return is_led_by_ann(((const SortPath *)path)->subpath);
    case T_NestPath:
        return is_led_by_ann(((const JoinPath *)path)->outerjoinpath);
    case T_AppendPath:
        return is_any_led_by_ann(((const AppendPath *)path)->subpaths);
    case T_MergeAppendPath:
        return is_any_led_by_ann(((const MergeAppendPath *)path)->subpaths);
    default:
        return false;
    }
}

/* Planning has taken the sublinks out of the query by now, so they are checked apart. */
static bool is_repeatable(const PlannerInfo *root)
{
    ListCell *cell;

    foreach (cell, root->glob->subroots)
        if (lfirst(cell) &&
            contain_volatile_functions((Node *)((PlannerInfo *)lfirst(cell))->parse))
            return false;
    return !contain_volatile_functions((Node *)root->parse);
}

static Expr *null_like(const Expr *expression)
{
    const Node *node = (const Node *)expression;

    return (Expr *)makeNullConst(exprType(node), exprTypmod(node), exprCollation(node));
}

/* PostgreSQL computes the sort key for each row even when nothing reads it, which reads a vector.
 */
static void drop_unread_distance(Limit *limit)
{
    IndexScan *scan = (IndexScan *)outerPlan(limit);
    ListCell *cell;

    if (!IsA(scan, IndexScan) || limit->limitOption == LIMIT_OPTION_WITH_TIES)
        return;
    limit->plan.targetlist = scan->scan.plan.targetlist = copyObject(scan->scan.plan.targetlist);
    foreach (cell, scan->scan.plan.targetlist) {
        TargetEntry *entry = lfirst(cell);

        if (entry->resjunk && entry->ressortgroupref != 0)
            entry->expr = null_like(entry->expr);
    }
}

/*
 * The node returns its child's rows as they are, so its list only describes them. EXPLAIN cannot
 * print a window function away from its WindowAgg.
 */
static List *describe_output(List *child_list)
{
    List *list = copyObject(child_list);
    ListCell *cell;

    foreach (cell, list) {
        TargetEntry *entry = lfirst(cell);

        if (contain_window_function((Node *)entry->expr))
            entry->expr = null_like(entry->expr);
    }
    return list;
}

static Plan *make_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *target_list,
                       List *clauses, List *children)
{
    CustomScan *plan = makeNode(CustomScan);
    Limit *limit = linitial_node(Limit, children);

    apply_tlist_labeling(limit->plan.targetlist, root->processed_tlist);
    drop_unread_distance(limit);
    outerPlan(plan) = &limit->plan;
    plan->scan.plan.targetlist = describe_output(limit->plan.targetlist);
    plan->custom_scan_tlist = copyObject(plan->scan.plan.targetlist);
    plan->custom_private = list_make1_int(is_repeatable(root));
    plan->methods = &ann_limit_plan_methods;
    return &plan->scan.plan;
}

static const CustomPathMethods path_methods = {ANN_LIMIT_NAME, make_plan};

static Path *wrap(LimitPath *limit, const FinalPathExtraData *extra)
{
    CustomPath *path = makeNode(CustomPath);

    if (extra->count_est < 0 || extra->offset_est < 0) {
        limit->path.rows = limit->subpath->rows;
        limit->path.startup_cost = limit->subpath->startup_cost;
        limit->path.total_cost = limit->subpath->total_cost;
        adjust_limit_rows_costs(&limit->path.rows, &limit->path.startup_cost,
                                &limit->path.total_cost, Max(extra->offset_est, 0),
                                extra->count_est < 0 ? ASSUMED_LIMIT : extra->count_est);
    }
    path->path = limit->path;
    path->path.type = T_CustomPath;
    path->path.pathtype = T_CustomScan;
    path->custom_paths = list_make1(limit);
    path->methods = &path_methods;
    return &path->path;
}

static void wrap_limits(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input,
                        RelOptInfo *output, void *extra)
{
    ListCell *cell;

    if (next_hook)
        next_hook(root, stage, input, output, extra);
    if (stage != UPPERREL_FINAL || !root->parse->limitCount)
        return;
    foreach (cell, output->pathlist) {
        LimitPath *limit = lfirst(cell);

        if (IsA(limit, LimitPath) && is_led_by_ann(limit->subpath))
            lfirst(cell) = wrap(limit, extra);
    }
}

/* Unlike planner_hook, this one is in time for the query that makes the planner load ann. */
void ann_limit_install(void)
{
    RegisterCustomScanMethods(&ann_limit_plan_methods);
    next_hook = create_upper_paths_hook;
    create_upper_paths_hook = wrap_limits;
}
