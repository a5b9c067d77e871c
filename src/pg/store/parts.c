#include "postgres.h"

#include "pg/store/parts.h"
#include "pg/store/space.h"
#include "pg/store/stream.h"

int ann_parts_reserve(Relation index, const AnnMetaPart *model, AnnMeta *meta)
{
    Buffer buffer = ann_meta_lock(index, meta);
    int part = ann_meta_add_part(index, meta, model->summary.kind, ANN_PART_PENDING);

    meta->parts[part].is_full = model->is_full;
    meta->parts[part].summary.n_entries = model->summary.n_entries;
    for (AnnStream stream = 0; stream < ANN_N_STREAMS; stream++) {
        uint64 bytes = model->summary.bytes[stream];

        meta->parts[part].summary.bytes[stream] = bytes;
        ann_space_reserve(index, meta, part, stream, ANN_DIV_CEIL(bytes, ANN_PAGE_PAYLOAD), false);
    }
    ann_meta_commit(index, buffer, meta);
    return part;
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

void ann_parts_close_log(Relation index)
{
    AnnMeta meta;
    Buffer buffer = ann_meta_lock(index, &meta);
    int log = ann_meta_find_state(&meta, ANN_PART_OPEN);

    if (log >= 0)
        meta.parts[log].state = ANN_PART_CLOSED;
    ann_meta_commit(index, buffer, &meta);
}

int ann_parts_count_closed_logs(const AnnMeta *meta)
{
    int count = 0;

    for (uint32 i = 0; i < meta->header.n_parts; i++)
        count +=
            meta->parts[i].summary.kind == ANN_PART_LOG && meta->parts[i].state == ANN_PART_CLOSED;
    return count;
}
