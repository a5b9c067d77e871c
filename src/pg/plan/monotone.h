/* Recognises expressions that only rise, or only fall, with a distance. */
#ifndef ANN_MONOTONE_H
#define ANN_MONOTONE_H

#include "nodes/primnodes.h"

/* btree's float_ops, which the catalog's headers give no name. */
#define ANN_FLOAT_FAMILY 1970

/*
 * Looks through sums with values that no row affects, and products with constants. Returns the
 * operator call inside, or NULL, and says whether the whole falls as that rises.
 */
OpExpr *ann_monotone_core(Expr *expression, bool *falls);
/* The same for a comparison that holds up to some value of the call, and for none beyond it. */
OpExpr *ann_bounded_core(Expr *condition);

/* The same for every row of a scan, provided that the query has no volatile function. */
bool ann_is_row_independent(Node *expression);

#endif
