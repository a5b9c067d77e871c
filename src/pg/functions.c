/* The SQL functions that maintain, load and evict an index, and those behind the views. */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/xlog.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "storage/lmgr.h"

#include "utils/builtins.h"

#include "pg/build/maintain.h"
#include "pg/handler.h"
#include "pg/link/calls.h"
#include "pg/store/entries.h"
#include "pg/target.h"

static Datum make_row(FunctionCallInfo call, Datum *values, bool *nulls)
{
    TupleDesc description;

    if (get_call_result_type(call, nullptr, &description) != TYPEFUNC_COMPOSITE)
        elog(ERROR, "return type must be a row type");
    return HeapTupleGetDatum(heap_form_tuple(description, values, nulls));
}

static Datum device_kind(bool is_gpu)
{
    return CStringGetTextDatum(is_gpu ? "gpu" : "cpu");
}

PG_FUNCTION_INFO_V1(ann_maintain);
Datum ann_maintain(PG_FUNCTION_ARGS)
{
    PreventCommandDuringRecovery("ann_maintain()");

    AnnTarget target =
        ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_MAINTAIN, ShareUpdateExclusiveLock);
    AnnUpkeep upkeep = ann_maintain_index(target.table, target.index, ANN_PACE_FULL);

    if (upkeep == ANN_UPKEEP_NO_ENGINE)
        ann_report_no_engine();
    ann_target_close(target);
    PG_RETURN_BOOL(upkeep == ANN_UPKEEP_MERGED);
}

PG_FUNCTION_INFO_V1(ann_prewarm);
Datum ann_prewarm(PG_FUNCTION_ARGS)
{
    AnnTarget target = ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_READ, AccessShareLock);

    ann_call_prewarm(target.index);

    int64 bytes = (int64)ann_call_index_status(target.index)->bytes;

    ann_target_close(target);
    PG_RETURN_INT64(bytes);
}

PG_FUNCTION_INFO_V1(ann_evict);
Datum ann_evict(PG_FUNCTION_ARGS)
{
    AnnTarget target = ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_MAINTAIN, AccessShareLock);
    bool was_resident = ann_call_evict(target.index);

    ann_target_close(target);
    PG_RETURN_BOOL(was_resident);
}

PG_FUNCTION_INFO_V1(ann_device_status);
Datum ann_device_status(PG_FUNCTION_ARGS)
{
    const AnnDeviceStatus *status = ann_call_device_status();
    Datum values[] = {
        CStringGetTextDatum(status->name),        device_kind(status->is_gpu),
        Int64GetDatum((int64)status->used_bytes), Int64GetDatum((int64)status->limit_bytes),
        Int32GetDatum((int32)status->engine_pid), Int32GetDatum((int32)status->restarts),
        BoolGetDatum(status->gpu_is_broken)};
    bool nulls[lengthof(values)] = {false};

    return make_row(fcinfo, values, nulls);
}

static Datum describe_index(FunctionCallInfo call, Relation index)
{
    int64 n_rows = 0;
    int64 n_logged = 0;
    int64 n_dead = 0;
    int32 n_segments = 0;
    AnnMeta meta;

    ann_meta_read(index, &meta);
    for (const AnnMetaPart *part = meta.parts; part < meta.parts + meta.header.n_parts; part++) {
        if (part->state == ANN_PART_PENDING)
            continue;
        n_rows += ann_entries_live(part);
        n_dead += ann_entries_dead(part);
        if (part->summary.kind == ANN_PART_LOG)
            n_logged += ann_entries_live(part);
        else
            n_segments++;
    }

    const AnnIndexStatus *status = ann_call_index_status(index);
    Datum values[] = {Int64GetDatum(n_rows),
                      Int32GetDatum(n_segments),
                      Int64GetDatum(n_logged),
                      Int64GetDatum(n_dead),
                      Int64GetDatum((int64)status->searches),
                      Int64GetDatum((int64)status->bytes),
                      device_kind(status->on_gpu),
                      CStringGetTextDatum(status->is_resident ? (const char *)(status + 1) : "")};
    bool nulls[lengthof(values)] = {[6] = !status->is_resident, [7] = !status->is_resident};

    return make_row(call, values, nulls);
}

/* NULL, not an error, for an index that is gone, locked or not the caller's to read. */
PG_FUNCTION_INFO_V1(ann_index_status);
Datum ann_index_status(PG_FUNCTION_ARGS)
{
    Oid id = PG_GETARG_OID(0);
    Datum row = 0;

    if (!ConditionalLockRelationOid(id, AccessShareLock))
        PG_RETURN_NULL();

    Relation index = try_relation_open(id, NoLock);

    if (index && ann_is_index(index) && ann_target_is_readable(index) &&
        ann_target_is_allowed(index->rd_index->indrelid, ANN_RIGHT_READ))
        row = describe_index(fcinfo, index);
    if (index)
        relation_close(index, NoLock);
    UnlockRelationOid(id, AccessShareLock);
    fcinfo->isnull = row == 0;
    return row;
}
