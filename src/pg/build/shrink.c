#include "postgres.h"

#include "catalog/storage.h"
#include "commands/vacuum.h"
#include "storage/lmgr.h"

#include "pg/build/shrink.h"
#include "pg/interrupts.h"
#include "pg/store/parts.h"
#include "pg/store/space.h"
#include "pg/store/stream.h"

#define COPY_BYTES (16 * ANN_PAGE_PAYLOAD)
#define MIN_WASTED_PAGES 16
#define LOCK_TRIES 50
#define LOCK_PAUSE_MS 10

static bool is_wasteful(const AnnMeta *meta, BlockNumber n_blocks)
{
    uint64 used = ann_space_used_pages(meta);

    return n_blocks > used + used / 5 + MIN_WASTED_PAGES;
}

/* The part at the end of the file, if the holes before it could hold it, or else -1. */
static int find_movable_part(const AnnMeta *meta)
{
    BlockNumber end = ann_space_end(meta);
    int part = -1;
    uint64 n_pages = 0;

    for (uint32 i = 0; i < meta->header.n_extents; i++)
        if (meta->extents[i].start + meta->extents[i].n_pages == end)
            part = meta->extents[i].part;
    if (part < 0 || !is_wasteful(meta, end) ||
        (meta->parts[part].state == ANN_PART_OPEN && ann_parts_count_closed_logs(meta) > 0))
        return -1;
    for (AnnStream stream = 0; stream < ANN_N_STREAMS; stream++)
        n_pages += ANN_DIV_CEIL(meta->parts[part].summary.bytes[stream], ANN_PAGE_PAYLOAD);
    return n_pages <= end - ann_space_used_pages(meta) ? part : -1;
}

/* The copy has a new id, which is how readers of the old pages know to start again. */
static void move_part(Relation index, uint64 id)
{
    AnnMeta meta;
    char *bytes = palloc(COPY_BYTES);

    ann_meta_read(index, &meta);

    int from = ann_meta_get_part(index, &meta, id);
    AnnMetaPart model = meta.parts[from];
    int to = ann_parts_reserve(index, &model, &meta);

    for (AnnStream stream = 0; stream < ANN_N_STREAMS; stream++) {
        for (uint64 offset = 0; offset < model.summary.bytes[stream]; offset += COPY_BYTES) {
            size_t count = Min(model.summary.bytes[stream] - offset, COPY_BYTES);

            if (!ann_stream_read(index, &meta, from, stream, offset, bytes, count))
                elog(ERROR, "a part of index \"%s\" went while it was being moved",
                     RelationGetRelationName(index));
            ann_stream_fill(index, &meta, to, stream, offset, bytes, count);
        }
    }
    ann_parts_publish(index, &id, 1);
    pfree(bytes);
}

static void move_parts_down(Relation index)
{
    AnnMeta meta;
    int part;

    ann_meta_read(index, &meta);
    for (uint32 moves = meta.header.n_parts; moves > 0 && (part = find_movable_part(&meta)) >= 0;
         moves--) {
        if (meta.parts[part].state == ANN_PART_OPEN)
            ann_parts_close_log(index);
        move_part(index, meta.parts[part].summary.id);
        ann_meta_read(index, &meta);
    }
}

static bool can_truncate(Relation index, const AnnMeta *meta)
{
    BlockNumber n_blocks = RelationGetNumberOfBlocks(index);

    return is_wasteful(meta, n_blocks) && n_blocks > ann_space_end(meta) + MIN_WASTED_PAGES;
}

/* Like VACUUM's, this never queues for its lock, so it never holds up a query for long. */
static bool truncate_file(Relation index)
{
    AnnMeta meta;

    ann_meta_read(index, &meta);
    if (!can_truncate(index, &meta))
        return true;
    for (int tries = 0; !ConditionalLockRelation(index, AccessExclusiveLock); tries++) {
        if (tries == LOCK_TRIES)
            return false;
        ann_pause_ms(LOCK_PAUSE_MS);
    }
    ann_meta_read(index, &meta);
    if (ann_space_end(&meta) < RelationGetNumberOfBlocks(index))
        RelationTruncate(index, ann_space_end(&meta));
    UnlockRelation(index, AccessExclusiveLock);
    return true;
}

/* Truncating takes a lock that can cancel queries on standbys, so it follows VACUUM's switch. */
static bool may_truncate(Relation table)
{
    const StdRdOptions *options = (const StdRdOptions *)table->rd_options;

#if PG_VERSION_NUM >= 180000
    return options && options->vacuum_truncate_set ? options->vacuum_truncate : vacuum_truncate;
#else
    return !options || options->vacuum_truncate;
#endif
}

bool ann_shrink_is_due(Relation table, Relation index, const AnnMeta *meta)
{
    return may_truncate(table) && (find_movable_part(meta) >= 0 || can_truncate(index, meta));
}

bool ann_shrink(Relation table, Relation index)
{
    if (!may_truncate(table))
        return true;
    move_parts_down(index);
    return truncate_file(index);
}
