#include "postgres.h"

#include "pg/store/page.h"
#include "pg/store/parts.h"
#include "pg/store/space.h"

static void add_pending(Relation index, AnnMeta *meta, const AnnMetaPart *segment)
{
    int part = ann_meta_add_part(index, meta, segment->summary.kind, ANN_PART_PENDING);

    meta->parts[part].summary = segment->summary;
    meta->parts[part].is_full = segment->is_full;
    meta->parts[part].has_unranked = segment->has_unranked;
    ann_space_reserve(index, meta, part, ANN_STREAM_DATA,
                      ANN_DIV_CEIL(segment->summary.bytes[ANN_STREAM_DATA], ANN_PAGE_PAYLOAD),
                      false);
}

void ann_parts_reserve(Relation index, const AnnMetaPart *segment)
{
    AnnMeta meta;

    /* A rehearsal extends the file, which is slow, while the metapage is still free for others. */
    ann_meta_read(index, &meta);
    add_pending(index, &meta, segment);

    Buffer buffer = ann_meta_lock(index, &meta);

    add_pending(index, &meta, segment);
    ann_meta_commit(index, buffer, &meta);
}

void ann_parts_publish(Relation index, const uint64 *replaced_ids, int n_replaced)
{
    AnnMeta meta;
    Buffer buffer = ann_meta_lock(index, &meta);
    int part;

    for (int i = 0; i < n_replaced; i++)
        ann_meta_remove_part(&meta, ann_meta_get_part(index, &meta, replaced_ids[i]));
    while ((part = ann_meta_find_state(&meta, ANN_PART_PENDING)) >= 0)
        meta.parts[part].state = ANN_PART_CLOSED;
    meta.header.version++;
    ann_meta_commit(index, buffer, &meta);
}

void ann_parts_discard_pending(Relation index)
{
    AnnMeta meta;
    Buffer buffer = ann_meta_lock(index, &meta);
    int part;

    while ((part = ann_meta_find_state(&meta, ANN_PART_PENDING)) >= 0)
        ann_meta_remove_part(&meta, part);
    ann_meta_commit(index, buffer, &meta);
}

void ann_parts_close_log(Relation index, AnnMeta *meta)
{
    Buffer buffer = ann_meta_lock(index, meta);
    int log = ann_meta_find_state(meta, ANN_PART_OPEN);

    if (log >= 0)
        meta->parts[log].state = ANN_PART_CLOSED;
    ann_meta_commit(index, buffer, meta);
}
