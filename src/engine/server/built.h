/*
 * Finished segments, still on the primary device. Several backends may copy one into pages at once,
 * and the index's next load takes it as it is instead of reading those pages back.
 */
#ifndef ANN_BUILT_H
#define ANN_BUILT_H

#include "engine/part.h"

typedef struct AnnBuilt {
    AnnSegmentBytes segment; /* data is NULL if there is none */
    size_t charged_bytes;
    uint64_t part_id; /* 0 unless it is offered */
    struct AnnBuilt *next;
} AnnBuilt;

/* Lets others find it, until its holder frees it. */
void ann_built_offer(AnnBuilt *built, uint64_t part_id);
void ann_built_free(AnnBuilt *built);

AnnStatus ann_built_read(uint64_t part_id, uint64_t offset, void *to, size_t bytes,
                         AnnError *error);
/* The segment's memory, no longer charged to the pool. NULL if none has that id and size. */
void *ann_built_take(uint64_t part_id, size_t size);

/* Gives back memory that was charged to a build. */
void ann_built_refund(size_t *charged_bytes);

#endif
