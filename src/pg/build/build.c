/* CREATE INDEX. */
#include "postgres.h"

#include "commands/progress.h"
#include "optimizer/plancat.h"
#include "utils/memutils.h"

#include "pg/build/table_scan.h"
#include "pg/handler.h"
#include "pg/options.h"
#include "pg/store/parts.h"

/* After so many engines have stopped in mid-build, the rows go to the log, to be trained later. */
#define MAX_ENGINE_TRIES 4
#define ESTIMATE_MARGIN 1.05

/* 0 where the statistics cannot tell. */
static uint64 expect_rows(Relation table, const IndexInfo *info)
{
    BlockNumber n_pages;
    double n_rows;
    double visible_share;

    if (table->rd_rel->reltuples <= 0 || info->ii_Predicate)
        return 0;
    estimate_rel_size(table, nullptr, &n_pages, &n_rows, &visible_share);
    return (uint64)(n_rows * ESTIMATE_MARGIN);
}

static bool build(Relation table, Relation index, IndexInfo *info, bool uses_engine,
                  IndexBuildResult *result)
{
    ann_options_check(index);
    ann_meta_create(index, MAIN_FORKNUM);

    AnnFeeder *feeder = uses_engine ? ann_feeder_start(index, expect_rows(table, info)) : nullptr;
    int n_workers = feeder ? ann_table_scan_count_workers(table, info) : 0;

    if (!ann_table_scan(table, index, info, feeder, n_workers, result) ||
        (feeder && !ann_feeder_finish(feeder, true, n_workers)))
        return false;
    ann_parts_publish(index, nullptr, 0);
    if (feeder && ann_meta_read_header(index).n_parts == 1)
        ann_feeder_load(feeder);
    return true;
}

static bool try_build(Relation table, Relation index, IndexInfo *info, bool uses_engine,
                      IndexBuildResult *result)
{
    MemoryContext context =
        AllocSetContextCreate(CurrentMemoryContext, "ann build", ALLOCSET_DEFAULT_SIZES);
    MemoryContext caller = MemoryContextSwitchTo(context);
    bool is_whole = build(table, index, info, uses_engine, result);

    MemoryContextSwitchTo(caller);
    MemoryContextDelete(context);
    return is_whole;
}

IndexBuildResult *ann_build(Relation table, Relation index, IndexInfo *info)
{
    IndexBuildResult *result = palloc0(sizeof(*result));
    /* pg_upgrade and TRUNCATE build on empty tables, and must not depend on a device. */
    bool has_rows = RelationGetNumberOfBlocks(table) > 0;

    for (int tries = 0;
         !try_build(table, index, info, has_rows && tries < MAX_ENGINE_TRIES, result); tries++)
        ereport(LOG, (errmsg("the ann engine stopped, so the build of index \"%s\" starts again",
                             RelationGetRelationName(index))));
    return result;
}

void ann_build_empty(Relation index)
{
    ann_meta_create(index, INIT_FORKNUM);
}

char *ann_build_phase_name(int64 phase)
{
    switch (phase) {
    case PROGRESS_CREATEIDX_SUBPHASE_INITIALIZE:
        return "initializing";
    case ANN_PHASE_SCAN:
        return "scanning table";
    case ANN_PHASE_TRAIN:
        return "training and encoding";
    case ANN_PHASE_WRITE:
        return "writing pages";
    default:
        return nullptr;
    }
}
