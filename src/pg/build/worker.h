/* The short-lived background worker that maintains a database's indexes until nothing is due. */
#ifndef ANN_WORKER_H
#define ANN_WORKER_H

#include "pg/store/meta.h"

/* Asks for a worker when this transaction commits. Never fails for want of one. */
void ann_worker_request(Relation index);
/* Likewise, if the index has something to merge. */
void ann_worker_request_if_due(Relation index, const AnnMeta *meta);

extern PGDLLEXPORT void ann_worker_main(Datum argument);

#endif
