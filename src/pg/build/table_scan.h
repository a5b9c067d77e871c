/* The table scan of CREATE INDEX, in as many processes as are worthwhile. */
#ifndef ANN_TABLE_SCAN_H
#define ANN_TABLE_SCAN_H

#include "access/genam.h"
#include "nodes/execnodes.h"
#include "storage/shm_toc.h"

#include "pg/build/feeder.h"

int ann_table_scan_count_workers(Relation table, const IndexInfo *info);
/* Without a feeder the rows go to the log. Returns false if a worker lost the engine. */
bool ann_table_scan(Relation table, Relation index, IndexInfo *info, AnnFeeder *feeder,
                    int n_workers, IndexBuildResult *result);

extern PGDLLEXPORT void ann_table_scan_worker_main(dsm_segment *segment, shm_toc *contents);

#endif
