/* Calls that several files make, and whose form differs between versions of PostgreSQL. */
#ifndef ANN_COMPAT_H
#define ANN_COMPAT_H

#include "access/genam.h"

static inline IndexScanDesc ann_index_scan_begin(Relation table, Relation index, Snapshot snapshot,
                                                 int n_keys, int n_order_keys)
{
#if PG_VERSION_NUM >= 180000
    return index_beginscan(table, index, snapshot, nullptr, n_keys, n_order_keys);
#else
    return index_beginscan(table, index, snapshot, n_keys, n_order_keys);
#endif
}

#endif
