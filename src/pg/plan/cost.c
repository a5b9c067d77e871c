/*
 * The planner charges a sort next to nothing for each vector that it reads, though a TOASTed one
 * takes longer than all the rest. How many of those a join would spare it is not known in time, so
 * a search is charged less by as much.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/selfuncs.h"

#include "pg/handler.h"
#include "pg/plan/cost.h"
#include "pg/plan/limit.h"
#include "pg/scan/prices.h"

/* What cpu_operator_cost stands for, going by a sequential scan. */
#define OPERATOR_NS 25.0
/* The least that a search is charged, which is what one costs a backend in a batch. */
#define LEAST_SEARCH_NS 40000.0
/* Ordering and handing out a row. Keeps a sort ahead when a query wants most of the table. */
#define RETURNED_ROW_NS 2000.0
/* Up to here a sort is cheap, and a bitmap's estimate too rough to be worth the risk. */
#define FEW_ROWS 200
/* A bound on a distance is meant to pass few rows, and the planner takes it for a third. */
#define RADIUS_SHARE 0.001
/* Enough to displace the plain scan, which does the same work knowing less. */
#define PREFERENCE 0.999
/* A table whose vectors are priced below this is sorted faster than any device answers. */
#define SMALL_TABLE_NS 100000.0
/* More than the planner charges for scanning and sorting a row of a small table, in tuple costs. */
#define SORTED_ROW_TUPLES 10
#define UNORDERED_COST 1e9

static Cost cost_of(double ns)
{
    return ns / OPERATOR_NS * cpu_operator_cost;
}

static AnnPrices prices_of(const IndexOptInfo *info)
{
    Relation index = index_open(info->indexoid, NoLock);
    AnnPrices prices = ann_prices(index);

    index_close(index, NoLock);
    return prices;
}

static double wanted_rows(const PlannerInfo *root, const RelOptInfo *rel)
{
    double fraction = root->tuple_fraction;

    if (fraction >= 1)
        return Min(fraction, rel->rows);
    if (root->parse->limitCount && fraction > 0)
        return Min(ANN_ASSUMED_LIMIT, rel->rows);
    return fraction > 0 ? fraction * rel->rows : rel->rows;
}

static Cost net_startup_cost(const PlannerInfo *root, const RelOptInfo *rel,
                             const AnnPrices *prices, Cost gross)
{
    double unread_rows = rel->rows - wanted_rows(root, rel);

    return Max(gross - cost_of(unread_rows * prices->vector_ns), cost_of(LEAST_SEARCH_NS));
}

void ann_cost_estimate(PlannerInfo *root, IndexPath *path, double loop_count, Cost *startup_cost,
                       Cost *total_cost, Selectivity *selectivity, double *correlation,
                       double *pages)
{
    const IndexOptInfo *index = path->indexinfo;
    const RelOptInfo *rel = index->rel;
    AnnPrices prices = prices_of(index);
    double row_ns = RETURNED_ROW_NS;

    *selectivity =
        clauselist_selectivity(root, index->indpred, (int)rel->relid, JOIN_INNER, nullptr);
    *correlation = 0;
    *pages = 1;
    *startup_cost = path->indexorderbys
                        ? net_startup_cost(root, rel, &prices, cost_of(prices.search_ns))
                        : UNORDERED_COST;
    if (prices.reads_every_row)
        *startup_cost += rel->pages * random_page_cost + cost_of(rel->tuples * ANN_CANDIDATE_NS);
    /* The planner overrates sorts, and a small one ends before the engine would have answered. */
    if (!root->parent_root && rel->tuples * prices.vector_ns < SMALL_TABLE_NS)
        *startup_cost += rel->tuples * SORTED_ROW_TUPLES * cpu_tuple_cost;
    /* A sort would not read the vectors of the rows that a join drops. */
    if (bms_membership(root->all_baserels) == BMS_MULTIPLE)
        row_ns += prices.vector_ns;
    *total_cost =
        *startup_cost + cost_of(*selectivity * rel->tuples * ANN_CANDIDATE_NS + rel->rows * row_ns);
}

static void correct_for_radius(List *paths, Cost vector_cost)
{
    ListCell *cell;

    foreach (cell, paths) {
        Path *path = lfirst(cell);

        path->total_cost += path->rows / DEFAULT_INEQ_SEL * vector_cost;
        path->rows = clamp_row_est(path->rows / DEFAULT_INEQ_SEL * RADIUS_SHARE);
    }
}

void ann_cost_correct_for_radius(const IndexOptInfo *index)
{
    RelOptInfo *rel = index->rel;
    Cost vector_cost = cost_of(prices_of(index).vector_ns);

    correct_for_radius(rel->pathlist, vector_cost);
    correct_for_radius(rel->partial_pathlist, vector_cost);
    rel->rows = clamp_row_est(rel->rows / DEFAULT_INEQ_SEL * RADIUS_SHARE);
}

/*
 * The run cost of a path that has to weigh this share of the rows for those that it returns.
 *
 * The estimate for a filter that no index answers is often a guess. If it is too high, a search
 * falls back to reading the table. If too low, a sort reads every vector. So it counts as milder.
 */
static Cost run_cost_on_share(const Path *path, double share, bool is_guess)
{
    Cost returning = cost_of(path->rows * RETURNED_ROW_NS);
    double passing = is_guess ? Min(path->rows / Max(share * path->parent->tuples, 1), 1) : 1;

    return returning + (path->total_cost - path->startup_cost - returning) * share * sqrt(passing);
}

void ann_cost_search(PlannerInfo *root, Path *path, const IndexOptInfo *index, bool has_radius,
                     Path *bitmap)
{
    const RelOptInfo *rel = index->rel;
    AnnPrices prices = prices_of(index);
    double within = has_radius ? RADIUS_SHARE : 1;
    double taken = wanted_rows(root, rel) / rel->rows;
    Cost startup = path->startup_cost;
    Cost run = run_cost_on_share(path, within, !bitmap);
    Cost bitmap_cost = 0;
    Selectivity share = 0;

    if (bitmap)
        cost_bitmap_tree_node(bitmap, &bitmap_cost, &share);
    if (share * rel->tuples > Max(ann_prices_few_rows(&prices, ANN_ASSUMED_LIMIT), FEW_ROWS)) {
        double mask_ns =
            prices.masked_search_ns + share * rel->tuples * (ANN_BITMAP_ROW_NS + ANN_MASK_ROW_NS);
        /* A sort of the same rows would pay for the bitmap too, at the planner's own price. */
        Cost masked_startup = bitmap_cost + net_startup_cost(root, rel, &prices, cost_of(mask_ns));
        Cost masked_run = run_cost_on_share(path, within * share, true);

        if (masked_startup + taken * masked_run < startup + taken * run) {
            startup = masked_startup;
            run = masked_run;
        }
    }
    path->startup_cost = startup * PREFERENCE;
    path->total_cost = (startup + run) * PREFERENCE;
}

double ann_cost_in_rows(const IndexOptInfo *index, const Path *sort)
{
    AnnPrices prices = prices_of(index);
    double sort_ns = sort->total_cost / cost_of(1) + sort->rows * prices.vector_ns;

    return Max(sort_ns / (ANN_CANDIDATE_NS + RETURNED_ROW_NS + prices.vector_ns), FEW_ROWS);
}
