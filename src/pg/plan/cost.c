/* What the planner is told a scan costs. */
#include "postgres.h"

#include "access/genam.h"
#include "access/heaptoast.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"

#include "pg/handler.h"

/*
 * In units of cpu_operator_cost. The planner charges a sequential scan nothing for reading a
 * TOASTed vector, which takes far longer than all the rest, so a search is worth fewer such rows.
 */
#define SEARCH_COST_INLINE 8000
#define SEARCH_COST_TOASTED 400
/* Keeps a sort ahead when a query wants most of the table, or a b-tree finds few rows. */
#define ROW_COST 100

#define UNORDERED_COST 1e9

static bool is_toasted(Oid index_id)
{
    Relation index = index_open(index_id, NoLock);
    int32 dims = TupleDescAttr(RelationGetDescr(index), 0)->atttypmod;
    size_t element_bytes = ann_column(index).is_half ? sizeof(uint16) : sizeof(float);

    index_close(index, NoLock);
    return dims < 0 || dims * element_bytes > TOAST_TUPLE_THRESHOLD;
}

void ann_cost_estimate(PlannerInfo *root, IndexPath *path, double loop_count, Cost *startup_cost,
                       Cost *total_cost, Selectivity *selectivity, double *correlation,
                       double *pages)
{
    const IndexOptInfo *index = path->indexinfo;

    *selectivity =
        clauselist_selectivity(root, index->indpred, (int)index->rel->relid, JOIN_INNER, NULL);
    *correlation = 0;
    *pages = 1;
    if (path->indexorderbys == NIL)
        *startup_cost = UNORDERED_COST;
    else
        *startup_cost = cpu_operator_cost *
                        (is_toasted(index->indexoid) ? SEARCH_COST_TOASTED : SEARCH_COST_INLINE);
    *total_cost = *startup_cost + *selectivity * index->rel->tuples * ROW_COST * cpu_operator_cost;
}
