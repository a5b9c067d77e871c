/* The index that an SQL function was given, with its table, checked and locked. */
#ifndef ANN_TARGET_H
#define ANN_TARGET_H

#include "utils/rel.h"

typedef struct AnnTarget {
    Relation table;
    Relation index;
} AnnTarget;

typedef enum AnnRight {
    ANN_RIGHT_READ, /* SELECT on the whole table, with no row security in the way */
    ANN_RIGHT_MAINTAIN,
} AnnRight;

bool ann_target_is_allowed(Oid table, AnnRight right);
bool ann_target_is_readable(Relation index);
AnnTarget ann_target_open(Oid index, AnnRight right, LOCKMODE lock);
/* Keeps the locks until the transaction ends. */
void ann_target_close(AnnTarget target);

#endif
