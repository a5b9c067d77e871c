/*
 * Finds many values at once in a TOAST table's b-tree. A scan of it meets a dozen cache misses in
 * turn for each. This takes no lock on the way down, and checks under one where it ended up.
 */
#ifndef ANN_TOAST_INDEX_H
#define ANN_TOAST_INDEX_H

#include "pg/peek.h"

/* Where the entry for a value's first chunk was seen. */
typedef struct AnnToastPlace {
    Oid value_id;
    BlockNumber block;
    Buffer buffer; /* InvalidBuffer for nowhere */
    OffsetNumber offset;
} AnnToastPlace;

/* Fills in up to ANN_PEEK_GROUP places, given their values. */
void ann_toast_index_search(Relation index, AnnToastPlace *places, uint32 count);
/* The likely address of a chunk. Invalid for a place that is nowhere. */
ItemPointerData ann_toast_index_peek(const AnnToastPlace *place, uint32 chunk);
/* Gives the addresses of the value's chunks, if all their entries really are in that place. */
bool ann_toast_index_read(Relation index, const AnnToastPlace *place, uint32 n_chunks,
                          ItemPointerData *tids);

#endif
