/*
 * Appending to a log, which is a flat part with room to grow. New entries are written beyond the
 * counts that searches go by, and the counts move only once nothing can fail.
 *
 * The frame is centred on the first rows and keeps a scale of 1, which any later row fits.
 */
#include <stdlib.h>
#include <string.h>

#include "device/formulas.h"
#include "engine/part_state.h"
#include "engine/support/scope.h"

#define STAGE_BYTES ((size_t)16 << 20)

typedef struct Entries {
    const char *next;
    const char *end;
} Entries;

typedef struct Counts {
    size_t entries;
    size_t ranked;
    size_t wild;
} Counts;

/* Steps over one entry, which may be unaligned. False at the end, or where the bytes are wrong. */
static bool read_entry(Entries *entries, uint32_t dims, AnnEntry *entry)
{
    size_t left = (size_t)(entries->end - entries->next);

    if (left < sizeof(*entry))
        return false;
    memcpy(entry, entries->next, sizeof(*entry));
    if (entry->row_class > ANN_ROW_BLANK || left < ann_entry_bytes(entry, dims))
        return false;
    entries->next += ann_entry_bytes(entry, dims);
    return true;
}

static AnnStatus count_totals(AnnQueue *queue, const AnnPart *part, Entries entries, Counts *totals)
{
    AnnEntry entry;

    *totals = (Counts){part->n_entries, part->n_ranked, part->n_wild};
    while (read_entry(&entries, part->frame.dims, &entry)) {
        totals->entries++;
        totals->ranked += entry.row_class == ANN_ROW_RANKED;
        totals->wild += entry.row_class == ANN_ROW_WILD;
    }
    if (entries.next != entries.end)
        return ann_fail(&queue->error, ANN_CORRUPT, "log entry %zu is malformed", totals->entries);
    if (totals->entries >= ANN_NO_ROW)
        return ann_fail(&queue->error, ANN_NO_MEMORY, "a log has too many entries");
    return queue->error.status;
}

static size_t grown_capacity(size_t capacity, size_t needed)
{
    return ANN_MAX(needed, capacity + capacity / 2 + 16);
}

/* These two return whichever block is valid afterwards. */
static void *reserve_host(AnnQueue *queue, void *block, size_t *capacity, size_t needed,
                          size_t item_bytes)
{
    if (needed <= *capacity)
        return block;

    size_t grown = grown_capacity(*capacity, needed);
    void *moved = ann_host_resize(queue, block, grown * item_bytes);

    if (!moved)
        return block;
    *capacity = grown;
    return moved;
}

static void *grow_device(AnnQueue *queue, void *block, size_t kept, size_t capacity,
                         size_t item_bytes)
{
    const AnnDevice *device = queue->device;
    void *moved = block ? device->resize(queue, block, kept * item_bytes, capacity * item_bytes)
                        : device->alloc(queue, capacity * item_bytes);

    return moved ? moved : block;
}

static void reserve_rows(AnnQueue *queue, AnnPart *part, size_t needed)
{
    AnnFlat *flat = &part->flat;
    size_t capacity = part->log.row_capacity;

    if (needed <= capacity)
        return;
    if (!part->frame.centre)
        part->frame.centre = ann_host_resize(queue, nullptr, sizeof(float) * flat->dims);
    part->tids = reserve_host(queue, part->tids, &capacity, needed, sizeof(AnnTid));
    flat->codes = grow_device(queue, flat->codes, flat->n_rows, capacity, ann_flat_row_bytes(flat));
    flat->terms = grow_device(queue, flat->terms, flat->n_rows, capacity, sizeof(AnnFlatTerms));
    if (part->tombstones.n_words > 0)
        ann_tombstones_cover(queue, &part->tombstones, capacity);
    if (!queue->error.status)
        part->log.row_capacity = capacity;
}

static AnnStatus reserve(AnnQueue *queue, AnnPart *part, Counts totals)
{
    part->log.places = reserve_host(queue, part->log.places, &part->log.entry_capacity,
                                    totals.entries, sizeof(AnnPlace));
    part->wild =
        reserve_host(queue, part->wild, &part->log.wild_capacity, totals.wild, sizeof(AnnWildRow));
    reserve_rows(queue, part, totals.ranked);
    return queue->error.status;
}

static void take_rows(Entries *entries, uint32_t dims, float *to, size_t n_rows)
{
    size_t row_bytes = sizeof(float) * dims;
    AnnEntry entry;

    for (size_t r = 0; r < n_rows && read_entry(entries, dims, &entry);)
        if (entry.row_class == ANN_ROW_RANKED)
            memcpy(to + r++ * dims, entries->next - row_bytes, row_bytes);
}

static void pack_rows(AnnQueue *queue, AnnPart *part, Entries entries, size_t total)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t dims = part->frame.dims;
    size_t row_bytes = sizeof(float) * dims;
    size_t step = ANN_MIN(total - part->n_ranked, STAGE_BYTES / ANN_MAX(row_bytes, 1));
    float *staged = ann_scope_host(&scope, step * row_bytes);
    float *rows = ann_scope_device(&scope, step * row_bytes);
    AnnFlat grown = part->flat;

    grown.n_rows = (uint32_t)total;
    for (size_t first = part->n_ranked; first < total && !queue->error.status; first += step) {
        size_t count = ANN_MIN(step, total - first);

        take_rows(&entries, dims, staged, count);
        if (first == 0)
            ann_frame_centre(&part->frame, staged, count);
        for (size_t r = 0; r < count; r++)
            ann_frame_row(&part->frame, staged + r * dims, staged + r * dims);
        queue->device->upload(queue, rows, staged, count * row_bytes);
        ann_frame_pack(queue, &part->frame, &grown, (uint32_t)first, rows, (uint32_t)count);
    }
}

static void publish(AnnPart *part, Entries entries)
{
    AnnEntry entry;

    while (read_entry(&entries, part->frame.dims, &entry)) {
        AnnPlace place = {.row_class = entry.row_class};

        if (entry.row_class == ANN_ROW_RANKED) {
            place.number = part->n_ranked++;
            part->tids[place.number] = entry.tid;
        } else if (entry.row_class == ANN_ROW_WILD) {
            place.number = part->n_wild++;
            part->wild[place.number] = (AnnWildRow){.tid = entry.tid};
        }
        part->log.places[part->n_entries++] = place;
    }
    part->flat.n_rows = part->n_ranked;
    free(atomic_exchange(&part->address_book, nullptr));
}

AnnStatus ann_part_append(AnnQueue *queue, AnnPart *part, const void *entries, size_t bytes)
{
    if (part->kind != ANN_PART_LOG)
        return ann_fail(&queue->error, ANN_INVALID, "only a log can be appended to");
    if (bytes == 0)
        return queue->error.status;

    Entries all = {entries, (const char *)entries + bytes};
    Counts totals;

    if (count_totals(queue, part, all, &totals) || reserve(queue, part, totals))
        return queue->error.status;
    if (totals.ranked > part->n_ranked)
        pack_rows(queue, part, all, totals.ranked);
    if (queue->device->finish(queue))
        return queue->error.status;
    publish(part, all);
    return ANN_OK;
}
