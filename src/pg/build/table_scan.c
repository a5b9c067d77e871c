#include "postgres.h"

#include "access/parallel.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/pg_proc.h"
#include "commands/progress.h"
#include "miscadmin.h"
#include "optimizer/clauses.h"
#include "optimizer/paths.h"
#include "storage/bufmgr.h"
#include "utils/backend_progress.h"
#include "utils/snapmgr.h"

#include "pg/build/table_scan.h"
#include "pg/handler.h"
#include "pg/toast.h"

#define KEY_SHARED 1
#define KEY_SCAN 2
#define ROWS_PER_REPORT 1024

typedef struct Shared {
    Oid table;
    Oid index;
    bool is_concurrent;
    uint64 build_id;
    pg_atomic_uint64 n_table_rows;
    pg_atomic_uint64 n_index_rows;
    pg_atomic_uint32 has_broken_chain;
    pg_atomic_uint32 has_lost_engine;
} Shared;

typedef struct Scanner {
    Shared *shared;
    AnnFeeder *feeder;
    AnnToastReader *toast;
    uint32 n_unreported;
} Scanner;

static void report_rows(Scanner *scanner)
{
    uint64 total = pg_atomic_add_fetch_u64(&scanner->shared->n_index_rows, scanner->n_unreported);

    scanner->n_unreported = 0;
    if (!IsParallelWorker())
        pgstat_progress_update_param(PROGRESS_CREATEIDX_TUPLES_DONE, (int64)total);
}

static void take_row(Relation index, ItemPointer tid, Datum *values, bool *is_null, bool is_alive,
                     void *context)
{
    Scanner *scanner = context;
    const AnnVector *vector = nullptr;

    /* A row that has lost its TOAST data since the scan began is dead to everyone. */
    if (!is_null[0] && !(vector = ann_toast_read(scanner->toast, values[0], !is_alive)))
        return;
    if (scanner->feeder)
        ann_feeder_add_value(scanner->feeder, tid, vector);
    else
        ann_insert_vector(index, tid, vector);
    if (++scanner->n_unreported == ROWS_PER_REPORT)
        report_rows(scanner);
}

/* One process's share. parallel_scan is NULL if there are no others. */
static void scan(Relation table, Relation index, IndexInfo *info, AnnFeeder *feeder, Shared *shared,
                 ParallelTableScanDesc parallel_scan)
{
    Scanner scanner = {shared, feeder, ann_toast_open(), 0};
    double n_rows = table_index_build_scan(
        table, index, info, true, !IsParallelWorker(), take_row, &scanner,
        parallel_scan ? table_beginscan_parallel(table, parallel_scan) : nullptr);

    ann_toast_close(scanner.toast);
    report_rows(&scanner);
    pg_atomic_fetch_add_u64(&shared->n_table_rows, (int64)n_rows);
    pg_atomic_fetch_or_u32(&shared->has_broken_chain, info->ii_BrokenHotChain);
}

void ann_table_scan_worker_main(dsm_segment *segment, shm_toc *contents)
{
    Shared *shared = shm_toc_lookup(contents, KEY_SHARED, false);
    Relation table =
        table_open(shared->table, shared->is_concurrent ? ShareUpdateExclusiveLock : ShareLock);
    Relation index =
        index_open(shared->index, shared->is_concurrent ? RowExclusiveLock : AccessExclusiveLock);
    IndexInfo *info = BuildIndexInfo(index);
    AnnFeeder *feeder = ann_feeder_join(index, shared->build_id);

    info->ii_Concurrent = shared->is_concurrent;
    if (feeder) {
        scan(table, index, info, feeder, shared, shm_toc_lookup(contents, KEY_SCAN, false));
        pg_atomic_fetch_or_u32(&shared->has_lost_engine, !ann_feeder_flush(feeder));
    }
    index_close(index, NoLock);
    table_close(table, NoLock);
}

static bool can_run_in_workers(Relation table, const IndexInfo *info)
{
    PlannerGlobal global = {.type = T_PlannerGlobal, .maxParallelHazard = PROPARALLEL_UNSAFE};
    PlannerInfo root = {.type = T_PlannerInfo, .glob = &global};

    return IsUnderPostmaster && ActiveSnapshotSet() && !IsInParallelMode() &&
           !RelationUsesLocalBuffers(table) &&
           is_parallel_safe(&root, (Node *)info->ii_Expressions) &&
           is_parallel_safe(&root, (Node *)info->ii_Predicate);
}

/* PostgreSQL's own choice counts only the heap, which is tiny when the vectors are TOASTed. */
int ann_table_scan_count_workers(Relation table, const IndexInfo *info)
{
    int n_workers = RelationGetParallelWorkers(table, -1);
    uint64 n_pages = RelationGetNumberOfBlocks(table);

    if (!can_run_in_workers(table, info))
        return 0;
    if (OidIsValid(table->rd_rel->reltoastrelid)) {
        Relation toast = table_open(table->rd_rel->reltoastrelid, AccessShareLock);

        n_pages += RelationGetNumberOfBlocks(toast);
        table_close(toast, AccessShareLock);
    }
    if (n_workers < 0)
        n_workers = (int)Min(n_pages / (2 * (uint64)min_parallel_table_scan_size + 1), INT_MAX);
    return Min(n_workers, max_parallel_maintenance_workers);
}

static Shared *init_shared(Shared *shared, Relation table, Relation index, const IndexInfo *info,
                           const AnnFeeder *feeder)
{
    shared->table = RelationGetRelid(table);
    shared->index = RelationGetRelid(index);
    shared->is_concurrent = info->ii_Concurrent;
    shared->build_id = feeder ? ann_feeder_build_id(feeder) : 0;
    pg_atomic_init_u64(&shared->n_table_rows, 0);
    pg_atomic_init_u64(&shared->n_index_rows, 0);
    pg_atomic_init_u32(&shared->has_broken_chain, false);
    pg_atomic_init_u32(&shared->has_lost_engine, false);
    return shared;
}

static bool collect(Shared *shared, IndexInfo *info, IndexBuildResult *result)
{
    result->heap_tuples = (double)pg_atomic_read_u64(&shared->n_table_rows);
    result->index_tuples = (double)pg_atomic_read_u64(&shared->n_index_rows);
    info->ii_BrokenHotChain |= pg_atomic_read_u32(&shared->has_broken_chain) != 0;
    return !pg_atomic_read_u32(&shared->has_lost_engine);
}

static bool scan_in_parallel(Relation table, Relation index, IndexInfo *info, AnnFeeder *feeder,
                             int n_workers, IndexBuildResult *result)
{
    Snapshot snapshot =
        info->ii_Concurrent ? RegisterSnapshot(GetTransactionSnapshot()) : SnapshotAny;
    size_t scan_bytes = table_parallelscan_estimate(table, snapshot);

    EnterParallelMode();

    ParallelContext *context =
        CreateParallelContext("$libdir/ann", "ann_table_scan_worker_main", n_workers);

    shm_toc_estimate_chunk(&context->estimator, sizeof(Shared));
    shm_toc_estimate_chunk(&context->estimator, scan_bytes);
    shm_toc_estimate_keys(&context->estimator, 2);
    InitializeParallelDSM(context);

    Shared *shared =
        init_shared(shm_toc_allocate(context->toc, sizeof(Shared)), table, index, info, feeder);
    ParallelTableScanDesc parallel_scan = shm_toc_allocate(context->toc, scan_bytes);

    table_parallelscan_initialize(table, parallel_scan, snapshot);
    shm_toc_insert(context->toc, KEY_SHARED, shared);
    shm_toc_insert(context->toc, KEY_SCAN, parallel_scan);
    LaunchParallelWorkers(context);
    elog(DEBUG1, "ann is scanning the table with %d parallel workers", context->nworkers_launched);
    scan(table, index, info, feeder, shared, parallel_scan);
    WaitForParallelWorkersToFinish(context);

    bool is_whole = collect(shared, info, result);

    DestroyParallelContext(context);
    ExitParallelMode();
    if (info->ii_Concurrent)
        UnregisterSnapshot(snapshot);
    return is_whole;
}

bool ann_table_scan(Relation table, Relation index, IndexInfo *info, AnnFeeder *feeder,
                    int n_workers, IndexBuildResult *result)
{
    Shared shared;

    pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, ANN_PHASE_SCAN);
    pgstat_progress_update_param(PROGRESS_CREATEIDX_TUPLES_TOTAL,
                                 (int64)Max(table->rd_rel->reltuples, 0));
    if (n_workers > 0)
        return scan_in_parallel(table, index, info, feeder, n_workers, result);
    scan(table, index, info, feeder, init_shared(&shared, table, index, info, feeder), nullptr);
    return collect(&shared, info, result);
}
