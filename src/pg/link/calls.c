#include "postgres.h"

#include "pg/link/calls.h"
#include "pg/link/upload.h"
#include "pg/store/meta.h"

#define STATUS_BYTES ((size_t)128 << 10)
#define MAX_ENGINE_TRIES 5

void ann_report_no_engine(void)
{
    ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                    errmsg("the ann engine is not available")));
    pg_unreachable();
}

/* Runs a request, or without one uploads the index. Outlasts an engine that has been replaced. */
static const AnnLink *call_engine(Relation index, const AnnRequest *request, uint64 *value)
{
    for (int tries = 1;; tries++) {
        AnnLink *link = ann_link_of_session();
        AnnError error = {};

        if (!link)
            ann_report_no_engine();
        if (!request)
            ann_upload_index(link, index, &error);
        else if (ann_link_reserve(link, STATUS_BYTES, &error) == ANN_OK)
            ann_link_call(link, request, value, &error);
        if (error.status == ANN_OK)
            return link;
        if (error.status != ANN_GONE || tries == MAX_ENGINE_TRIES)
            ann_link_raise(index, &error);
    }
}

static AnnRequest index_request(AnnRequestKind kind, Relation index)
{
    AnnMetaHeader header = ann_meta_read_header(index);

    return (AnnRequest){.kind = kind, .index = ann_meta_key(index, &header)};
}

const AnnIndexStatus *ann_call_index_status(Relation index)
{
    AnnRequest request = index_request(ANN_REQUEST_INDEX_STATUS, index);

    return (const AnnIndexStatus *)call_engine(index, &request, nullptr)->scratch;
}

const AnnDeviceStatus *ann_call_device_status(void)
{
    AnnRequest request = {.kind = ANN_REQUEST_DEVICE_STATUS};

    return (const AnnDeviceStatus *)call_engine(nullptr, &request, nullptr)->scratch;
}

void ann_call_prewarm(Relation index)
{
    if (ann_meta_read_header(index).dims > 0)
        call_engine(index, nullptr, nullptr);
}

bool ann_call_evict(Relation index)
{
    AnnRequest request = index_request(ANN_REQUEST_EVICT, index);
    uint64 was_resident = false;

    call_engine(index, &request, &was_resident);
    return was_resident;
}
