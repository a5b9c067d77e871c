/* Copies a segment from the engine into pages, in several processes if it is large. */
#ifndef ANN_WRITER_H
#define ANN_WRITER_H

#include "storage/dsm.h"
#include "storage/shm_toc.h"

#include "pg/link/link.h"

typedef struct AnnNewSegment {
    uint64 part_id;
    uint64 bytes;
    bool is_full;
} AnnNewSegment;

/* Leaves it as a pending part. Returns false if the engine stopped. */
bool ann_write_segment(Relation index, AnnLink *link, const AnnNewSegment *segment,
                       int max_workers);

extern PGDLLEXPORT void ann_writer_main(dsm_segment *memory, shm_toc *contents);

#endif
