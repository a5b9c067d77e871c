/* Puts AnnLimit over each Limit whose order comes from an ann index. */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/pathnode.h"
#include "optimizer/tlist.h"

#include "pg/handler.h"
#include "pg/plan/cost.h"
#include "pg/plan/limit.h"
#include "pg/plan/search.h"
#include "pg/plan/shapes.h"

/* With no fallback, giving up only spares a scan of the whole index from being made twice. */
#define PATIENCE_ROWS 4096

/* Its path's custom_private. */
enum {
    PATH_LINK,
    PATH_VECTOR,
    PATH_IS_ALWAYS_RUN,
    PATH_PATIENCE,
};

static const IndexPath *find_leader(const Path *path);

static const IndexPath *find_any_leader(const List *paths)
{
    const IndexPath *leader = nullptr;

    for (int i = 0; i < list_length(paths) && !leader; i++)
        leader = find_leader(list_nth(paths, i));
    return leader;
}

/* Follows the inputs whose order a node passes on, row by row. limit_run.c walks the same way. */
static const IndexPath *find_leader(const Path *path)
{
    const IndexPath *scan = (const IndexPath *)path;

    switch (nodeTag(path)) {
    case T_IndexPath:
        return scan->indexorderbys && scan->indexinfo->amcostestimate == ann_cost_estimate
                   ? scan
                   : nullptr;
    case T_CustomPath:
        return ann_search_index_path((const CustomPath *)path);
    case T_ProjectionPath:
        return find_leader(((const ProjectionPath *)path)->subpath);
    case T_ProjectSetPath:
        return find_leader(((const ProjectSetPath *)path)->subpath);
    case T_SubqueryScanPath:
        return find_leader(((const SubqueryScanPath *)path)->subpath);
    case T_LockRowsPath:
        return find_leader(((const LockRowsPath *)path)->subpath);
    case T_WindowAggPath:
        return find_leader(((const WindowAggPath *)path)->subpath);
    case T_UpperUniquePath:
        return find_leader(((const UpperUniquePath *)path)->subpath);
    case T_IncrementalSortPath:
        return find_leader(((const SortPath *)path)->subpath);
    case T_NestPath:
        return find_leader(((const JoinPath *)path)->outerjoinpath);
    case T_AppendPath:
        return find_any_leader(((const AppendPath *)path)->subpaths);
    case T_MergeAppendPath:
        return find_any_leader(((const MergeAppendPath *)path)->subpaths);
    default:
        return nullptr;
    }
}

bool ann_limit_suits(const Path *path)
{
    return find_leader(path) != nullptr;
}

static Expr *null_like(const Expr *expression)
{
    const Node *node = (const Node *)expression;

    return (Expr *)makeNullConst(exprType(node), exprTypmod(node), exprCollation(node));
}

/* PostgreSQL computes the sort key for each row even if nothing reads it, which reads a vector. */
static void drop_unread_distance(Limit *limit)
{
    Plan *top = outerPlan(limit);
    Plan *source = IsA(top, LockRows) ? outerPlan(top) : top;
    ListCell *cell;

    if (limit->limitOption == LIMIT_OPTION_WITH_TIES ||
        source->targetlist != limit->plan.targetlist ||
        !(IsA(source, IndexScan) || IsA(source, NestLoop) || ann_is_search_plan(source)))
        return;
    limit->plan.targetlist = top->targetlist = source->targetlist = copyObject(source->targetlist);
    foreach (cell, source->targetlist) {
        TargetEntry *entry = lfirst(cell);

        if (entry->resjunk && entry->ressortgroupref != 0)
            entry->expr = null_like(entry->expr);
    }
}

static bool contains(Node *node, void *wanted)
{
    return equal(node, wanted) || expression_tree_walker(node, contains, wanted);
}

/* A join takes an expression from its input if that has it, and the scan has it at no cost. */
static void push_down_distance(Plan *plan, Expr *distance)
{
    Plan *input = outerPlan(plan);

    if (!IsA(plan, NestLoop) || !contains((Node *)plan->targetlist, distance) ||
        !(IsA(input, IndexScan) || IsA(input, NestLoop) || ann_is_search_plan(input)))
        return;
    input->targetlist = add_to_flat_tlist(list_copy(input->targetlist), list_make1(distance));
    push_down_distance(input, distance);
}

/* The scan has to be that of the distance's own table, with only nested loops above it. */
static bool is_joined_scan(const Path *path, const IndexPath *leader)
{
    while (IsA(path, ProjectionPath) || IsA(path, NestPath))
        path = IsA(path, NestPath) ? ((const JoinPath *)path)->outerjoinpath
                                   : ((const ProjectionPath *)path)->subpath;
    return path->parent == leader->path.parent;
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
    const Path *input = linitial_node(LimitPath, path->custom_paths)->subpath;
    const IndexPath *leader = find_leader(input);

    apply_tlist_labeling(limit->plan.targetlist, root->processed_tlist);
    drop_unread_distance(limit);
    if (is_joined_scan(input, leader))
        push_down_distance(outerPlan(limit), linitial(leader->indexorderbys));
    outerPlan(plan) = &limit->plan;
    plan->scan.plan.targetlist = describe_output(limit->plan.targetlist);
    plan->custom_scan_tlist = copyObject(plan->scan.plan.targetlist);
    innerPlan(plan) = list_length(children) > 1 ? lsecond(children) : nullptr;
    plan->custom_private = list_make3(makeBoolean(ann_is_repeatable(root, (Node *)root->parse)),
                                      list_nth(path->custom_private, PATH_LINK),
                                      list_nth(path->custom_private, PATH_PATIENCE));
    plan->methods = &ann_limit_plan_methods;
    return &plan->scan.plan;
}

static const CustomPathMethods path_methods = {.CustomName = ANN_LIMIT_NAME,
                                               .PlanCustomPath = make_plan};

/*
 * A join may pass far fewer rows than was estimated, and the scan beneath it cannot know which. So
 * the plan that joins first and sorts is kept in reserve.
 */
static Path *make_fallback(PlannerInfo *root, RelOptInfo *input, const LimitPath *limit)
{
    ListCell *cell;

    if (bms_membership(root->all_baserels) != BMS_MULTIPLE || root->parse->rowMarks)
        return nullptr;
    foreach (cell, input->pathlist) {
        Path *sorted = lfirst(cell);

        if (!find_leader(sorted) && !sorted->param_info &&
            (sorted->parallel_safe || !limit->path.parallel_safe) &&
            equal(sorted->pathtarget->exprs, limit->path.pathtarget->exprs))
            return &create_limit_path(root, limit->path.parent, sorted, limit->limitOffset,
                                      limit->limitCount, limit->limitOption, 0, 0)
                        ->path;
    }
    return nullptr;
}

static void assume_small_limit(LimitPath *limit, const FinalPathExtraData *extra)
{
    limit->path.rows = limit->subpath->rows;
    limit->path.startup_cost = limit->subpath->startup_cost;
    limit->path.total_cost = limit->subpath->total_cost;
    adjust_limit_rows_costs(&limit->path.rows, &limit->path.startup_cost, &limit->path.total_cost,
                            Max(extra->offset_est, 0),
                            extra->count_est < 0 ? ANN_ASSUMED_LIMIT : extra->count_est);
}

static bool has_executor_parameter(Node *node)
{
    return !bms_is_empty(pull_paramids((Expr *)node));
}

static Path *wrap(PlannerInfo *root, LimitPath *limit, const IndexPath *leader, Path *fallback)
{
    CustomPath *path = makeNode(CustomPath);
    Node *vector = lsecond(linitial_node(OpExpr, leader->indexorderbys)->args);
    bool is_linked = root->parent_root && has_executor_parameter(vector);
    bool is_always_run = !root->hasPseudoConstantQuals &&
                         !has_executor_parameter(limit->limitCount) &&
                         !IS_OTHER_REL(leader->path.parent);
    double patience = fallback ? ann_cost_in_rows(leader->indexinfo, fallback) : PATIENCE_ROWS;

    path->path = limit->path;
    path->path.type = T_CustomPath;
    path->path.pathtype = T_CustomScan;
    path->custom_paths = fallback ? list_make2(limit, fallback) : list_make1(limit);
    path->custom_private = list_make4(makeInteger(is_linked ? assign_special_exec_param(root) : -1),
                                      is_linked ? vector : nullptr, makeBoolean(is_always_run),
                                      makeInteger((int)Min(patience, PG_INT32_MAX)));
    path->methods = &path_methods;
    return &path->path;
}

void ann_limit_wrap_paths(PlannerInfo *root, RelOptInfo *input, RelOptInfo *final,
                          const FinalPathExtraData *extra)
{
    ListCell *cell;

    foreach (cell, final->pathlist) {
        LimitPath *limit = lfirst(cell);
        const IndexPath *leader = IsA(limit, LimitPath) ? find_leader(limit->subpath) : nullptr;

        if (!leader)
            continue;
        if (extra->count_est < 0 || extra->offset_est < 0)
            assume_small_limit(limit, extra);
        lfirst(cell) = wrap(root, limit, leader, make_fallback(root, input, limit));
    }
}

AnnLimitLink ann_limit_link(const Path *path)
{
    const CustomPath *limit = (const CustomPath *)path;

    if (!path || !IsA(path, CustomPath) || limit->methods != &path_methods)
        return (AnnLimitLink){.parameter = -1};
    return (AnnLimitLink){intVal(list_nth(limit->custom_private, PATH_LINK)),
                          list_nth(limit->custom_private, PATH_VECTOR),
                          boolVal(list_nth(limit->custom_private, PATH_IS_ALWAYS_RUN))};
}
