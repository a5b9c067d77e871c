/* VACUUM only writes tombstones. Maintenance, which its table lock keeps out, frees the space. */
#include "postgres.h"

#include "commands/vacuum.h"

#include "pg/build/shrink.h"
#include "pg/build/worker.h"
#include "pg/fetch.h"
#include "pg/handler.h"
#include "pg/store/entries.h"
#include "pg/store/space.h"

/* Inserts wait while a batch is written. */
#define BATCH_TOMBSTONES 4096
#define ENTRIES_PER_DELAY_POINT 1024

typedef struct Sweep {
    Relation index;
    IndexBulkDeleteCallback is_dead;
    void *state;
    IndexBulkDeleteResult *stats;
    uint64 part_id;
    size_t n_dead;
    uint32 dead[BATCH_TOMBSTONES];
} Sweep;

static void bury(Sweep *sweep)
{
    if (sweep->n_dead > 0)
        ann_entries_bury(sweep->index, sweep->part_id, sweep->dead, sweep->n_dead);
    sweep->stats->tuples_removed += (double)sweep->n_dead;
    sweep->n_dead = 0;
}

static void sweep_entry(void *context, uint32 number, const AnnEntry *entry, const float *vector)
{
    Sweep *sweep = context;
    ItemPointerData tid = ann_tid_unpack(entry->tid);

    if (number % ENTRIES_PER_DELAY_POINT == 0)
#if PG_VERSION_NUM >= 180000
        vacuum_delay_point(false);
#else
        vacuum_delay_point();
#endif
    if (sweep->is_dead(&tid, sweep->state))
        sweep->dead[sweep->n_dead++] = number;
    if (sweep->n_dead == BATCH_TOMBSTONES)
        bury(sweep);
}

IndexBulkDeleteResult *ann_bulk_delete(IndexVacuumInfo *info, IndexBulkDeleteResult *stats,
                                       IndexBulkDeleteCallback is_dead, void *state)
{
    Sweep sweep = {.index = info->index,
                   .is_dead = is_dead,
                   .state = state,
                   .stats = stats ? stats : palloc0(sizeof(*stats))};
    AnnMeta meta;

    /* Entries added after this are for rows that were not dead when VACUUM passed them. */
    ann_meta_read(info->index, &meta);
    for (int part = 0; part < (int)meta.header.n_parts; part++) {
        if (meta.parts[part].state == ANN_PART_PENDING)
            continue;
        sweep.part_id = meta.parts[part].summary.id;
        ann_entries_visit_locked(info->index, &meta, part, sweep_entry, &sweep);
        bury(&sweep);
    }
    return sweep.stats;
}

IndexBulkDeleteResult *ann_vacuum_cleanup(IndexVacuumInfo *info, IndexBulkDeleteResult *stats)
{
    AnnMeta meta;

    ann_meta_read(info->index, &meta);
    ann_worker_request_if_due(info->index, &meta);
    /* A crash or a busy index may have cut the last shrinking short. */
    if (ann_shrink_is_due(info->heaprel, info->index, &meta))
        ann_worker_request(info->index);
    if (info->analyze_only)
        return stats;
    if (!stats)
        stats = palloc0(sizeof(*stats));
    stats->num_index_tuples = 0;
    for (uint32 part = 0; part < meta.header.n_parts; part++)
        if (meta.parts[part].state != ANN_PART_PENDING)
            stats->num_index_tuples += ann_entries_live(&meta.parts[part]);
    stats->num_pages = RelationGetNumberOfBlocks(info->index);
    stats->pages_free = stats->num_pages - Min(stats->num_pages, ann_space_used_pages(&meta));
    stats->pages_deleted = stats->pages_free;
    return stats;
}
