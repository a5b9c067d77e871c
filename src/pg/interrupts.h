/* Where long loops stop: for a cancel and, in background maintenance, for a user's statement. */
#ifndef ANN_INTERRUPTS_H
#define ANN_INTERRUPTS_H

#include "storage/lock.h"
#include "utils/rel.h"

#define ANN_YIELD_INTERVAL_MS 50

void ann_check_for_interrupts(void);
void ann_pause_ms(long milliseconds);

/*
 * From now on a check raises ERRCODE_LOCK_NOT_AVAILABLE if someone waits for our maintenance locks
 * on these, or wants the database to itself. NULLs end that.
 */
void ann_yield_to_waiters(Relation table, Relation index);
/* Someone is dropping, renaming, moving or copying the database, and waits for its sessions. */
bool ann_database_is_wanted(void);
/* Whether a lock could be had at once. Leaves it as it was. */
bool ann_lock_is_free(const LOCKTAG *tag, LOCKMODE mode);

#endif
