/* The background worker that keeps one engine running for the cluster. */
#ifndef ANN_SUPERVISOR_H
#define ANN_SUPERVISOR_H

#include "postmaster/bgworker.h"

/* Asks for a supervisor; a second one leaves at once. NULL if no worker can be had. */
BackgroundWorkerHandle *ann_supervisor_request(void);

/* What ann's workers have in common. */
BackgroundWorker ann_worker_template(const char *function, const char *type);

extern PGDLLEXPORT void ann_supervisor_main(Datum argument);

#endif
