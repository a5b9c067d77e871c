/* Finds what, in a query on one table, an ann index can serve. */
#ifndef ANN_SHAPES_H
#define ANN_SHAPES_H

#include "nodes/pathnodes.h"

typedef struct AnnOrder {
    OpExpr *distance; /* with the indexed column on the left; NULL if there is no such order */
    PathKey *key;
    bool is_plain; /* PostgreSQL finds this one by itself */
    bool nulls_first;
    bool nans_first;
} AnnOrder;

/* The query's first sort key, if it follows the index's distance from near to far. */
AnnOrder ann_find_order(PlannerInfo *root, IndexOptInfo *index);
/* A distance that a condition bounds from above, or NULL. */
OpExpr *ann_find_bounded_distance(IndexOptInfo *index);
/* The cheapest way for other indexes to answer the table's conditions, or NULL. */
Path *ann_find_bitmap(PlannerInfo *root, RelOptInfo *rel);
/* Whether this part of the query, and every sublink, is free of volatile functions. */
bool ann_is_repeatable(const PlannerInfo *root, Node *part);

#endif
