/*
 * Looks at many pages in shared buffers at once, so that their cache misses overlap. Nothing is
 * pinned, and a buffer may hold anything by the time it is read. So what is seen is only a hint.
 */
#ifndef ANN_PEEK_H
#define ANN_PEEK_H

#include "storage/bufmgr.h"
#include "utils/rel.h"

#include "protocol/prefetch.h"

/* The most that one call takes. */
#define ANN_PEEK_GROUP 64

/* Gives InvalidBuffer for InvalidBlockNumber, and for a page that was not found. */
void ann_peek_buffers(Relation relation, const BlockNumber *blocks, uint32 count, Buffer *buffers);
/* The same for the pages of heap tuples, of which it brings so many bytes into the cache. */
void ann_peek_tuples(Relation table, const ItemPointerData *tids, uint32 count, size_t most_bytes,
                     Buffer *buffers);
/* Pins and share-locks the buffer, if it still holds that page. */
bool ann_peek_lock(Relation relation, BlockNumber block, Buffer buffer);

/* Whatever the page holds, this is aligned and lies within it. */
static inline ItemId ann_peek_line(const char *page, OffsetNumber offset)
{
    return &((PageHeader)page)->pd_linp[(offset - 1U) % (MaxOffsetNumber / 2)];
}

/* Likewise, for the item's first bytes. */
static inline const char *ann_peek_item(const char *page, OffsetNumber offset, size_t bytes)
{
    size_t start = ((volatile ItemIdData *)ann_peek_line(page, offset))->lp_off;

    return page + MAXALIGN_DOWN(Min(start, BLCKSZ - bytes));
}

#endif
