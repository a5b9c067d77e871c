#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "pg/build/maintain.h"
#include "pg/build/shrink.h"
#include "pg/build/worker.h"
#include "pg/handler.h"
#include "pg/interrupts.h"
#include "pg/link/supervisor.h"
#include "pg/settings.h"
#include "protocol/clock.h"

/* SQL's advisory lock functions use classes 1 and 2. */
#define LOCK_CLASS 0x616E
#define ROUND_PAUSE_MS 500
/* An index that is never quiet gets its larger merges after this long. */
#define PATIENCE_NS (60 * ANN_NS_PER_S)
/* After a failure the worker lingers, which keeps writers from starting another straight away. */
#define FAILURE_PAUSE_ROUNDS 10

/* What the worker remembers of an index from round to round. */
typedef struct Watched {
    Oid index;
    uint64 version;
    int64 due_since_ns; /* 0 while nothing is due */
    bool has_failed;
} Watched;

static bool is_requested;
static HTAB *watched_indexes;
static bool has_any_failed;

/* The database's one worker holds this. */
static LOCKTAG worker_tag(void)
{
    LOCKTAG tag;

    SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, 0, 0, LOCK_CLASS);
    return tag;
}

static void launch_at_commit(XactEvent event, void *argument)
{
    if (!is_requested ||
        (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PARALLEL_PRE_COMMIT))
        return;
    is_requested = false;

    LOCKTAG tag = worker_tag();
    BackgroundWorker worker = ann_worker_template("ann_worker_main", "ann maintenance");

    worker.bgw_flags |= BGWORKER_BACKEND_DATABASE_CONNECTION;
    worker.bgw_main_arg = ObjectIdGetDatum(MyDatabaseId);
    if (ann_lock_is_free(&tag, ShareLock))
        RegisterDynamicBackgroundWorker(&worker, nullptr);
}

void ann_worker_request(Relation index)
{
    static bool is_registered;

    if (!ann_background_maintenance || RelationUsesLocalBuffers(index) || RecoveryInProgress())
        return;
    if (!is_registered)
        RegisterXactCallback(launch_at_commit, nullptr);
    is_registered = is_requested = true;
}

void ann_worker_request_if_due(Relation index, const AnnMeta *meta)
{
    if (!is_requested && ann_policy_is_due(meta))
        ann_worker_request(index);
}

static void watch_new_indexes(void)
{
    StartTransactionCommand();

    Relation catalog = table_open(RelationRelationId, AccessShareLock);
    SysScanDesc scan = systable_beginscan(catalog, InvalidOid, false, nullptr, 0, nullptr);
    HeapTuple tuple;

    while ((tuple = systable_getnext(scan))) {
        const FormData_pg_class *class = (Form_pg_class)GETSTRUCT(tuple);
        bool is_known;

        if (class->relkind != RELKIND_INDEX || class->relpersistence == RELPERSISTENCE_TEMP ||
            !ann_is_method(class->relam))
            continue;

        Watched *watched = hash_search(watched_indexes, &class->oid, HASH_ENTER, &is_known);

        if (!is_known)
            *watched = (Watched){.index = class->oid};
    }
    systable_endscan(scan);
    table_close(catalog, AccessShareLock);
    CommitTransactionCommand();
}

static AnnPace choose_pace(Watched *watched, uint64 version)
{
    bool is_quiet = version == watched->version;

    if (watched->due_since_ns == 0)
        watched->due_since_ns = ann_clock_ns();
    watched->version = version;
    if (!is_quiet && ann_clock_ns() - watched->due_since_ns < PATIENCE_NS)
        return ANN_PACE_BUSY;
    watched->due_since_ns = 0;
    return ANN_PACE_QUIET;
}

static bool tend_open(Watched *watched, Relation table, Relation index, bool may_work)
{
    uint64 ids[ANN_MAX_PARTS];
    AnnMeta meta;

    if (!index->rd_index->indisvalid)
        return false;
    ann_meta_read(index, &meta);
    if (!ann_policy_is_due(&meta) && ann_policy_choose(&meta, ANN_PACE_QUIET, ids) == 0 &&
        !ann_shrink_is_due(table, index, &meta))
        return false;
    if (may_work && ConditionalLockRelation(table, ShareUpdateExclusiveLock) &&
        ConditionalLockRelation(index, ShareUpdateExclusiveLock)) {
        pgstat_report_activity(STATE_RUNNING,
                               psprintf("maintaining index %s", RelationGetRelationName(index)));
        ann_yield_to_waiters(table, index);

        AnnUpkeep upkeep =
            ann_maintain_index(table, index, choose_pace(watched, meta.header.version));

        watched->has_failed = upkeep == ANN_UPKEEP_NO_ENGINE || upkeep == ANN_UPKEEP_NO_LOCK;
        ann_yield_to_waiters(nullptr, nullptr);
    }
    return true;
}

/* Never queues for a lock. Returns whether the index needs another look. */
static bool tend_index(Watched *watched, bool may_work)
{
    Oid table_id = IndexGetRelation(watched->index, true);

    if (!OidIsValid(table_id))
        return false;
    if (!ConditionalLockRelationOid(table_id, AccessShareLock) ||
        !ConditionalLockRelationOid(watched->index, AccessShareLock))
        return true;

    Relation index = try_relation_open(watched->index, NoLock);

    if (!index)
        return false;

    Relation table = table_open(table_id, NoLock);
    bool is_due = tend_open(watched, table, index, may_work);

    table_close(table, NoLock);
    relation_close(index, NoLock);
    return is_due;
}

/* One index's error must not keep the others from their turn. */
static bool tend_in_transaction(Watched *watched, bool may_work)
{
    volatile bool is_due = true;

    SetCurrentStatementStartTimestamp();
    StartTransactionCommand();
    PG_TRY();
    {
        PushActiveSnapshot(GetTransactionSnapshot());
        is_due = tend_index(watched, may_work);
        PopActiveSnapshot();
        CommitTransactionCommand();
    }
    PG_CATCH();
    {
        HOLD_INTERRUPTS();
        ann_yield_to_waiters(nullptr, nullptr);
        watched->has_failed = geterrcode() != ERRCODE_LOCK_NOT_AVAILABLE;
        if (watched->has_failed)
            EmitErrorReport();
        AbortOutOfAnyTransaction();
        FlushErrorState();
        RESUME_INTERRUPTS();
    }
    PG_END_TRY();
    pgstat_report_activity(STATE_IDLE, nullptr);
    has_any_failed |= watched->has_failed;
    return is_due;
}

static bool tend_all(bool may_work)
{
    HASH_SEQ_STATUS cursor;
    List *indexes = NIL;
    Watched *watched;
    ListCell *cell;
    bool is_any_due = false;

    watch_new_indexes();
    /* A hash table's cursor does not survive a commit. */
    hash_seq_init(&cursor, watched_indexes);
    while ((watched = hash_seq_search(&cursor)))
        if (!watched->has_failed)
            indexes = lappend(indexes, watched);
    foreach (cell, indexes)
        is_any_due |= tend_in_transaction(lfirst(cell), may_work);
    list_free(indexes);
    return is_any_due;
}

static bool pause_between_rounds(void)
{
    ann_pause_ms(ROUND_PAUSE_MS);
    if (ConfigReloadPending) {
        ConfigReloadPending = false;
        ProcessConfigFile(PGC_SIGHUP);
    }
    return ann_background_maintenance && !ann_database_is_wanted();
}

static void start_session(Oid database)
{
    HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(Watched)};

    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    pqsignal(SIGTERM, die);
    BackgroundWorkerUnblockSignals();
    BackgroundWorkerInitializeConnectionByOid(database, InvalidOid, 0);
    SetConfigOption("default_transaction_isolation", "read committed", PGC_SUSET, PGC_S_OVERRIDE);
#if PG_VERSION_NUM >= 170000
    SetConfigOption("transaction_timeout", "0", PGC_SUSET, PGC_S_OVERRIDE);
#endif
    watched_indexes = hash_create("ann indexes", 64, &options, HASH_ELEM | HASH_BLOBS);
}

void ann_worker_main(Datum argument)
{
    start_session(DatumGetObjectId(argument));

    LOCKTAG tag = worker_tag();

    /* Writers skip their request while the lock is held, so look once more after letting go. */
    while (LockAcquire(&tag, ExclusiveLock, true, true) != LOCKACQUIRE_NOT_AVAIL) {
        while (tend_all(true))
            if (!pause_between_rounds())
                return;
        for (int round = 0; has_any_failed && round < FAILURE_PAUSE_ROUNDS; round++)
            if (!pause_between_rounds())
                return;
        LockRelease(&tag, ExclusiveLock, true);
        if (!pause_between_rounds() || !tend_all(false))
            return;
    }
}
