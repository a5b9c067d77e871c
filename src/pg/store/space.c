#include "postgres.h"

#include "storage/lmgr.h"
#include "storage/smgr.h"

#include "pg/store/space.h"

/* A hole is worth an extent if it holds this share of what is wanted. */
#define HOLE_SHARE 8
/* Moving pages splits an extent, and only so small a share is not worth that. */
#define MOVE_SHARE 64

typedef struct Hole {
    BlockNumber start;
    BlockNumber n_pages;
} Hole;

BlockNumber ann_space_used_pages(const AnnMeta *meta)
{
    BlockNumber n_pages = 1;

    for (uint32 i = 0; i < meta->header.n_extents; i++)
        n_pages += meta->extents[i].n_pages;
    return n_pages;
}

BlockNumber ann_space_end(const AnnMeta *meta)
{
    BlockNumber end = ANN_META_BLOCK + 1;

    for (uint32 i = 0; i < meta->header.n_extents; i++)
        end = Max(end, meta->extents[i].start + meta->extents[i].n_pages);
    return end;
}

static int compare_starts(const void *a, const void *b)
{
    BlockNumber first = ((const AnnExtent *)a)->start;
    BlockNumber second = ((const AnnExtent *)b)->start;

    return (first > second) - (first < second);
}

static void sort_extents(const AnnMeta *meta, AnnExtent *sorted)
{
    memcpy(sorted, meta->extents, meta->header.n_extents * sizeof(AnnExtent));
    qsort(sorted, meta->header.n_extents, sizeof(AnnExtent), compare_starts);
}

bool ann_space_has_overlap(const AnnMeta *meta)
{
    AnnExtent sorted[ANN_MAX_EXTENTS];

    sort_extents(meta, sorted);
    for (uint32 i = 1; i < meta->header.n_extents; i++)
        if (sorted[i].start < sorted[i - 1].start + sorted[i - 1].n_pages)
            return true;
    return false;
}

/* The lowest, so that the file's end tends to be free. The last hole has no end. */
static Hole find_hole(const AnnMeta *meta, uint64 least_pages)
{
    AnnExtent sorted[ANN_MAX_EXTENTS];
    BlockNumber start = ANN_META_BLOCK + 1;

    sort_extents(meta, sorted);
    for (uint32 i = 0; i < meta->header.n_extents; i++) {
        if (sorted[i].start >= start + least_pages)
            return (Hole){start, sorted[i].start - start};
        start = Max(start, sorted[i].start + sorted[i].n_pages);
    }
    return (Hole){start, MaxBlockNumber - start};
}

/* As the list fills, extents must get larger and holes be left alone. */
static bool is_crowded(const AnnMeta *meta)
{
    return meta->header.n_extents > ANN_MAX_EXTENTS / 2;
}

static AnnExtent *last_extent(AnnMeta *meta, int part, AnnStream stream, uint64 *n_pages)
{
    AnnExtent *last = nullptr;

    *n_pages = 0;
    for (uint32 i = 0; i < meta->header.n_extents; i++) {
        if (meta->extents[i].part == part && meta->extents[i].stream == stream) {
            last = &meta->extents[i];
            *n_pages += last->n_pages;
        }
    }
    return last;
}

void ann_space_extend_file(Relation index, BlockNumber n_blocks)
{
    if (RelationGetNumberOfBlocks(index) >= n_blocks)
        return;
    LockRelationForExtension(index, ExclusiveLock);

    BlockNumber present = RelationGetNumberOfBlocks(index);

    if (present < n_blocks)
        smgrzeroextend(RelationGetSmgr(index), MAIN_FORKNUM, present,
                       (int)Min(n_blocks - present, INT_MAX), false);
    UnlockRelationForExtension(index, ExclusiveLock);
}

void ann_space_reserve(Relation index, AnnMeta *meta, int part, AnnStream stream, uint64 n_pages,
                       bool will_grow)
{
    uint64 held;

    for (AnnExtent *last = last_extent(meta, part, stream, &held); held < n_pages;
         last = last_extent(meta, part, stream, &held)) {
        uint64 spare = !will_grow ? 0 : is_crowded(meta) ? 4 * held : held / 4;
        uint64 wanted = Max(n_pages - held, spare);
        Hole hole = find_hole(meta, is_crowded(meta) ? wanted : ANN_DIV_CEIL(wanted, HOLE_SHARE));
        bool is_adjacent = last && last->start + last->n_pages == hole.start;

        if (hole.n_pages == 0 || (!is_adjacent && meta->header.n_extents == ANN_MAX_EXTENTS))
            ereport(ERROR,
                    (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                     errmsg("index \"%s\" cannot grow further", RelationGetRelationName(index)),
                     errhint("Call ann_maintain() on it, or REINDEX it.")));
        hole.n_pages = Min(hole.n_pages, wanted);
        ann_space_extend_file(index, hole.start + hole.n_pages);
        if (is_adjacent)
            last->n_pages += hole.n_pages;
        else
            meta->extents[meta->header.n_extents++] =
                (AnnExtent){hole.start, hole.n_pages, part, stream};
    }
}

AnnExtent ann_space_locate(Relation index, const AnnMeta *meta, int part, AnnStream stream,
                           uint64 page)
{
    for (uint32 i = 0; i < meta->header.n_extents; i++) {
        const AnnExtent *extent = &meta->extents[i];

        if (extent->part != part || extent->stream != stream)
            continue;
        if (page < extent->n_pages)
            return (AnnExtent){extent->start + page, extent->n_pages - page, part, stream};
        page -= extent->n_pages;
    }
    ann_report_damage(index, "A part is longer than its pages.");
}

/* Where in its stream an extent starts. */
static uint64 position_of(const AnnMeta *meta, const AnnExtent *extent)
{
    uint64 position = 0;

    for (const AnnExtent *earlier = meta->extents; earlier < extent; earlier++)
        if (earlier->part == extent->part && earlier->stream == extent->stream)
            position += earlier->n_pages;
    return position;
}

void ann_space_trim(AnnMeta *meta)
{
    uint32 n_kept = 0;

    for (uint32 i = 0; i < meta->header.n_extents; i++) {
        AnnExtent *extent = &meta->extents[n_kept];

        *extent = meta->extents[i];

        uint64 bytes = meta->parts[extent->part].summary.bytes[extent->stream];

        extent->n_pages =
            Min(extent->n_pages, ANN_DIV_CEIL(bytes, ANN_PAGE_PAYLOAD) - position_of(meta, extent));
        n_kept += extent->n_pages > 0;
    }
    meta->header.n_extents = n_kept;
}

/* -1 if none ends there. */
static int find_extent_ending(const AnnMeta *meta, BlockNumber end)
{
    for (int i = 0; i < (int)meta->header.n_extents; i++)
        if (meta->extents[i].start + meta->extents[i].n_pages == end)
            return i;
    return -1;
}

bool ann_space_plan_move(const AnnMeta *meta, AnnMove *move)
{
    int found = find_extent_ending(meta, ann_space_end(meta));

    if (found < 0 || is_crowded(meta))
        return false;

    const AnnExtent *last = &meta->extents[found];
    Hole hole = find_hole(meta, ANN_DIV_CEIL(last->n_pages, MOVE_SHARE));
    BlockNumber n_staying = last->n_pages - Min(hole.n_pages, last->n_pages);

    *move = (AnnMove){.part = last->part,
                      .stream = last->stream,
                      .position = position_of(meta, last) + n_staying,
                      .from = last->start + n_staying,
                      .to = hole.start,
                      .n_pages = last->n_pages - n_staying};
    return hole.start < last->start;
}

void ann_space_apply_move(AnnMeta *meta, const AnnMove *move)
{
    int found = find_extent_ending(meta, move->from + move->n_pages);

    if (found < 0)
        elog(ERROR, "no extent ends at block %u", move->from + move->n_pages);

    AnnExtent *extent = &meta->extents[found];

    if (extent->n_pages > move->n_pages) {
        memmove(extent + 1, extent, (meta->header.n_extents++ - found) * sizeof(AnnExtent));
        extent++->n_pages -= move->n_pages;
    }
    extent->start = move->to;
    extent->n_pages = move->n_pages;
}
