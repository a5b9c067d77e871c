/* Finds pages for streams. */
#ifndef ANN_SPACE_H
#define ANN_SPACE_H

#include "pg/store/meta.h"

/*
 * Gives a stream at least n_pages in all, in the caller's locked copy of the metapage. A stream
 * that will keep growing gets more, so that its extents stay few.
 */
void ann_space_reserve(Relation index, AnnMeta *meta, int part, AnnStream stream, uint64 n_pages,
                       bool will_grow);
/* What is left of an extent from a stream's nth page on. */
AnnExtent ann_space_locate(Relation index, const AnnMeta *meta, int part, AnnStream stream,
                           uint64 page);
/* Zero pages are not logged, so after recovery a reserved block may lie past the file's end. */
void ann_space_extend_file(Relation index, BlockNumber n_blocks);

/* The last pages of the file, and a hole before them. */
typedef struct AnnMove {
    int part;
    AnnStream stream;
    uint64 position; /* of the first page, in its stream */
    BlockNumber from;
    BlockNumber to;
    BlockNumber n_pages;
} AnnMove;

/* Takes back the pages that streams have reserved and not filled. */
void ann_space_trim(AnnMeta *meta);
/* False if no hole is worth the move. */
bool ann_space_plan_move(const AnnMeta *meta, AnnMove *move);
/* Nothing may have changed in that stream since the plan, and the hole must be free. */
void ann_space_apply_move(AnnMeta *meta, const AnnMove *move);

bool ann_space_has_overlap(const AnnMeta *meta);
BlockNumber ann_space_used_pages(const AnnMeta *meta);
/* One past the last block in use. */
BlockNumber ann_space_end(const AnnMeta *meta);

#endif
