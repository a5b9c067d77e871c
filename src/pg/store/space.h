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
/* The block that holds a stream's nth page. */
BlockNumber ann_space_locate(Relation index, const AnnMeta *meta, int part, AnnStream stream,
                             uint64 page);
/* Zero pages are not logged, so after recovery a reserved block may lie past the end of the file.
 */
void ann_space_extend_file(Relation index, BlockNumber n_blocks);

bool ann_space_has_overlap(const AnnMeta *meta);
BlockNumber ann_space_used_pages(const AnnMeta *meta);
/* One past the last block in use. */
BlockNumber ann_space_end(const AnnMeta *meta);

#endif
