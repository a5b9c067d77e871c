#include "postgres.h"

#include "commands/progress.h"
#include "utils/backend_progress.h"

#include "pg/build/feeder.h"
#include "pg/build/writer.h"
#include "pg/fetch.h"
#include "pg/handler.h"
#include "pg/link/upload.h"
#include "pg/options.h"
#include "pg/store/meta.h"

/* The scratch holds a batch's vectors and then its entries. */
#define VECTOR_BYTES ((size_t)2 << 20)
#define BATCH_ENTRIES 16384
#define SCRATCH_BYTES (VECTOR_BYTES + BATCH_ENTRIES * sizeof(AnnEntry))

struct AnnFeeder {
    Relation index;
    AnnColumn column;
    uint32 width; /* of the latest value */
    uint32 dims;
    AnnLink link; /* closed once the engine has stopped */
    uint64 build_id;
    uint32 n_entries;
    size_t vector_bytes;
};

static bool call(AnnFeeder *feeder, const AnnRequest *request, uint64 *value)
{
    AnnError error = {};

    ann_link_call(&feeder->link, request, value, &error);
    return ann_link_survives(&feeder->link, feeder->index, &error);
}

AnnFeeder *ann_feeder_join(Relation index, uint64 build_id)
{
    AnnFeeder *feeder = palloc0(sizeof(*feeder));
    AnnError error = {};

    feeder->index = index;
    feeder->column = ann_column(index);
    feeder->dims = ann_meta_read_header(index).dims;
    feeder->build_id = build_id;
    ann_link_tie_to_context(&feeder->link);
    if (!ann_link_open(&feeder->link))
        return nullptr;
    ann_link_reserve(&feeder->link, SCRATCH_BYTES, &error);
    ann_link_survives(&feeder->link, index, &error);
    return feeder;
}

AnnFeeder *ann_feeder_start(Relation index, uint64 expected_rows)
{
    AnnFeeder *feeder = ann_feeder_join(index, 0);

    if (feeder)
        call(feeder,
             &(AnnRequest){.kind = ANN_REQUEST_BUILD_BEGIN,
                           .build = {ann_method_kind(index), feeder->column.metric, expected_rows,
                                     ann_build_options(index)}},
             &feeder->build_id);
    return feeder;
}

uint64 ann_feeder_build_id(const AnnFeeder *feeder)
{
    return feeder->build_id;
}

bool ann_feeder_flush(AnnFeeder *feeder)
{
    if (feeder->n_entries == 0)
        return feeder->link.slots != nullptr;

    AnnNewSegment segment = {.part_id = ann_random_id(), .is_full = true};
    AnnRequest request = {
        .kind = ANN_REQUEST_BUILD_ROWS,
        .rows = {feeder->build_id, segment.part_id, VECTOR_BYTES, feeder->n_entries, feeder->dims}};

    feeder->n_entries = 0;
    feeder->vector_bytes = 0;
    if (!call(feeder, &request, &segment.bytes))
        return false;
    return segment.bytes == 0 ||
           (ann_write_segment(feeder->index, &feeder->link, &segment, 0) &&
            call(feeder, &(AnnRequest){.kind = ANN_REQUEST_SEGMENT_DROP}, nullptr));
}

/* Where the next vector goes, or NULL if the engine has stopped. */
static float *make_room(AnnFeeder *feeder)
{
    if (feeder->n_entries == BATCH_ENTRIES ||
        feeder->vector_bytes + feeder->dims * sizeof(float) > VECTOR_BYTES)
        ann_feeder_flush(feeder);
    return feeder->link.slots ? (void *)(feeder->link.scratch + feeder->vector_bytes) : nullptr;
}

static void add(AnnFeeder *feeder, AnnEntry entry)
{
    ((AnnEntry *)(feeder->link.scratch + VECTOR_BYTES))[feeder->n_entries++] = entry;
    feeder->vector_bytes += ann_entry_bytes(&entry, feeder->dims) - sizeof(entry);
}

void ann_feeder_add_value(AnnFeeder *feeder, const ItemPointerData *tid, const AnnVector *vector)
{
    uint32 width = vector ? ann_column_width(&feeder->column, vector) : 0;

    if (vector && (width != feeder->width || width == 0)) {
        ann_meta_require_width(feeder->index, width);
        feeder->width = width;
        feeder->dims = ann_column_dims(&feeder->column, width);
    }
    /* A segment has a width, so NULLs that come before any vector wait in the log. */
    if (feeder->dims == 0) {
        ann_insert_vector(feeder->index, tid, nullptr);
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

bool ann_feeder_finish(AnnFeeder *feeder, bool reports_progress, int max_workers)
{
    AnnNewSegment segment = {.part_id = ann_random_id()};
    AnnRequest request = {.kind = ANN_REQUEST_BUILD_END, .rows = {.part_id = segment.part_id}};

    if (reports_progress)
        pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, ANN_PHASE_TRAIN);
    if (!ann_feeder_flush(feeder) || !call(feeder, &request, &segment.bytes))
        return false;
    if (reports_progress)
        pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, ANN_PHASE_WRITE);
    return segment.bytes == 0 ||
           ann_write_segment(feeder->index, &feeder->link, &segment, max_workers);
}

bool ann_feeder_is_resident(AnnFeeder *feeder)
{
    AnnMetaHeader header = ann_meta_read_header(feeder->index);
    AnnRequest request = {.kind = ANN_REQUEST_INDEX_STATUS,
                          .index = ann_meta_key(feeder->index, &header)};

    return call(feeder, &request, nullptr) &&
           ((const AnnIndexStatus *)feeder->link.scratch)->is_resident;
}

void ann_feeder_load(AnnFeeder *feeder)
{
    AnnError ignored = {};

    ann_upload_index(&feeder->link, feeder->index, &ignored);
}
