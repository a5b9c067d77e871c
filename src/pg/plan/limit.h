/*
 * AnnLimit, the plan node that lets index scans under a LIMIT be approximate while the query keeps
 * its order and its row count.
 */
#ifndef ANN_LIMIT_H
#define ANN_LIMIT_H

#include "nodes/extensible.h"
#include "nodes/pathnodes.h"

#define ANN_LIMIT_NAME "AnnLimit"

/* The planner takes LIMIT $1 for a tenth of the table, and would never keep a generic plan. */
#define ANN_ASSUMED_LIMIT 10

/* Its plan's custom_private. Its outer plan is the Limit, and its inner plan any fallback. */
enum {
    ANN_LIMIT_IS_REPEATABLE = 0,
    /* The executor parameter in which it leaves its list of guides for AnnBatch, or -1. */
    ANN_LIMIT_LINK = 1,
    /* How many rows the nodes above a scan may discard before the plan is given up. */
    ANN_LIMIT_PATIENCE = 2,
};

/* An AnnLimit whose query vector comes from an outer query. */
typedef struct AnnLimitLink {
    int parameter;
    Expr *vector;       /* in terms of executor parameters; NULL if the path is anything else */
    bool is_always_run; /* nothing in the subquery can spare it from computing the vector */
} AnnLimitLink;

extern const CustomScanMethods ann_limit_plan_methods;

void ann_limit_wrap_paths(PlannerInfo *root, RelOptInfo *input, RelOptInfo *final,
                          const FinalPathExtraData *extra);
/* Whether a Limit over this path would be given an AnnLimit. */
bool ann_limit_suits(const Path *path);
AnnLimitLink ann_limit_link(const Path *path);

#endif
