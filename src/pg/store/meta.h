/*
 * The metapage: an index's parts, and the extents of pages that hold each part's two streams. A
 * page in no extent is free, so no crash can leak one.
 */
#ifndef ANN_META_H
#define ANN_META_H

#include "pg/store/page.h"
#include "pg/store/record.h"
#include "protocol/message.h"

#define ANN_META_BLOCK 0
#define ANN_MAX_EXTENTS 240

typedef struct AnnMetaHeader {
    uint32 magic;
    uint32 format_version;
    uint64 uid;
    uint64 version; /* rises with each change that a search could notice */
    uint16 metric;
    uint16 width; /* 0 until the first vector, if the column does not declare it */
    uint32 dims;  /* the floats in a row of that width */
    uint32 n_parts;
    uint32 n_extents;
} AnnMetaHeader;

typedef enum AnnPartState {
    ANN_PART_PENDING = 1, /* being written; only its writer reads it */
    ANN_PART_CLOSED = 2,  /* gains only tombstones */
    ANN_PART_OPEN = 3,    /* the log that takes inserts */
} AnnPartState;

typedef struct AnnMetaPart {
    AnnPartSummary summary;
    uint32 state;        /* AnnPartState */
    uint16 is_full;      /* a segment as large as the engine's memory let it be */
    uint16 has_unranked; /* some entry, live or not, is wild or blank */
} AnnMetaPart;

/* A stream's pages are those of its extents, in the order listed. */
typedef struct AnnExtent {
    BlockNumber start;
    BlockNumber n_pages;
    uint16 part;   /* position in parts */
    uint16 stream; /* AnnStream */
} AnnExtent;

/* In the page, the arrays are only as long as they need to be. */
typedef struct AnnMeta {
    AnnMetaHeader header;
    AnnMetaPart parts[ANN_MAX_PARTS];
    AnnExtent extents[ANN_MAX_EXTENTS];
} AnnMeta;

/* Writes an empty index's metapage, over any that is there. */
void ann_meta_create(Relation index, ForkNumber fork);
AnnMetaHeader ann_meta_read_header(Relation index);
void ann_meta_read(Relation index, AnnMeta *meta);

/* Reads for a change. The buffer stays exclusively locked. */
Buffer ann_meta_lock(Relation index, AnnMeta *meta);
/* Adds the changed metapage to a WAL record. */
void ann_meta_stage(AnnRecord *record, Buffer buffer, const AnnMeta *meta);
/* Writes the change in a record of its own, and releases the buffer. */
void ann_meta_commit(Relation index, Buffer buffer, const AnnMeta *meta);

/* These return a position in parts; finding gives -1 for none. */
int ann_meta_find_part(const AnnMeta *meta, uint64 id);
int ann_meta_get_part(Relation index, const AnnMeta *meta, uint64 id);
int ann_meta_find_state(const AnnMeta *meta, AnnPartState state);
int ann_meta_add_part(Relation index, AnnMeta *meta, AnnPartKind kind, AnnPartState state);
/* Later parts move down by one. */
void ann_meta_remove_part(AnnMeta *meta, int part);

/* Raises an error unless vectors of this width belong here. The first one settles that. */
void ann_meta_require_width(Relation index, uint32 width);
AnnIndexKey ann_meta_key(Relation index, const AnnMetaHeader *header);
uint64 ann_random_id(void);

#endif
