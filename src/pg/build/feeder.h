/*
 * Sends rows to a build in the engine, and writes the segments that come back as pending parts.
 * Several processes may feed one build. Memory stays at one batch, however many rows there are.
 */
#ifndef ANN_FEEDER_H
#define ANN_FEEDER_H

#include "pg/column.h"

typedef struct AnnFeeder AnnFeeder;

enum {
    ANN_PHASE_SCAN = 2,
    ANN_PHASE_TRAIN = 3,
    ANN_PHASE_WRITE = 4,
};

/*
 * Each gives NULL if there is no engine. A feeder has its own connection, which closes with the
 * current memory context. expected_rows is 0 if unknown.
 */
AnnFeeder *ann_feeder_start(Relation index, uint64 expected_rows);
AnnFeeder *ann_feeder_join(Relation index, uint64 build_id);
uint64 ann_feeder_build_id(const AnnFeeder *feeder);

/* vector is NULL for a NULL. */
void ann_feeder_add_value(AnnFeeder *feeder, const ItemPointerData *tid, const AnnVector *vector);
void ann_feeder_add_entry(AnnFeeder *feeder, const AnnEntry *entry, const float *vector);

/* These return false if the engine stopped at any point, which loses the whole build. */
bool ann_feeder_flush(AnnFeeder *feeder);
/* For the feeder that started the build, once all others have flushed. */
bool ann_feeder_finish(AnnFeeder *feeder, bool reports_progress, int max_workers);

/*
 * Once the parts are published, loads the index with the last segment as it lies on the device, so
 * that no search waits for it to be read back. If that fails, the next search loads it.
 */
void ann_feeder_load(AnnFeeder *feeder);
/* Whether the engine holds a copy of the index. */
bool ann_feeder_is_resident(AnnFeeder *feeder);

#endif
