/* Asks the engine for candidates, loading the index and outlasting restarts as needed. */
#ifndef ANN_ASK_H
#define ANN_ASK_H

#include "pg/store/meta.h"

typedef struct AnnQuestion {
    AnnSearchParams params;
    const float *queries; /* prepared, ranked rows of the index's width */
    uint32 n_queries;
    uint32 n_mask_tids; /* 0 for no mask */
    const AnnTid *mask; /* as protocol/message.h describes it */
    AnnTid left_out;    /* likewise */
} AnnQuestion;

typedef struct AnnAnswer {
    AnnSearchResult result;
    AnnCandidate *candidates; /* palloc'd */
} AnnAnswer;

/*
 * Gives an answer for each query. The header must have been read after the snapshot was taken.
 * Returns false if the engine cannot help, and the caller searches alone.
 */
bool ann_ask(Relation index, const AnnMetaHeader *header, const AnnQuestion *question,
             AnnAnswer *answers);

/*
 * Carries one question at a time on a connection of its own, so that the backend can go on working.
 * It lasts as long as the current memory context.
 */
typedef struct AnnCourier AnnCourier;

AnnCourier *ann_courier_create(void);
void ann_courier_send(AnnCourier *courier, Relation index, const AnnMetaHeader *header,
                      const AnnQuestion *question);
/* Returns false if nothing was sent or anything is amiss, which is then for ann_ask() to handle. */
bool ann_courier_collect(AnnCourier *courier, AnnAnswer *answers);
void ann_courier_abandon(AnnCourier *courier);

#endif
