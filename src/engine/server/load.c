#include "engine/server/load.h"

#include <stdlib.h>
#include <string.h>

#include "engine/server/built.h"

/* What a part needs beside its stored bytes: host tables, a frame, alignment. */
#define PART_OVERHEAD_BYTES ((size_t)64 << 10)

/*
 * New parts stay private until the commit. Parts that are already resident grow in place: an entry
 * or a tombstone that arrives ahead of its version does no harm.
 */
struct AnnLoad {
    AnnResident *resident;
    AnnManifest wanted;
    AnnResidentPart *parts[ANN_MAX_PARTS]; /* into the resident's parts, or into fresh */
    AnnResidentPart fresh[ANN_MAX_PARTS];
    char *incomplete[ANN_MAX_PARTS]; /* device memory of a segment that is still arriving */
    void *built[ANN_MAX_PARTS];      /* likewise, of one that a build left on the primary device */
};

/* A log's floats shrink to halves, but it keeps room to double, so both kinds cost their size. */
static size_t part_cost(const AnnPartSummary *part)
{
    return part->bytes[ANN_STREAM_DATA] + (size_t)part->n_entries * 32 + PART_OVERHEAD_BYTES;
}

static size_t manifest_cost(const AnnManifest *manifest)
{
    size_t bytes = 0;

    for (uint32_t i = 0; i < manifest->n_parts; i++)
        bytes += part_cost(&manifest->parts[i]);
    return bytes;
}

static void match_parts(AnnLoad *load)
{
    AnnResident *resident = load->resident;

    for (uint32_t i = 0; i < load->wanted.n_parts; i++) {
        const AnnPartSummary *wanted = &load->wanted.parts[i];

        load->fresh[i] = (AnnResidentPart){.held = {.id = wanted->id, .kind = wanted->kind}};
        load->parts[i] = &load->fresh[i];
        for (uint32_t j = 0; j < resident->n_parts; j++)
            if (resident->parts[j].held.id == wanted->id)
                load->parts[i] = &resident->parts[j];
    }
}

static size_t extra_cost(const AnnLoad *load, uint32_t i)
{
    size_t cost = part_cost(&load->wanted.parts[i]);

    return cost - ANN_MIN(cost, load->parts[i]->charged_bytes);
}

static AnnStatus charge_parts(AnnLoad *load, AnnError *error)
{
    AnnResident *resident = load->resident;
    size_t bytes = 0;

    match_parts(load);
    for (uint32_t i = 0; i < load->wanted.n_parts; i++)
        bytes += extra_cost(load, i);
    if (ann_residency_charge(resident->pool, bytes, error) != ANN_OK)
        return ANN_NO_MEMORY;
    pthread_rwlock_wrlock(&resident->lock);
    for (uint32_t i = 0; i < load->wanted.n_parts; i++)
        load->parts[i]->charged_bytes += extra_cost(load, i);
    pthread_rwlock_unlock(&resident->lock);
    return ANN_OK;
}

static AnnStatus start_afresh(AnnLoad *load, AnnPool *pool, AnnError *error)
{
    AnnResident *resident = load->resident;

    ann_resident_unload(resident);
    pthread_rwlock_wrlock(&resident->lock);
    resident->pool = pool;
    pthread_rwlock_unlock(&resident->lock);
    return charge_parts(load, error);
}

/* Tries to grow in place, then to start again without the old parts, then to use the host. */
static AnnStatus find_room(AnnLoad *load, AnnError *error)
{
    AnnPool *primary = ann_pool_primary();
    AnnPool *pool = load->resident->pool;
    size_t cost = manifest_cost(&load->wanted);
    AnnError first = {};

    if (load->resident->version > 0 && cost <= pool->limit_bytes &&
        charge_parts(load, &first) == ANN_OK)
        return ANN_OK;
    if (primary != ann_pool_host() && start_afresh(load, primary, &first) == ANN_OK)
        return ANN_OK;
    return start_afresh(load, ann_pool_host(), error);
}

/* Before finding room, so that these segments are not charged twice. */
static void take_built(AnnLoad *load)
{
    for (uint32_t i = 0; i < load->wanted.n_parts; i++) {
        const AnnPartSummary *part = &load->wanted.parts[i];

        if (part->kind != ANN_PART_LOG)
            load->built[i] = ann_built_take(part->id, part->bytes[ANN_STREAM_DATA]);
    }
}

static bool open_segment(AnnLoad *load, AnnQueue *queue, uint32_t i, void *data)
{
    AnnSegmentBytes segment = {data, load->wanted.parts[i].bytes[ANN_STREAM_DATA]};

    return ann_part_open_segment(queue, segment, load->wanted.metric, load->wanted.dims,
                                 &load->parts[i]->part) == ANN_OK;
}

static AnnStatus open_built(AnnLoad *load, AnnError *error)
{
    AnnPool *pool = load->resident->pool;

    for (uint32_t i = 0; i < load->wanted.n_parts && pool == ann_pool_primary(); i++) {
        if (!load->built[i] || load->parts[i] != &load->fresh[i])
            continue;

        AnnQueue *queue = ann_pool_borrow_queue(pool);

        if (open_segment(load, queue, i, load->built[i])) {
            load->built[i] = nullptr;
            load->fresh[i].held.bytes[ANN_STREAM_DATA] =
                load->wanted.parts[i].bytes[ANN_STREAM_DATA];
        }
        ann_pool_return_queue(pool, queue, error);
    }
    return error->status;
}

AnnLoad *ann_load_begin(AnnManifest *manifest, AnnError *error)
{
    if (manifest->n_parts > ANN_MAX_PARTS || manifest->dims == 0 || manifest->dims > ANN_MAX_DIMS) {
        ann_fail(error, ANN_CORRUPT, "the list of parts is damaged");
        return nullptr;
    }

    AnnLoad *load = calloc(1, sizeof(*load));

    if (!load || !(load->resident = ann_resident_get_or_add(manifest))) {
        free(load);
        ann_fail(error, ANN_NO_MEMORY, "out of host memory");
        return nullptr;
    }
    load->wanted = *manifest;
    pthread_mutex_lock(&load->resident->load_lock);

    bool is_needed = load->resident->version < manifest->version;

    if (is_needed)
        take_built(load);
    if (!is_needed || find_room(load, error) != ANN_OK || open_built(load, error) != ANN_OK) {
        ann_load_close(load);
        return nullptr;
    }
    for (uint32_t i = 0; i < load->wanted.n_parts; i++)
        memcpy(manifest->parts[i].bytes, load->parts[i]->held.bytes, sizeof(uint64_t[2]));
    return load;
}

static size_t take_segment(AnnLoad *load, AnnQueue *queue, uint32_t i, const void *data,
                           size_t bytes)
{
    size_t offset = load->parts[i]->held.bytes[ANN_STREAM_DATA];
    size_t size = load->wanted.parts[i].bytes[ANN_STREAM_DATA];

    if (!load->incomplete[i] && !(load->incomplete[i] = queue->device->alloc(queue, size)))
        return 0;
    queue->device->upload(queue, load->incomplete[i] + offset, data, bytes);
    if (offset + bytes == size && open_segment(load, queue, i, load->incomplete[i]))
        load->incomplete[i] = nullptr;
    return bytes;
}

static size_t whole_entries(const char *data, size_t bytes, uint32_t dims)
{
    size_t end = 0;

    while (end + sizeof(AnnEntry) <= bytes) {
        size_t next = end + ann_entry_bytes((const AnnEntry *)(data + end), dims);

        if (next > bytes)
            break;
        end = next;
    }
    return end;
}

static size_t take_log(const AnnLoad *load, AnnQueue *queue, AnnResidentPart *part,
                       const void *data, size_t bytes)
{
    size_t taken = whole_entries(data, bytes, load->wanted.dims);

    if (taken == 0)
        ann_fail(&queue->error, ANN_CORRUPT, "the log ends inside an entry");
    else if (part->part || ann_part_open_log(queue, load->wanted.metric, load->wanted.dims,
                                             &part->part) == ANN_OK)
        ann_part_append(queue, part->part, data, taken);
    return taken;
}

static size_t take(AnnLoad *load, AnnQueue *queue, uint32_t i, AnnStream stream, const void *data,
                   size_t bytes)
{
    AnnResidentPart *part = load->parts[i];

    if (stream == ANN_STREAM_DATA)
        return part->held.kind == ANN_PART_LOG ? take_log(load, queue, part, data, bytes)
                                               : take_segment(load, queue, i, data, bytes);
    if (!part->part || bytes % sizeof(uint32_t) != 0)
        ann_fail(&queue->error, ANN_CORRUPT, "the tombstones are damaged");
    else
        ann_part_bury(queue, part->part, data, bytes / sizeof(uint32_t));
    return bytes;
}

size_t ann_load_data(AnnLoad *load, uint32_t part, AnnStream stream, const void *data, size_t bytes,
                     AnnError *error)
{
    AnnResident *resident = load->resident;

    if (part >= load->wanted.n_parts || stream >= ANN_N_STREAMS || bytes == 0 ||
        load->parts[part]->held.bytes[stream] + bytes > load->wanted.parts[part].bytes[stream]) {
        ann_fail(error, ANN_INVALID, "data beyond the end of a part");
        return 0;
    }

    AnnQueue *queue = ann_pool_borrow_queue(resident->pool);
    bool is_public = load->parts[part] != &load->fresh[part];

    if (is_public)
        pthread_rwlock_wrlock(&resident->lock);

    size_t taken = take(load, queue, part, stream, data, bytes);

    if (ann_pool_return_queue(resident->pool, queue, error) == ANN_OK)
        load->parts[part]->held.bytes[stream] += taken;
    if (is_public)
        pthread_rwlock_unlock(&resident->lock);
    return taken;
}

AnnStatus ann_load_commit(AnnLoad *load, AnnError *error)
{
    AnnResident *resident = load->resident;
    AnnResidentPart kept[ANN_MAX_PARTS];
    uint32_t n_parts = load->wanted.n_parts;

    for (uint32_t i = 0; i < n_parts; i++)
        for (AnnStream stream = 0; stream < ANN_N_STREAMS; stream++)
            if (load->parts[i]->held.bytes[stream] < load->wanted.parts[i].bytes[stream])
                return ann_fail(error, ANN_INVALID, "a part was not sent whole");

    pthread_rwlock_wrlock(&resident->lock);
    for (uint32_t i = 0; i < n_parts; i++) {
        kept[i] = *load->parts[i];
        *load->parts[i] = (AnnResidentPart){};
    }
    /* The parts that nothing matched change places with the new list, and go with the load. */
    memcpy(load->fresh, resident->parts, resident->n_parts * sizeof(AnnResidentPart));
    /* cppcheck-suppress uninitvar ; an empty array is not read */
    memcpy(resident->parts, kept, n_parts * sizeof(AnnResidentPart));
    resident->n_parts = n_parts;
    resident->dims = load->wanted.dims;
    resident->version = load->wanted.version;
    pthread_rwlock_unlock(&resident->lock);
    return ANN_OK;
}

void ann_load_close(AnnLoad *load)
{
    AnnPool *pool = load->resident->pool;

    for (uint32_t i = 0; i < ANN_MAX_PARTS; i++) {
        if (load->incomplete[i])
            ann_pool_release(pool, load->incomplete[i]);
        if (load->built[i])
            ann_pool_release(ann_pool_primary(), load->built[i]);
        if (load->fresh[i].charged_bytes > 0)
            ann_resident_part_drop(pool, &load->fresh[i]);
    }
    pthread_mutex_unlock(&load->resident->load_lock);
    ann_resident_put(load->resident);
    free(load);
}
