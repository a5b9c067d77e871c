/*
 * First rounds that were searched in a block, before their scans asked for them. A scan takes an
 * answer only if it has the very same question, so a wrong guess costs nothing but time.
 *
 * There are two blocks: the one in use, and the next, which the engine searches meanwhile.
 */
#ifndef ANN_AHEAD_H
#define ANN_AHEAD_H

#include "pg/column.h"
#include "pg/link/ask.h"

typedef struct AnnAhead AnnAhead;

/* It lasts as long as the current memory context. */
AnnAhead *ann_ahead_create(Relation index);

/* The most queries worth a block, going by what the scan last asked. 0 if it has asked nothing. */
uint32 ann_ahead_most_queries(const AnnAhead *ahead);
/*
 * Makes the next block, which asks what the scan last did of each vector that is not NULL and that
 * a device can rank. It is sent at once if it will not be needed for a while. The vectors must
 * last as long as the block is in use.
 */
void ann_ahead_prepare(AnnAhead *ahead, const AnnVector *const *vectors, uint32 n_vectors,
                       bool is_early);
/* Gets the next block's answers, and puts it to use. */
void ann_ahead_advance(AnnAhead *ahead);
/* Says which vector of the block in use the next scan is expected to have. */
void ann_ahead_seek(AnnAhead *ahead, uint32 position);
uint32 ann_ahead_count_taken(const AnnAhead *ahead);

/*
 * If this is the expected vector itself, gives its prepared query and the header that the block was
 * searched under. The query lasts as long as the vector. Otherwise NULL.
 */
const float *ann_ahead_query(const AnnAhead *ahead, const AnnVector *vector, AnnMetaHeader *header);
/* For a scan's first round. The candidates are palloc'd. */
bool ann_ahead_take(AnnAhead *ahead, const AnnQuestion *question, uint32 dims, AnnAnswer *answer);
/*
 * For prefetching, gives up to so many answers from the one just taken on. Gives none if an earlier
 * call has given that one.
 */
uint32 ann_ahead_preview(AnnAhead *ahead, uint32 most, const AnnAnswer **answers);
/* The scan's mask is about to go. */
void ann_ahead_forget(AnnAhead *ahead);

#endif
