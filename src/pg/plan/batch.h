/*
 * AnnBatch, the plan node that reads ahead in the rows that a subquery's query vector comes from,
 * and has their searches run in blocks.
 */
#ifndef ANN_BATCH_NODE_H
#define ANN_BATCH_NODE_H

#include "nodes/extensible.h"
#include "nodes/pathnodes.h"

#define ANN_BATCH_NAME "AnnBatch"

/* Its plan's custom_exprs is the query vector, and its custom_private AnnLimit's link. */
extern const CustomScanMethods ann_batch_plan_methods;

/* For nested loops whose inner side is a LATERAL subquery. */
void ann_batch_wrap_joins(PlannerInfo *root, RelOptInfo *join, RelOptInfo *inner);
/* For the one table of a query whose select list has correlated subqueries. */
void ann_batch_wrap_scans(PlannerInfo *root, RelOptInfo *rel);
/* Lets workers share out the outer rows of a LATERAL search. */
void ann_batch_allow_workers(PlannerInfo *root, RelOptInfo *subquery, const RangeTblEntry *entry);

#endif
