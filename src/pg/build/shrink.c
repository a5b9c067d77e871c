#include "postgres.h"

#include "catalog/storage.h"
#include "commands/vacuum.h"
#include "storage/lmgr.h"

#include "pg/build/shrink.h"
#include "pg/interrupts.h"
#include "pg/store/stream.h"

#define MIN_WASTED_PAGES 16
#define LOCK_TRIES 50
#define LOCK_PAUSE_MS 10

static bool is_wasteful(const AnnMeta *meta, BlockNumber n_blocks)
{
    uint64 used = ann_space_used_pages(meta);

    return n_blocks > used + used / 5 + MIN_WASTED_PAGES;
}

static bool needs_compacting(const AnnMeta *meta)
{
    AnnMeta trimmed = *meta;
    AnnMove move;

    ann_space_trim(&trimmed);
    return is_wasteful(&trimmed, ann_space_end(meta)) &&
           (ann_space_end(&trimmed) < ann_space_end(meta) || ann_space_plan_move(&trimmed, &move));
}

/* A pending part keeps inserts out of the hole, and a crash leaves it for the next maintainer. */
static bool begin_move(Relation index, AnnMeta *meta, AnnMove *move)
{
    Buffer buffer = ann_meta_lock(index, meta);

    ann_space_trim(meta);

    bool has_move = ann_space_plan_move(meta, move);

    if (has_move)
        meta->extents[meta->header.n_extents++] = (AnnExtent){
            move->to, move->n_pages, ann_meta_add_part(index, meta, ANN_PART_LOG, ANN_PART_PENDING),
            ANN_STREAM_DATA};
    ann_meta_commit(index, buffer, meta);
    return has_move;
}

/* Gives up if an insert has added to the stream meanwhile. */
static bool end_move(Relation index, const AnnMeta *before, const AnnMove *move)
{
    AnnMeta meta;
    Buffer buffer = ann_meta_lock(index, &meta);
    bool is_copied = meta.parts[move->part].summary.bytes[move->stream] ==
                     before->parts[move->part].summary.bytes[move->stream];

    ann_meta_remove_part(&meta, ann_meta_find_state(&meta, ANN_PART_PENDING));
    if (is_copied)
        ann_space_apply_move(&meta, move);
    ann_meta_commit(index, buffer, &meta);
    return is_copied;
}

/* Fills holes from the end of the file. Parts keep their ids, so the engine notices nothing. */
static bool compact(Relation index)
{
    AnnMeta meta;
    AnnMove move;

    ann_meta_read(index, &meta);
    if (!needs_compacting(&meta))
        return true;
    for (int n_moves = 0; n_moves < ANN_MAX_EXTENTS && begin_move(index, &meta, &move); n_moves++) {
        ann_stream_copy(index, &meta, &move);
        if (!end_move(index, &meta, &move))
            return false;
    }
    return true;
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
    return may_truncate(table) && (needs_compacting(meta) || can_truncate(index, meta));
}

bool ann_shrink(Relation table, Relation index)
{
    if (!may_truncate(table))
        return true;

    bool is_compact = compact(index);

    return truncate_file(index) && is_compact;
}
