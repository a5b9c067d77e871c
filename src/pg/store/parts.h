/*
 * Replacing parts. New ones stay pending until one metapage change publishes them and removes the
 * old, so searches and crashes see one set or the other. Callers are the index's only maintainer.
 */
#ifndef ANN_PARTS_H
#define ANN_PARTS_H

#include "pg/store/meta.h"

/* Adds a segment as a pending part, with pages for its bytes. */
void ann_parts_reserve(Relation index, const AnnMetaPart *segment);
void ann_parts_publish(Relation index, const uint64 *replaced_ids, int n_replaced);
/* Frees what a failed or crashed maintainer left. */
void ann_parts_discard_pending(Relation index);
/* Later inserts start a new log. Leaves the metapage as it then was in meta. */
void ann_parts_close_log(Relation index, AnnMeta *meta);

#endif
