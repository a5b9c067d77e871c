/*
 * Replacing parts. New ones stay pending until one metapage change publishes them and removes the
 * old, so searches and crashes see one set or the other. Callers are the index's only maintainer.
 */
#ifndef ANN_PARTS_H
#define ANN_PARTS_H

#include "pg/store/meta.h"

/* Adds a pending part like the model, with pages for its streams. Returns its position in meta. */
int ann_parts_reserve(Relation index, const AnnMetaPart *model, AnnMeta *meta);
void ann_parts_publish(Relation index, const uint64 *replaced_ids, int n_replaced);
/* Frees what a failed or crashed maintainer left. */
void ann_parts_discard_pending(Relation index);
/* Later inserts start a new log. */
void ann_parts_close_log(Relation index);
int ann_parts_count_closed_logs(const AnnMeta *meta);

#endif
