#include "postgres.h"

#include "commands/progress.h"
#include "utils/backend_progress.h"

#include "pg/build/feeder.h"
#include "pg/fetch.h"
#include "pg/handler.h"
#include "pg/link/link.h"
#include "pg/options.h"
#include "pg/store/parts.h"
#include "pg/store/stream.h"
#include "protocol/segment.h"

/* The scratch holds a batch's vectors and then its entries, or a piece of a segment. */
#define VECTOR_BYTES (256 * ANN_PAGE_PAYLOAD)
#define BATCH_ENTRIES 16384
#define SCRATCH_BYTES (VECTOR_BYTES + BATCH_ENTRIES * sizeof(AnnEntry))

struct AnnFeeder {
    Relation index;
    AnnColumn column;
    uint32 dims;
    AnnLink link; /* closed once the engine has stopped */
    MemoryContextCallback on_reset;
    uint64 build_id;
    uint32 n_entries;
    size_t vector_bytes;
};

static bool survives(AnnFeeder *feeder, const AnnError *error)
{
    if (error->status == ANN_GONE)
        ann_link_close(&feeder->link);
    else if (error->status != ANN_OK)
        ann_link_raise(feeder->index, error);
    return error->status == ANN_OK;
}

static bool call(AnnFeeder *feeder, const AnnRequest *request, uint64 *value)
{
    AnnError error = {0};

    ann_link_call(&feeder->link, request, value, &error);
    return survives(feeder, &error);
}

static void close_link(void *link)
{
    ann_link_close(link);
}

AnnFeeder *ann_feeder_open(Relation index, uint64 build_id)
{
    AnnFeeder *feeder = palloc0(sizeof(*feeder));
    AnnError error = {0};

    feeder->index = index;
    feeder->column = ann_column(index);
    feeder->dims = ann_meta_read_header(index).dims;
    feeder->build_id = build_id;
    feeder->on_reset = (MemoryContextCallback){close_link, &feeder->link};
    MemoryContextRegisterResetCallback(CurrentMemoryContext, &feeder->on_reset);
    if (!ann_link_open(&feeder->link))
        return NULL;
    ann_link_reserve(&feeder->link, SCRATCH_BYTES, &error);
    if (survives(feeder, &error) && build_id == 0)
        call(feeder,
             &(AnnRequest){.kind = ANN_REQUEST_BUILD_BEGIN,
                           .build = {ann_method_kind(index), feeder->column.metric,
                                     ann_build_options(index)}},
             &feeder->build_id);
    return feeder;
}

uint64 ann_feeder_build_id(const AnnFeeder *feeder)
{
    return feeder->build_id;
}

static int reserve_segment(Relation index, const AnnSegmentHeader *header, bool is_full,
                           AnnMeta *meta)
{
    AnnMetaPart model = {
        .summary = {.bytes = {header->size_bytes},
                    .kind = header->kind,
                    .n_entries = header->n_ranked + header->n_wild + header->n_blank},
        .is_full = is_full};

    return ann_parts_reserve(index, &model, meta);
}

static bool write_segment(AnnFeeder *feeder, uint64 size, bool is_full)
{
    AnnMeta meta;
    int part = 0;

    for (uint64 offset = 0; offset < size; offset += VECTOR_BYTES) {
        AnnRequest request = {.kind = ANN_REQUEST_SEGMENT_READ,
                              .bytes = Min(size - offset, VECTOR_BYTES)};

        if (!call(feeder, &request, NULL))
            return false;
        if (offset == 0)
            part = reserve_segment(feeder->index, (const AnnSegmentHeader *)feeder->link.scratch,
                                   is_full, &meta);
        ann_stream_fill(feeder->index, &meta, part, ANN_STREAM_DATA, offset, feeder->link.scratch,
                        request.bytes);
    }
    return true;
}

bool ann_feeder_flush(AnnFeeder *feeder)
{
    AnnRequest request = {
        .kind = ANN_REQUEST_BUILD_ROWS,
        .rows = {feeder->build_id, VECTOR_BYTES, feeder->n_entries, feeder->dims}};
    uint64 segment_bytes;

    if (feeder->n_entries == 0)
        return feeder->link.slots != NULL;
    feeder->n_entries = 0;
    feeder->vector_bytes = 0;
    return call(feeder, &request, &segment_bytes) && write_segment(feeder, segment_bytes, true);
}

/* Where the next vector goes, or NULL if the engine has stopped. */
static float *make_room(AnnFeeder *feeder)
{
    if (feeder->n_entries == BATCH_ENTRIES ||
        feeder->vector_bytes + feeder->dims * sizeof(float) > VECTOR_BYTES)
        ann_feeder_flush(feeder);
    return feeder->link.slots ? (float *)(feeder->link.scratch + feeder->vector_bytes) : NULL;
}

static void add(AnnFeeder *feeder, AnnEntry entry)
{
    ((AnnEntry *)(feeder->link.scratch + VECTOR_BYTES))[feeder->n_entries++] = entry;
    feeder->vector_bytes += ann_entry_bytes(&entry, feeder->dims) - sizeof(entry);
}

void ann_feeder_add_value(AnnFeeder *feeder, const ItemPointerData *tid, const AnnVector *vector)
{
    if (vector && (uint32)vector->dims != feeder->dims) {
        ann_meta_require_dims(feeder->index, vector->dims);
        feeder->dims = vector->dims;
    }
    /* A segment has a width, so NULLs that come before any vector wait in the log. */
    if (feeder->dims == 0) {
        ann_insert_vector(feeder->index, tid, NULL);
        return;
    }

    float *row = make_room(feeder);

    if (row)
        add(feeder,
            (AnnEntry){ann_tid_pack(tid),
                       vector ? ann_column_read(&feeder->column, vector, row) : ANN_ROW_BLANK});
}

void ann_feeder_add_entry(AnnFeeder *feeder, const AnnEntry *entry, const float *vector)
{
    float *row = make_room(feeder);

    if (!row)
        return;
    if (vector)
        memcpy(row, vector, feeder->dims * sizeof(float));
    add(feeder, *entry);
}

bool ann_feeder_finish(AnnFeeder *feeder, bool reports_progress)
{
    uint64 segment_bytes;

    if (reports_progress)
        pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, ANN_PHASE_TRAIN);
    if (!ann_feeder_flush(feeder) ||
        !call(feeder, &(AnnRequest){.kind = ANN_REQUEST_BUILD_END}, &segment_bytes))
        return false;
    if (reports_progress)
        pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, ANN_PHASE_WRITE);
    return write_segment(feeder, segment_bytes, false);
}
