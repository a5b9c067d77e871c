/* One round of maintenance: sealing logs, merging and retraining segments, and freeing space. */
#ifndef ANN_MAINTAIN_H
#define ANN_MAINTAIN_H

#include "pg/build/policy.h"

typedef enum AnnUpkeep {
    ANN_UPKEEP_NO_MERGE,
    ANN_UPKEEP_MERGED,
    ANN_UPKEEP_NO_ENGINE,
    ANN_UPKEEP_NO_LOCK, /* nothing to merge, and other users kept the file from being truncated */
} AnnUpkeep;

/* The caller has a snapshot, and ShareUpdateExclusiveLock on both relations. */
AnnUpkeep ann_maintain_index(Relation table, Relation index, AnnPace pace);

/* No worker can reach a temporary table, so its scans call this. */
void ann_maintain_temporary(Relation table, Relation index);

#endif
