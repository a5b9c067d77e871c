/*
 * Where ann joins in planning. Unlike planner_hook, these are all in time for the query that makes
 * the planner load ann. Each first makes sure, cheaply, that there may be something to do.
 */
#include "postgres.h"

#include "optimizer/paths.h"
#include "optimizer/planner.h"

#include "pg/plan/batch.h"
#include "pg/plan/hooks.h"
#include "pg/plan/limit.h"
#include "pg/plan/search.h"

static set_rel_pathlist_hook_type next_scan_hook;
static set_join_pathlist_hook_type next_join_hook;
static create_upper_paths_hook_type next_upper_hook;

static bool is_lateral_subquery(const RelOptInfo *rel)
{
    return rel->rtekind == RTE_SUBQUERY && rel->subroot && rel->subplan_params;
}

static void on_scan(PlannerInfo *root, RelOptInfo *rel, Index number, RangeTblEntry *entry)
{
    if (next_scan_hook)
        next_scan_hook(root, rel, number, entry);
    if (rel->indexlist && !entry->inh && !entry->tablesample)
        ann_search_add_paths(root, rel);
    if (is_lateral_subquery(rel))
        ann_batch_allow_workers(root, rel, entry);
    if (root->glob->subplans && bms_equal(rel->relids, root->all_query_rels) && !IS_DUMMY_REL(rel))
        ann_batch_wrap_scans(root, rel);
}

static void on_join(PlannerInfo *root, RelOptInfo *join, RelOptInfo *outer, RelOptInfo *inner,
                    JoinType type, JoinPathExtraData *extra)
{
    if (next_join_hook)
        next_join_hook(root, join, outer, inner, type, extra);
    if (is_lateral_subquery(inner))
        ann_batch_wrap_joins(root, join, inner);
}

static void on_upper(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input,
                     RelOptInfo *output, void *extra)
{
    if (next_upper_hook)
        next_upper_hook(root, stage, input, output, extra);
    if (stage == UPPERREL_FINAL && root->parse->limitCount)
        ann_limit_wrap_paths(root, input, output, extra);
}

void ann_hooks_install(void)
{
    RegisterCustomScanMethods(&ann_limit_plan_methods);
    RegisterCustomScanMethods(&ann_search_plan_methods);
    RegisterCustomScanMethods(&ann_batch_plan_methods);
    next_scan_hook = set_rel_pathlist_hook;
    set_rel_pathlist_hook = on_scan;
    next_join_hook = set_join_pathlist_hook;
    set_join_pathlist_hook = on_join;
    next_upper_hook = create_upper_paths_hook;
    create_upper_paths_hook = on_upper;
}
