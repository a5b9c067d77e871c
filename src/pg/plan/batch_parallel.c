/*
 * PostgreSQL keeps any subquery with a LIMIT out of parallel workers, since they might not agree on
 * its rows. A LATERAL search runs once for each outer row, in one process, so they need not.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/pathnode.h"
#include "utils/lsyscache.h"

#include "pg/plan/batch.h"
#include "pg/plan/limit.h"

/* Enough searches to repay a worker's start. */
#define ROWS_PER_WORKER 1000

static bool reads_only_shared_tables(const PlannerInfo *subquery)
{
    for (int i = 1; i < subquery->simple_rel_array_size; i++) {
        const RangeTblEntry *entry = subquery->simple_rte_array[i];

        if (subquery->simple_rel_array[i] &&
            (entry->rtekind != RTE_RELATION || entry->relkind == RELKIND_FOREIGN_TABLE ||
             entry->tablesample || get_rel_persistence(entry->relid) == RELPERSISTENCE_TEMP))
            return false;
    }
    return true;
}

/* Workers are not sent the values that the queries around this one pass in. */
static bool has_outer_arguments(const PlannerInfo *root)
{
    while ((root = root->parent_root))
        if (root->plan_params)
            return true;
    return false;
}

static bool is_safe(PlannerInfo *root, const RelOptInfo *subquery, const RangeTblEntry *entry)
{
    const RelOptInfo *final = fetch_upper_rel(subquery->subroot, UPPERREL_FINAL, nullptr);

    return ann_limit_link(final->cheapest_total_path).vector && !subquery->subroot->init_plans &&
           !has_outer_arguments(root) && reads_only_shared_tables(subquery->subroot) &&
           is_parallel_safe(root, (Node *)entry->subquery) &&
           is_parallel_safe(root, (Node *)subquery->baserestrictinfo) &&
           is_parallel_safe(root, (Node *)subquery->reltarget->exprs);
}

/* PostgreSQL sizes a parallel scan by its pages, which are few when the vectors are TOASTed. */
static void add_wider_scan(PlannerInfo *root, int outer_id)
{
    const RangeTblEntry *entry = root->simple_rte_array[outer_id];
    RelOptInfo *outer = root->simple_rel_array[outer_id];

    if (!outer || !outer->consider_parallel || !outer->pathlist || outer->lateral_relids ||
        outer->rel_parallel_workers >= 0 || IS_DUMMY_REL(outer) || entry->rtekind != RTE_RELATION ||
        entry->inh || entry->tablesample || entry->relkind == RELKIND_FOREIGN_TABLE)
        return;

    int n_workers = (int)Min(outer->rows / ROWS_PER_WORKER, max_parallel_workers_per_gather);
    Path *scan = n_workers > 0 ? create_seqscan_path(root, outer, nullptr, n_workers) : nullptr;

    /* add_partial_path() would free paths that the table's Gather paths already point to. */
    if (scan && (!outer->partial_pathlist ||
                 compare_path_costs(scan, linitial(outer->partial_pathlist), TOTAL_COST) < 0))
        outer->partial_pathlist = lcons(scan, outer->partial_pathlist);
}

void ann_batch_allow_workers(PlannerInfo *root, RelOptInfo *subquery, const RangeTblEntry *entry)
{
    ListCell *cell;
    int outer_id;

    if (!root->glob->parallelModeOK || !is_safe(root, subquery, entry))
        return;
    subquery->consider_parallel = true;
    foreach (cell, subquery->pathlist)
        ((Path *)lfirst(cell))->parallel_safe = true;
    if (bms_get_singleton_member(subquery->direct_lateral_relids, &outer_id))
        add_wider_scan(root, outer_id);
}
