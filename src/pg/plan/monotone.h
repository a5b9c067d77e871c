/* Recognises expressions that only rise, or only fall, with a distance. */
#ifndef ANN_MONOTONE_H
#define ANN_MONOTONE_H

#include "nodes/primnodes.h"

/* btree's float_ops, which the catalog's headers give no name. */
#define ANN_FLOAT_FAMILY 1970

/* A function that is called by its name or as an operator. */
typedef struct AnnCall {
    Oid function; /* InvalidOid if the node is anything else */
    List *arguments;
} AnnCall;

AnnCall ann_call_of(const Node *node);

/*
 * Looks through sums with values that no row affects, and products with constants. Returns the
 * call inside, or NULL, and says whether the whole falls as that rises.
 */
Node *ann_monotone_core(Expr *expression, bool *falls);
/* The same for a comparison that holds up to some value of the call, and for none beyond it. */
Node *ann_bounded_core(Expr *condition);

#endif
