/* Decides which parts of an index are worth merging. */
#ifndef ANN_POLICY_H
#define ANN_POLICY_H

#include "pg/store/meta.h"

typedef enum AnnPace {
    ANN_PACE_BUSY,  /* rows keep coming, so rewrite little */
    ANN_PACE_QUIET, /* get close to a fresh build */
    ANN_PACE_FULL,  /* equal a fresh build */
} AnnPace;

/* Fills ids with the parts to merge now, and returns how many. */
int ann_policy_choose(const AnnMeta *meta, AnnPace pace, uint64 *ids);
/* Cheap enough for each insert. */
bool ann_policy_is_due(const AnnMeta *meta);

#endif
