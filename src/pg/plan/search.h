/*
 * AnnSearch, the plan node over an index scan that has more than its order to go by: a filter,
 * other indexes that answer it, a bound on the distance, or an order derived from the distance.
 */
#ifndef ANN_SEARCH_NODE_H
#define ANN_SEARCH_NODE_H

#include "nodes/extensible.h"
#include "nodes/pathnodes.h"

#include "pg/scan/guide.h"

#define ANN_SEARCH_NAME "AnnSearch"

/* Its custom_private. Its outer plan is the index scan, and its inner plan any bitmap. */
enum {
    ANN_SEARCH_NULLS_FIRST = 0,
    ANN_SEARCH_NANS_FIRST = 1,
    ANN_SEARCH_BITMAP_ROWS = 2,
    ANN_SEARCH_BITMAP_SHARE = 3,
    ANN_SEARCH_FILTER_SHARE = 4,
};

extern const CustomScanMethods ann_search_plan_methods;

void ann_search_add_paths(PlannerInfo *root, RelOptInfo *rel);
/* These two give NULL for any other custom node. */
const IndexPath *ann_search_index_path(const CustomPath *path);
AnnGuide *ann_search_guide(const CustomScanState *node);

static inline bool ann_is_search_plan(const Plan *plan)
{
    return IsA(plan, CustomScan) && ((const CustomScan *)plan)->methods == &ann_search_plan_methods;
}

#endif
