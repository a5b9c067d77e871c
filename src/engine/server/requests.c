/* Checks each control request against the connection's state, and hands it on. */
#include <stdlib.h>

#include "engine/server/connection.h"
#include "engine/server/report.h"
#include "engine/server/search.h"

/* Pinning takes about as long as a few transfers of the same memory save. */
#define PIN_FROM_BYTES ((size_t)1 << 20)
#define MAX_BATCH_QUERIES 65536

static bool check(bool holds, AnnError *error)
{
    if (!holds)
        ann_fail(error, ANN_INVALID, "malformed request");
    return holds;
}

static void set_pinned(AnnConnection *connection, bool is_pinned)
{
    AnnPool *pool = ann_pool_primary();
    AnnError ignored = {};

    if (connection->scratch_is_pinned == is_pinned)
        return;

    AnnQueue *queue = ann_pool_borrow_queue(pool);

    if (is_pinned)
        pool->device->pin(queue, connection->scratch.data, connection->scratch.bytes);
    else
        pool->device->unpin(queue, connection->scratch.data);
    ann_pool_return_queue(pool, queue, &ignored);
    connection->scratch_is_pinned = is_pinned;
}

static void expect_transfer(AnnConnection *connection, size_t bytes)
{
    if (bytes >= PIN_FROM_BYTES)
        set_pinned(connection, true);
}

static void drop_scratch(AnnConnection *connection)
{
    set_pinned(connection, false);
    ann_region_destroy(&connection->scratch);
}

static void search_scratch(AnnConnection *connection, AnnSearchLayout layout, AnnSearchBatch *batch,
                           AnnError *error)
{
    const AnnSearchRequest *request = &batch->request;
    char *scratch = connection->scratch.data;

    if (!check(layout.end <= connection->scratch.bytes, error))
        return;
    batch->mask = (const AnnTid *)(scratch + layout.mask);
    for (size_t q = 0; q < batch->n_queries; q++) {
        batch->queries[q] = (float *)connection->scratch.data + q * request->dims;
        batch->results[q] = (AnnSearchResult *)(scratch + layout.results) + q;
        batch->candidates[q] =
            (AnnCandidate *)(scratch + layout.candidates) + q * request->capacity;
    }

    AnnResident *resident = ann_resident_get(&request->index);

    if (!resident) {
        ann_fail(error, ANN_STALE, "the index is not loaded");
        return;
    }

    AnnPool *pool = ann_search_pool(resident);
    AnnQueue *queue = ann_pool_borrow_queue(pool);

    ann_search(queue, resident, batch, error);
    ann_pool_return_queue(pool, queue, error);
    ann_resident_put(resident);
}

static void search(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    uint32_t n_queries = request->search.n_queries;

    if (!check(n_queries > 0 && n_queries <= MAX_BATCH_QUERIES, error))
        return;

    AnnSearchBatch batch = {.request = request->search.request,
                            .n_queries = n_queries,
                            .queries = calloc(n_queries, sizeof(void *)),
                            .results = calloc(n_queries, sizeof(void *)),
                            .candidates = calloc(n_queries, sizeof(void *)),
                            .n_mask_tids = request->search.n_mask_tids,
                            .left_out = request->search.left_out};

    if (batch.queries && batch.results && batch.candidates)
        search_scratch(connection, ann_search_layout(request), &batch, error);
    else
        ann_fail(error, ANN_NO_MEMORY, "out of host memory");
    free(batch.queries);
    free(batch.results);
    free(batch.candidates);
}

static void close_load(AnnConnection *connection)
{
    if (connection->load)
        ann_load_close(connection->load);
    connection->load = nullptr;
}

static uint64_t load(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    uint64_t value = 0;

    if (request->kind == ANN_REQUEST_LOAD_BEGIN) {
        close_load(connection);
        if (check(connection->scratch.bytes >= sizeof(AnnManifest), error))
            connection->load = ann_load_begin(connection->scratch.data, error);
        return connection->load != nullptr;
    }
    if (!check(connection->load != nullptr, error))
        return 0;
    if (request->kind == ANN_REQUEST_LOAD_END) {
        ann_load_commit(connection->load, error);
    } else if (check(request->load.bytes <= connection->scratch.bytes, error)) {
        expect_transfer(connection, request->load.bytes);
        value = ann_load_data(connection->load, request->load.part, request->load.stream,
                              connection->scratch.data, request->load.bytes, error);
    }
    if (request->kind == ANN_REQUEST_LOAD_END || error->status != ANN_OK)
        close_load(connection);
    return value;
}

static void close_build(AnnConnection *connection)
{
    if (connection->build)
        ann_build_put(connection->build);
    connection->build = nullptr;
}

static uint64_t begin_build(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    close_build(connection);
    connection->build =
        ann_build_create(request->build.kind, request->build.metric, &request->build.options,
                         request->build.expected_rows, error);
    return connection->build ? ann_build_id(connection->build) : 0;
}

static bool read_rows(const AnnConnection *connection, const AnnRequest *request,
                      AnnRowBatch *batch)
{
    const char *scratch = connection->scratch.data;
    size_t offset = request->rows.entries_offset;

    if (offset > connection->scratch.bytes || offset % sizeof(float) != 0 ||
        request->rows.n_entries > (connection->scratch.bytes - offset) / sizeof(AnnEntry))
        return false;
    *batch = (AnnRowBatch){(const AnnEntry *)(scratch + offset), connection->scratch.data,
                           request->rows.n_entries, request->rows.dims, 0};
    for (uint32_t i = 0; i < batch->n_entries; i++)
        batch->n_ranked += batch->entries[i].row_class == ANN_ROW_RANKED;
    return (size_t)batch->n_ranked * batch->dims <= offset / sizeof(float);
}

static bool can_hold_segment(const AnnConnection *connection, const AnnRequest *request)
{
    return connection->built.part_id == 0 && request->rows.part_id != 0;
}

static uint64_t offer_segment(AnnConnection *connection, const AnnRequest *request,
                              const AnnError *error)
{
    size_t size = connection->built.segment.size;

    if (error->status != ANN_OK)
        ann_built_free(&connection->built);
    else if (size > 0)
        ann_built_offer(&connection->built, request->rows.part_id);
    return size;
}

static uint64_t build_rows(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    AnnRowBatch batch;

    if (!check(connection->scratch.data && can_hold_segment(connection, request) &&
                   read_rows(connection, request, &batch),
               error))
        return 0;

    AnnBuild *build = ann_build_find(request->rows.build_id, error);

    if (!build)
        return 0;
    expect_transfer(connection, (size_t)batch.n_ranked * batch.dims * sizeof(float));
    ann_build_add(build, &batch, &connection->hung_up, &connection->built, error);
    ann_build_put(build);
    return offer_segment(connection, request, error);
}

static uint64_t end_build(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    if (!check(connection->build && can_hold_segment(connection, request), error))
        return 0;
    ann_build_flush(connection->build, &connection->hung_up, &connection->built, error);
    close_build(connection);
    return offer_segment(connection, request, error);
}

static void read_segment(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    size_t bytes = request->segment.bytes;

    if (!check(bytes > 0 && bytes <= connection->scratch.bytes, error))
        return;
    expect_transfer(connection, bytes);
    ann_built_read(request->segment.part_id, request->segment.offset, connection->scratch.data,
                   bytes, error);
}

static uint64_t evict(AnnConnection *connection, const AnnIndexKey *key)
{
    AnnResident *resident = ann_resident_get(key);

    close_load(connection);
    if (!resident)
        return false;
    pthread_mutex_lock(&resident->load_lock);

    bool was_resident = resident->version > 0;

    ann_resident_unload(resident);
    pthread_mutex_unlock(&resident->load_lock);
    ann_resident_put(resident);
    return was_resident;
}

uint64_t ann_request_serve(AnnConnection *connection, const AnnRequest *request, AnnError *error)
{
    switch (request->kind) {
    case ANN_REQUEST_SCRATCH:
        drop_scratch(connection);
        if (request->bytes > 0)
            ann_region_create(&connection->scratch, request->bytes, error);
        return 0;
    case ANN_REQUEST_SEARCH:
        search(connection, request, error);
        return 0;
    case ANN_REQUEST_LOAD_BEGIN:
    case ANN_REQUEST_LOAD_DATA:
    case ANN_REQUEST_LOAD_END:
        return load(connection, request, error);
    case ANN_REQUEST_BUILD_BEGIN:
        return begin_build(connection, request, error);
    case ANN_REQUEST_BUILD_ROWS:
        return build_rows(connection, request, error);
    case ANN_REQUEST_BUILD_END:
        return end_build(connection, request, error);
    case ANN_REQUEST_SEGMENT_READ:
        read_segment(connection, request, error);
        return 0;
    case ANN_REQUEST_SEGMENT_DROP:
        ann_built_free(&connection->built);
        return 0;
    case ANN_REQUEST_DEVICE_STATUS:
        if (check(connection->scratch.bytes >= sizeof(AnnDeviceStatus), error))
            ann_report_device(connection->start, connection->scratch.data);
        return 0;
    case ANN_REQUEST_INDEX_STATUS:
        if (check(connection->scratch.bytes >= ANN_INDEX_REPORT_BYTES, error))
            ann_report_index(&request->index, connection->scratch.data);
        return 0;
    case ANN_REQUEST_EVICT:
        return evict(connection, &request->index);
    default:
        check(false, error);
        return 0;
    }
}

void ann_request_abandon_all(AnnConnection *connection)
{
    close_load(connection);
    close_build(connection);
    ann_built_free(&connection->built);
    drop_scratch(connection);
}
