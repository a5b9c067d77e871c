/* The access methods' callbacks, which all methods share. */
#ifndef ANN_HANDLER_H
#define ANN_HANDLER_H

#include "access/amapi.h"
#include "nodes/execnodes.h"
#include "nodes/pathnodes.h"
#include "utils/rel.h"

#include "pg/column.h"

/* The kind of segment that the index's method builds. */
AnnPartKind ann_method_kind(Relation index);
bool ann_is_method(Oid access_method);
bool ann_is_index(Relation relation);

IndexBuildResult *ann_build(Relation table, Relation index, IndexInfo *info);
void ann_build_empty(Relation index);
char *ann_build_phase_name(int64 phase);

bool ann_insert(Relation index, Datum *values, bool *is_null, ItemPointer tid, Relation table,
                IndexUniqueCheck unique_check, bool is_unchanged, IndexInfo *info);
/* vector is NULL for a NULL. */
void ann_insert_vector(Relation index, const ItemPointerData *tid, const AnnVector *vector);

IndexBulkDeleteResult *ann_bulk_delete(IndexVacuumInfo *info, IndexBulkDeleteResult *stats,
                                       IndexBulkDeleteCallback is_dead, void *state);
IndexBulkDeleteResult *ann_vacuum_cleanup(IndexVacuumInfo *info, IndexBulkDeleteResult *stats);

IndexScanDesc ann_scan_begin(Relation index, int n_keys, int n_order_keys);
void ann_scan_restart(IndexScanDesc descriptor, ScanKey keys, int n_keys, ScanKey order_keys,
                      int n_order_keys);
bool ann_scan_next(IndexScanDesc descriptor, ScanDirection direction);
void ann_scan_end(IndexScanDesc descriptor);

void ann_cost_estimate(PlannerInfo *root, IndexPath *path, double loop_count, Cost *startup_cost,
                       Cost *total_cost, Selectivity *selectivity, double *correlation,
                       double *pages);

#endif
