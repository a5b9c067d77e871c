/* A stream is a run of bytes laid over pages. Each page says whose it is and where it belongs. */
#ifndef ANN_STREAM_H
#define ANN_STREAM_H

#include "pg/store/space.h"

/*
 * Readers hold no lock between pages, and generic WAL raises no recovery conflict. So this returns
 * false if a page has been moved or given up since meta was read, and the caller starts again.
 */
bool ann_stream_read(Relation index, const AnnMeta *meta, int part, AnnStream stream, uint64 offset,
                     void *data, size_t bytes);

/*
 * Adds to a stream of a published part, and commits the caller's locked metapage with the new
 * length and version. That comes last, so a crash leaves all of the bytes or none.
 */
void ann_stream_append(Relation index, Buffer meta_buffer, AnnMeta *meta, int part,
                       AnnStream stream, const void *data, size_t bytes);

/* Fills reserved pages that nobody reads yet. offset is a multiple of ANN_PAGE_PAYLOAD. */
void ann_stream_fill(Relation index, const AnnMeta *meta, int part, AnnStream stream, uint64 offset,
                     const void *data, size_t bytes);

/* Writes the pages of a move at their new place, which the caller has reserved. */
void ann_stream_copy(Relation index, const AnnMeta *meta, const AnnMove *move);

#endif
