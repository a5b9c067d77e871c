/*
 * Serves a connection's requests, with the input's bytes in their fields and in the scratch. Each
 * step starts from a request that makes sense at that point, so that builds and loads get far.
 */
#include <stdlib.h>

#include "engine/server/connection.h"
#include "input.h"

#define DIMS 4
#define N_ROWS 50
#define SCRATCH_BYTES ((size_t)128 << 10)
#define PART_ID 7
#define LOG_BYTES (N_ROWS * (sizeof(AnnEntry) + sizeof(float[DIMS])))

static const AnnEngineStart start = {.settings = {ANN_DEVICE_CPU, .host_limit_mb = 64}};
static const AnnIndexKey key = {.uid = 1};

/* NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature */
int LLVMFuzzerInitialize(int *, char ***)
{
    return ann_pools_open(&start, &(AnnError){});
}

static void put_manifest(const AnnConnection *connection, uint64_t version)
{
    AnnManifest *manifest = connection->scratch.data;

    *manifest = (AnnManifest){
        .index = key, .version = version, .metric = ANN_METRIC_L2, .dims = DIMS, .n_parts = 1};
    manifest->parts[0] = (AnnPartSummary){1, {LOG_BYTES, version % 2 * 4}, ANN_PART_LOG, N_ROWS};
    if (connection->built.segment.data)
        manifest->parts[manifest->n_parts++] =
            (AnnPartSummary){PART_ID, {connection->built.segment.size}, ANN_PART_FLAT, N_ROWS};
}

/* With a scratch of zeros, every entry is ranked and every tombstone names the first. */
static AnnRequest plausible_request(const AnnConnection *connection, uint32_t kind, uint32_t choice)
{
    AnnRequest request = {.kind = kind};

    switch (kind) {
    case ANN_REQUEST_SCRATCH:
        request.bytes = SCRATCH_BYTES;
        break;
    case ANN_REQUEST_SEARCH:
        request.search.request = (AnnSearchRequest){
            .index = key, .dims = DIMS, .capacity = choice, .params = {.k = 3, .target_recall = 1}};
        request.search.n_queries = 1 + choice % 3;
        break;
    case ANN_REQUEST_LOAD_BEGIN:
        if (connection->scratch.data && connection->scratch.bytes >= sizeof(AnnManifest))
            put_manifest(connection, choice);
        break;
    case ANN_REQUEST_LOAD_DATA:
        request.load.stream = choice % 2;
        request.load.bytes = choice % 2 ? sizeof(uint32_t) : LOG_BYTES;
        break;
    case ANN_REQUEST_BUILD_BEGIN:
        request.build.kind = choice % 8;
        request.build.metric = choice / 8 % 8;
        break;
    case ANN_REQUEST_BUILD_ROWS:
    case ANN_REQUEST_BUILD_END:
        request.rows.build_id = connection->build ? ann_build_id(connection->build) : 0;
        request.rows.part_id = PART_ID;
        request.rows.entries_offset = sizeof(float[N_ROWS][DIMS]);
        request.rows.n_entries = N_ROWS;
        request.rows.dims = DIMS;
        break;
    case ANN_REQUEST_SEGMENT_READ:
        request.segment.part_id = PART_ID;
        request.segment.bytes = choice;
        break;
    default:
        request.index = key;
    }
    return request;
}

static void damage(Input *input, uint32_t n_words, void *data, size_t bytes)
{
    for (; n_words > 0 && data && bytes >= sizeof(uint32_t); n_words--) {
        size_t word = take_number(input, 1) % (bytes / sizeof(uint32_t));

        take_bytes(input, (uint32_t *)data + word, sizeof(uint32_t));
    }
}

static void step(AnnConnection *connection, Input *input)
{
    uint32_t kind = take_number(input, 1) % 16;
    uint32_t amounts = take_number(input, 1);

    if (connection->scratch.data)
        memset(connection->scratch.data, 0, connection->scratch.bytes);

    AnnRequest request = plausible_request(connection, kind, take_number(input, 1));

    damage(input, amounts % 4, &request, sizeof(request));
    damage(input, amounts / 4 % 4, connection->scratch.data, connection->scratch.bytes);
    /* Any size is a fair request, but the fuzzer's memory is limited. */
    if (request.kind == ANN_REQUEST_SCRATCH)
        request.bytes = ANN_MIN(request.bytes, SCRATCH_BYTES);
    ann_request_serve(connection, &request, &(AnnError){});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AnnConnection connection = {.start = &start};
    Input input = {data, size};

    ann_region_create(&connection.scratch, SCRATCH_BYTES, &(AnnError){});
    while (input.left > 0)
        step(&connection, &input);
    ann_request_abandon_all(&connection);
    /* No index here has a file, so this frees them all. */
    ann_residency_sweep();
    if (atomic_load(&ann_pool_host()->used_bytes) != 0)
        abort();
    return 0;
}
