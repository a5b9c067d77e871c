/* Offers the planner AnnSearch paths. */
#include "postgres.h"

#include "access/stratnum.h"
#include "optimizer/cost.h"
#include "optimizer/pathnode.h"

#include "pg/handler.h"
#include "pg/plan/cost.h"
#include "pg/plan/monotone.h"
#include "pg/plan/search.h"
#include "pg/plan/shapes.h"

/* Conditions that involve no row put a Result over each scan of the table, ours included. */
static Plan *without_gate(Plan *plan)
{
    return IsA(plan, Result) ? outerPlan(plan) : plan;
}

static Plan *make_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *target_list,
                       List *clauses, List *children)
{
    CustomScan *plan = makeNode(CustomScan);

    /* The planner may yet change our list, so we project from the scan's row ourselves. */
    outerPlan(plan) = without_gate(linitial(children));
    outerPlan(plan)->targetlist = NIL;
    if (list_length(children) > 1)
        innerPlan(plan) = outerPlan(without_gate(lsecond(children)));
    plan->scan.scanrelid = rel->relid;
    plan->scan.plan.targetlist = target_list;
    plan->flags = path->flags;
    plan->custom_private = path->custom_private;
    plan->methods = &ann_search_plan_methods;
    return &plan->scan.plan;
}

static const CustomPathMethods path_methods = {.CustomName = ANN_SEARCH_NAME,
                                               .PlanCustomPath = make_plan};

const IndexPath *ann_search_index_path(const CustomPath *path)
{
    return path->methods == &path_methods ? linitial(path->custom_paths) : nullptr;
}

static IndexPath *make_index_path(PlannerInfo *root, IndexOptInfo *index, OpExpr *distance)
{
    /* Its plan reads only the direction from this key. */
    PathKey *nearest_first = makeNode(PathKey);

    nearest_first->pk_opfamily = ANN_FLOAT_FAMILY;
#if PG_VERSION_NUM >= 180000
    nearest_first->pk_cmptype = COMPARE_LT;
#else
    nearest_first->pk_strategy = BTLessStrategyNumber;
#endif
    return create_index_path(root, index, NIL, list_make1(distance), list_make1_int(0),
                             list_make1(nearest_first), ForwardScanDirection, false, nullptr, 1,
                             false);
}

static double bitmap_share(Path *bitmap)
{
    Selectivity share = 1;
    Cost cost;

    if (bitmap)
        cost_bitmap_tree_node(bitmap, &cost, &share);
    return share;
}

/* With a point, or a parallel worker would read it back as an integer. */
static Node *make_number(double value)
{
    return (Node *)makeFloat(psprintf("%e", value));
}

static void add_search(PlannerInfo *root, IndexOptInfo *index, const AnnOrder *order,
                       bool has_radius, Path *bitmap)
{
    RelOptInfo *rel = index->rel;
    IndexPath *scan = make_index_path(root, index, order->distance);
    CustomPath *path = makeNode(CustomPath);
    double share = bitmap_share(bitmap);

    path->path = scan->path;
    path->path.type = T_CustomPath;
    path->path.pathtype = T_CustomScan;
    path->path.pathkeys = order->key ? list_make1(order->key) : NIL;
    path->flags = CUSTOMPATH_SUPPORT_PROJECTION;
    path->custom_paths = list_make1(scan);
    if (bitmap)
        path->custom_paths =
            lappend(path->custom_paths, create_bitmap_heap_path(root, rel, bitmap, nullptr, 1, 0));
    path->custom_private =
        list_make5(makeBoolean(order->nulls_first), makeBoolean(order->nans_first),
                   make_number(share * rel->tuples), make_number(share),
                   make_number(rel->rows / Max(rel->tuples, 1)));
    path->methods = &path_methods;
    ann_cost_search(root, &path->path, index, has_radius, bitmap);
    add_path(rel, &path->path);
}

static void consider_index(PlannerInfo *root, IndexOptInfo *index, OpExpr *bounded)
{
    AnnOrder order = ann_find_order(root, index);

    if (!order.distance && !bounded)
        return;
    if (!order.distance)
        order = (AnnOrder){.distance = bounded};
    if ((!order.is_plain || index->indrestrictinfo) &&
        ann_is_repeatable(root, (Node *)index->indrestrictinfo))
        add_search(root, index, &order, bounded != nullptr, ann_find_bitmap(root, index->rel));
}

static bool is_usable(const IndexOptInfo *index)
{
    return index->amcostestimate == ann_cost_estimate && (!index->indpred || index->predOK) &&
           enable_indexscan && !index->rel->lateral_relids && !IS_DUMMY_REL(index->rel);
}

void ann_search_add_paths(PlannerInfo *root, RelOptInfo *rel)
{
    bool is_corrected = false;
    ListCell *cell;

    foreach (cell, rel->indexlist) {
        IndexOptInfo *index = lfirst(cell);

        if (!is_usable(index))
            continue;

        OpExpr *bounded = ann_find_bounded_distance(index);

        if (bounded && !is_corrected)
            ann_cost_correct_for_radius(index);
        is_corrected |= bounded != nullptr;
        consider_index(root, index, bounded);
    }
}
