/* The entries of a part, as its pages have them. */
#ifndef ANN_ENTRIES_H
#define ANN_ENTRIES_H

#include "pg/store/meta.h"

/* vector is NULL unless the entry is a ranked one in a log. */
typedef void AnnEntryVisitor(void *context, uint32 number, const AnnEntry *entry,
                             const float *vector);

/*
 * Visits the published entries that have no tombstone. Returns false, perhaps after some, if a page
 * has been moved or given up since meta was read.
 */
bool ann_entries_visit_all(Relation index, const AnnMeta *meta, AnnEntryVisitor *visit,
                           void *context);
/* The same for only the wild and blank ones, at little cost where there are none. */
bool ann_entries_visit_unranked(Relation index, const AnnMeta *meta, AnnEntryVisitor *visit,
                                void *context);
/* One part, for a caller whose ShareUpdateExclusiveLock on the table keeps every part in place. */
void ann_entries_visit_locked(Relation index, const AnnMeta *meta, int part, AnnEntryVisitor *visit,
                              void *context);

/* Appends an entry and its vector to the open log. Leaves the metapage as it then was in meta. */
void ann_entries_append(Relation index, const AnnEntry *entry, size_t bytes, AnnMeta *meta);
/* Writes tombstones for entries that have none. */
void ann_entries_bury(Relation index, uint64 part_id, const uint32 *numbers, size_t n_numbers);

static inline uint32 ann_entries_dead(const AnnMetaPart *part)
{
    return part->summary.bytes[ANN_STREAM_TOMBSTONES] / sizeof(uint32);
}

static inline uint32 ann_entries_live(const AnnMetaPart *part)
{
    return part->summary.n_entries - ann_entries_dead(part);
}

#endif
