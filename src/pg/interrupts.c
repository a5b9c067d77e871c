#include "postgres.h"

#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "storage/lmgr.h"
#include "utils/wait_event.h"

#include "pg/interrupts.h"
#include "protocol/clock.h"

static Relation yielding_table;
static Relation yielding_index;
static int64 next_look_ns;

void ann_yield_to_waiters(Relation table, Relation index)
{
    yielding_table = table;
    yielding_index = index;
}

bool ann_lock_is_free(const LOCKTAG *tag, LOCKMODE mode)
{
    return LockAcquire(tag, mode, true, true) != LOCKACQUIRE_NOT_AVAIL &&
           LockRelease(tag, mode, true);
}

bool ann_database_is_wanted(void)
{
    LOCKTAG tag;

    SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, MyDatabaseId, 0);
    return !ann_lock_is_free(&tag, RowExclusiveLock);
}

void ann_check_for_interrupts(void)
{
    CHECK_FOR_INTERRUPTS();
    if (!yielding_table || ann_clock_ns() < next_look_ns)
        return;
    next_look_ns = ann_clock_ns() + ANN_YIELD_INTERVAL_MS / 2 * ANN_NS_PER_MS;
    if (LockHasWaitersRelation(yielding_table, ShareUpdateExclusiveLock) ||
        LockHasWaitersRelation(yielding_index, ShareUpdateExclusiveLock) ||
        ann_database_is_wanted())
        ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE),
                        errmsg("maintenance of index \"%s\" gave way to another statement",
                               RelationGetRelationName(yielding_index))));
}

void ann_pause_ms(long milliseconds)
{
    (void)WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, milliseconds,
                    PG_WAIT_EXTENSION);
    ResetLatch(MyLatch);
    ann_check_for_interrupts();
}
