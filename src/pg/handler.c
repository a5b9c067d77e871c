/* The library's entry points: its set-up and a handler for each access method. */
#include "postgres.h"

#include "access/transam.h"
#include "commands/vacuum.h"

#include "pg/handler.h"
#include "pg/options.h"
#include "pg/plan/hooks.h"
#include "pg/settings.h"

PG_MODULE_MAGIC;

void _PG_init(void)
{
    ann_settings_define();
    ann_options_define();
    ann_hooks_install();
}

static Datum make_routine(amoptions_function parse_options)
{
    IndexAmRoutine *routine = makeNode(IndexAmRoutine);

    routine->amcanorderbyop = true;
    routine->amoptionalkey = true;
    routine->amparallelvacuumoptions = VACUUM_OPTION_PARALLEL_BULKDEL;

    routine->amoptions = parse_options;
    routine->amvalidate = ann_opclass_validate;
    routine->ambuild = ann_build;
    routine->ambuildempty = ann_build_empty;
    routine->ambuildphasename = ann_build_phase_name;
    routine->aminsert = ann_insert;
    routine->ambulkdelete = ann_bulk_delete;
    routine->amvacuumcleanup = ann_vacuum_cleanup;
    routine->amcostestimate = ann_cost_estimate;
    routine->ambeginscan = ann_scan_begin;
    routine->amrescan = ann_scan_restart;
    routine->amgettuple = ann_scan_next;
    routine->amendscan = ann_scan_end;
    PG_RETURN_POINTER(routine);
}

PG_FUNCTION_INFO_V1(ann_ivfpq_handler);
Datum ann_ivfpq_handler(PG_FUNCTION_ARGS)
{
    return make_routine(ann_ivfpq_options);
}

PG_FUNCTION_INFO_V1(ann_flat_handler);
Datum ann_flat_handler(PG_FUNCTION_ARGS)
{
    return make_routine(ann_flat_options);
}

PG_FUNCTION_INFO_V1(ann_cagra_handler);
Datum ann_cagra_handler(PG_FUNCTION_ARGS)
{
    return make_routine(ann_cagra_options);
}

AnnPartKind ann_method_kind(Relation index)
{
    if (index->rd_indam->amoptions == ann_cagra_options)
        return ANN_PART_GRAPH;
    return index->rd_indam->amoptions == ann_ivfpq_options ? ANN_PART_IVFPQ : ANN_PART_FLAT;
}

bool ann_is_index(Relation relation)
{
    return relation->rd_indam && relation->rd_indam->ambuild == ann_build;
}

bool ann_is_method(Oid access_method)
{
    if (access_method < FirstNormalObjectId)
        return false;

    IndexAmRoutine *routine = GetIndexAmRoutineByAmId(access_method, true);
    bool is_ours = routine && routine->ambuild == ann_build;

    if (routine)
        pfree(routine);
    return is_ours;
}
