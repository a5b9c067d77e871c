/* Rewrites parts of an index as one new segment, trained afresh. */
#ifndef ANN_MERGE_H
#define ANN_MERGE_H

#include "utils/rel.h"

/* The parts are closed, and the caller is the only maintainer. False without an engine. */
bool ann_merge(Relation table, Relation index, const uint64 *ids, int n_ids);

#endif
