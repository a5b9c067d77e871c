/*
 * First rounds that were searched in a block, before their scans asked for them. A scan takes an
 * answer only if it has the very same question, so a wrong guess costs nothing but time.
 */
#ifndef ANN_AHEAD_H
#define ANN_AHEAD_H

#include "pg/column.h"
#include "pg/link/ask.h"

typedef struct AnnAhead AnnAhead;

AnnAhead *ann_ahead_create(void);

/* The most queries worth a block, going by what the scan last asked. 0 if it has asked nothing. */
uint32 ann_ahead_most_queries(const AnnAhead *ahead);
/* Searches as the scan last did, for each vector that is not NULL and that a device can rank. */
void ann_ahead_search(AnnAhead *ahead, Relation index, const AnnVector *const *vectors,
                      uint32 n_vectors);
/* Says which of those vectors the next scan is expected to have. */
void ann_ahead_seek(AnnAhead *ahead, uint32 position);
/* How many answers of the latest block were taken. */
uint32 ann_ahead_count_taken(const AnnAhead *ahead);

/* For a scan's first round. The candidates are palloc'd. */
bool ann_ahead_take(AnnAhead *ahead, const AnnQuestion *question, uint32 dims, AnnAnswer *answer);
/* The scan's mask is about to go. */
void ann_ahead_forget(AnnAhead *ahead);

#endif
