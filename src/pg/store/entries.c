#include "postgres.h"

#include "utils/memutils.h"

#include "pg/store/entries.h"
#include "pg/store/stream.h"
#include "protocol/segment.h"

/* Holds the widest log entry. */
#define WINDOW_BYTES ((size_t)128 << 10)
#define MAX_LOG_ENTRIES ((uint32)1 << 30)

/* Reads a stream from start to end in large pieces. */
typedef struct Cursor {
    Relation index;
    const AnnMeta *meta;
    int part;
    AnnStream stream;
    uint64 offset; /* of the first byte that is not in the window yet */
    size_t next;
    size_t end;
    char window[WINDOW_BYTES];
} Cursor;

typedef struct Walk {
    const AnnPartSummary *summary;
    AnnEntryVisitor *visit;
    void *context;
    bool skips_ranked;
    uint8 *dead;
    Cursor cursor;
} Walk;

static void seek(Cursor *cursor, AnnStream stream, uint64 offset)
{
    cursor->stream = stream;
    cursor->offset = Min(offset, cursor->meta->parts[cursor->part].summary.bytes[stream]);
    cursor->next = cursor->end = 0;
}

/* The result lasts until the next call. NULL if a page has gone. */
static const void *take(Cursor *cursor, size_t bytes)
{
    size_t kept = cursor->end - cursor->next;

    if (kept < bytes) {
        uint64 length = cursor->meta->parts[cursor->part].summary.bytes[cursor->stream];
        size_t added = Min(WINDOW_BYTES - kept, length - cursor->offset);

        if (kept + added < bytes)
            ann_report_damage(cursor->index, "A part ends before its last entry.");
        memmove(cursor->window, cursor->window + cursor->next, kept);
        if (!ann_stream_read(cursor->index, cursor->meta, cursor->part, cursor->stream,
                             cursor->offset, cursor->window + kept, added))
            return nullptr;
        cursor->offset += added;
        cursor->next = 0;
        cursor->end = kept + added;
    }
    cursor->next += bytes;
    return cursor->window + cursor->next - bytes;
}

static bool is_dead(const Walk *walk, uint32 number)
{
    return walk->dead[number / 8] >> number % 8 & 1;
}

static bool read_tombstones(Walk *walk)
{
    seek(&walk->cursor, ANN_STREAM_TOMBSTONES, 0);
    for (uint64 i = 0; i < walk->summary->bytes[ANN_STREAM_TOMBSTONES] / sizeof(uint32); i++) {
        const uint32 *number = take(&walk->cursor, sizeof(uint32));

        if (!number)
            return false;
        if (*number >= walk->summary->n_entries || is_dead(walk, *number))
            ann_report_damage(walk->cursor.index, "A tombstone names no live entry.");
        walk->dead[*number / 8] |= 1 << *number % 8;
    }
    return true;
}

static void visit_if_live(const Walk *walk, uint32 number, const AnnEntry *entry,
                          const float *vector)
{
    if (entry->tid.offset == InvalidOffsetNumber || entry->row_class > ANN_ROW_BLANK)
        ann_report_damage(walk->cursor.index, "An entry is malformed.");
    if (!is_dead(walk, number) && !(walk->skips_ranked && entry->row_class == ANN_ROW_RANKED))
        walk->visit(walk->context, number, entry, vector);
}

static bool walk_log(Walk *walk)
{
    for (uint32 number = 0; number < walk->summary->n_entries; number++) {
        const AnnEntry *stored = take(&walk->cursor, sizeof(AnnEntry));
        const float *vector = nullptr;

        if (!stored)
            return false;

        AnnEntry entry = *stored;

        if (entry.row_class == ANN_ROW_RANKED &&
            !(vector = take(&walk->cursor, walk->cursor.meta->header.dims * sizeof(float))))
            return false;
        visit_if_live(walk, number, &entry, vector);
    }
    return true;
}

static bool walk_segment(Walk *walk)
{
    const AnnSegmentHeader *stored = take(&walk->cursor, sizeof(AnnSegmentHeader));

    if (!stored)
        return false;

    AnnSegmentHeader header = *stored;
    uint64 n_searched = (uint64)header.n_ranked + header.n_wild;

    if (header.magic != ANN_SEGMENT_MAGIC ||
        n_searched + header.n_blank != walk->summary->n_entries)
        ann_report_damage(walk->cursor.index, "A segment's header is inconsistent.");

    uint32 first = walk->skips_ranked ? header.n_ranked : 0;

    if (first > 0)
        seek(&walk->cursor, ANN_STREAM_DATA, sizeof(header) + first * sizeof(AnnTid));
    for (uint32 number = first; number < walk->summary->n_entries; number++) {
        const AnnTid *tid = take(&walk->cursor, sizeof(AnnTid));

        if (!tid)
            return false;

        AnnEntry entry = {*tid, number < header.n_ranked ? ANN_ROW_RANKED
                                : number < n_searched    ? ANN_ROW_WILD
                                                         : ANN_ROW_BLANK};

        visit_if_live(walk, number, &entry, nullptr);
    }
    return true;
}

static bool visit_part(Relation index, const AnnMeta *meta, int part, bool skips_ranked,
                       AnnEntryVisitor *visit, void *context)
{
    Walk *walk = palloc(sizeof(*walk));

    walk->summary = &meta->parts[part].summary;
    walk->visit = visit;
    walk->context = context;
    walk->skips_ranked = skips_ranked;
    walk->dead = palloc0(walk->summary->n_entries / 8 + 1);
    walk->cursor.index = index;
    walk->cursor.meta = meta;
    walk->cursor.part = part;

    bool is_whole = read_tombstones(walk);

    seek(&walk->cursor, ANN_STREAM_DATA, 0);
    if (is_whole)
        is_whole = walk->summary->kind == ANN_PART_LOG ? walk_log(walk) : walk_segment(walk);
    pfree(walk->dead);
    pfree(walk);
    return is_whole;
}

bool ann_entries_visit_all(Relation index, const AnnMeta *meta, AnnEntryVisitor *visit,
                           void *context)
{
    for (int part = 0; part < (int)meta->header.n_parts; part++)
        if (meta->parts[part].state != ANN_PART_PENDING &&
            !visit_part(index, meta, part, false, visit, context))
            return false;
    return true;
}

bool ann_entries_visit_unranked(Relation index, const AnnMeta *meta, AnnEntryVisitor *visit,
                                void *context)
{
    for (int part = 0; part < (int)meta->header.n_parts; part++)
        if (meta->parts[part].state != ANN_PART_PENDING && meta->parts[part].has_unranked &&
            !visit_part(index, meta, part, true, visit, context))
            return false;
    return true;
}

void ann_entries_visit_locked(Relation index, const AnnMeta *meta, int part, AnnEntryVisitor *visit,
                              void *context)
{
    if (!visit_part(index, meta, part, false, visit, context))
        elog(ERROR, "index \"%s\" lost a part while it was locked", RelationGetRelationName(index));
}

void ann_entries_append(Relation index, const AnnEntry *entry, size_t bytes, AnnMeta *meta)
{
    Buffer buffer = ann_meta_lock(index, meta);
    int log = ann_meta_find_state(meta, ANN_PART_OPEN);

    if (log >= 0 && meta->parts[log].summary.n_entries >= MAX_LOG_ENTRIES) {
        meta->parts[log].state = ANN_PART_CLOSED;
        log = -1;
    }
    if (log < 0)
        log = ann_meta_add_part(index, meta, ANN_PART_LOG, ANN_PART_OPEN);
    meta->parts[log].summary.n_entries++;
    meta->parts[log].has_unranked |= entry->row_class != ANN_ROW_RANKED;
    ann_stream_append(index, buffer, meta, log, ANN_STREAM_DATA, entry, bytes);
}

void ann_entries_bury(Relation index, uint64 part_id, const uint32 *numbers, size_t n_numbers)
{
    AnnMeta meta;
    Buffer buffer = ann_meta_lock(index, &meta);
    int part = ann_meta_get_part(index, &meta, part_id);

    ann_stream_append(index, buffer, &meta, part, ANN_STREAM_TOMBSTONES, numbers,
                      n_numbers * sizeof(uint32));
}
