/*
 * AnnLimit, the plan node that lets index scans under a LIMIT be approximate while the query keeps
 * its order and its row count.
 */
#ifndef ANN_LIMIT_H
#define ANN_LIMIT_H

#include "nodes/extensible.h"

#define ANN_LIMIT_NAME "AnnLimit"

/* The integers in its plan's custom_private. */
enum {
    /* The plan has no volatile function, so rows may be filtered early and the plan run twice. */
    ANN_LIMIT_IS_REPEATABLE = 0,
};

extern const CustomScanMethods ann_limit_plan_methods;

void ann_limit_install(void);

#endif
