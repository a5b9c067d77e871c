/*
 * The planner charges a sort next to nothing for each vector that it reads, though a TOASTed one
 * takes longer than all the rest. Its paths are not ours to change, so a search is charged less by
 * as much.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"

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
/* The planner takes any bound on an expression to pass a third of the rows. */
#define RADIUS_SHARE 0.01
/* Enough to displace the plain scan, which does the same work knowing less. */
#define PREFERENCE 0.999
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

    *selectivity = clauselist_selectivity(root, index->indpred, (int)rel->relid, JOIN_INNER, NULL);
    *correlation = 0;
    *pages = 1;
    *startup_cost = path->indexorderbys
                        ? net_startup_cost(root, rel, &prices, cost_of(prices.search_ns))
                        : UNORDERED_COST;
    /* A sort would not read the vectors of the rows that a join drops. */
    if (bms_membership(root->all_baserels) == BMS_MULTIPLE)
        row_ns += prices.vector_ns;
    *total_cost =
        *startup_cost + cost_of(*selectivity * rel->tuples * ANN_CANDIDATE_NS + rel->rows * row_ns);
}

/* What is left of a path's run cost if it weighs only this share of the candidates. */
static Cost run_cost_on_share(const Path *path, double share)
{
    Cost returning = cost_of(path->rows * RETURNED_ROW_NS);

    return returning + (path->total_cost - path->startup_cost - returning) * share;
}

static void cost_mask(PlannerInfo *root, Path *path, const IndexOptInfo *index, Path *bitmap)
{
    const RelOptInfo *rel = index->rel;
    AnnPrices prices = prices_of(index);
    double taken = wanted_rows(root, rel) / rel->rows;
    Cost run = path->total_cost - path->startup_cost;
    Cost bitmap_cost;
    Selectivity share;

    cost_bitmap_tree_node(bitmap, &bitmap_cost, &share);
    if (share * rel->tuples <= Max(ann_prices_few_rows(&prices, ANN_ASSUMED_LIMIT), FEW_ROWS))
        return;

    Cost masked_run = run_cost_on_share(path, share);
    Cost masked_startup =
        net_startup_cost(root, rel, &prices,
                         cost_of(prices.masked_search_ns +
                                 share * rel->tuples * (ANN_BITMAP_ROW_NS + ANN_MASK_ROW_NS)));

    /* A sort of the same rows would pay for the bitmap too, at the planner's own price. */
    masked_startup += bitmap_cost;
    if (masked_startup + taken * masked_run < path->startup_cost + taken * run) {
        path->startup_cost = masked_startup;
        path->total_cost = masked_startup + masked_run;
    }
}

void ann_cost_search(PlannerInfo *root, Path *path, const IndexOptInfo *index, bool has_radius,
                     Path *bitmap)
{
    const RelOptInfo *rel = index->rel;

    /*
     * The estimate for a filter that no index answers is often a guess. If it is too high, a search
     * falls back to reading the table. If too low, a sort reads every vector. So it counts as
     * milder.
     */
    if (bitmap)
        cost_mask(root, path, index, bitmap);
    else if (index->indrestrictinfo && rel->tuples > rel->rows)
        path->total_cost =
            path->startup_cost + run_cost_on_share(path, sqrt(rel->rows / rel->tuples));
    if (has_radius && !root->parse->limitCount)
        path->total_cost =
            path->startup_cost + (path->total_cost - path->startup_cost) * RADIUS_SHARE;
    path->startup_cost *= PREFERENCE;
    path->total_cost *= PREFERENCE;
}
