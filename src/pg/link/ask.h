/* Asks the engine for candidates, loading the index and outlasting restarts as needed. */
#ifndef ANN_ASK_H
#define ANN_ASK_H

#include "pg/store/meta.h"

typedef struct AnnAnswer {
    AnnSearchResult result;
    AnnCandidate *candidates; /* palloc'd */
} AnnAnswer;

/*
 * The queries are prepared, ranked rows of the index's width. The header must have been read after
 * the snapshot was taken. Returns false if the engine cannot help, and the caller searches alone.
 */
bool ann_ask(Relation index, const AnnMetaHeader *header, const AnnSearchParams *params,
             const float *queries, uint32 n_queries, AnnAnswer *answers);

#endif
