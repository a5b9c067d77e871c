#include "postgres.h"

#include "access/xact.h"

#include "pg/build/maintain.h"
#include "pg/build/merge.h"
#include "pg/build/shrink.h"
#include "pg/owner.h"
#include "pg/store/parts.h"

#define MAX_CLOSED_LOGS 2

/* Failed merges must not pile up closed logs, so beyond a few, those are sealed first. */
static bool seal_old_logs(Relation table, Relation index)
{
    uint64 ids[ANN_MAX_PARTS];
    int n_ids = 0;
    AnnMeta meta;

    ann_meta_read(index, &meta);
    for (const AnnMetaPart *part = meta.parts; part < meta.parts + meta.header.n_parts; part++)
        if (part->summary.kind == ANN_PART_LOG && part->state == ANN_PART_CLOSED)
            ids[n_ids++] = part->summary.id;
    return n_ids < MAX_CLOSED_LOGS || ann_merge(table, index, ids, n_ids);
}

static AnnUpkeep merge_parts(Relation table, Relation index, AnnPace pace)
{
    uint64 ids[ANN_MAX_PARTS];
    AnnMeta meta;

    ann_meta_read(index, &meta);
    if (ann_meta_find_state(&meta, ANN_PART_PENDING) >= 0)
        ann_parts_discard_pending(index);
    if (ann_policy_choose(&meta, pace, ids) == 0)
        return ANN_UPKEEP_NO_MERGE;
    if (!seal_old_logs(table, index))
        return ANN_UPKEEP_NO_ENGINE;
    ann_parts_close_log(index, &meta);

    int n_ids = ann_policy_choose(&meta, pace, ids);

    return n_ids == 0 || ann_merge(table, index, ids, n_ids) ? ANN_UPKEEP_MERGED
                                                             : ANN_UPKEEP_NO_ENGINE;
}

static AnnUpkeep maintain(Relation table, Relation index, AnnPace pace)
{
    AnnUpkeep upkeep = merge_parts(table, index, pace);
    AnnMeta meta;

    ann_meta_read(index, &meta);
    /* While rows keep coming, the free pages will soon be used again. */
    if (upkeep == ANN_UPKEEP_NO_ENGINE || pace == ANN_PACE_BUSY || ann_policy_is_due(&meta))
        return upkeep;
    return ann_shrink(table, index) || upkeep == ANN_UPKEEP_MERGED ? upkeep : ANN_UPKEEP_NO_LOCK;
}

AnnUpkeep ann_maintain_index(Relation table, Relation index, AnnPace pace)
{
    AnnIdentity caller = ann_become_owner(table);
    AnnUpkeep upkeep = maintain(table, index, pace);

    ann_restore_identity(caller);
    return upkeep;
}

void ann_maintain_temporary(Relation table, Relation index)
{
    AnnMeta meta;

    ann_meta_read(index, &meta);
    if (ann_policy_is_due(&meta) && !IsInParallelMode())
        ann_maintain_index(table, index, ANN_PACE_QUIET);
}
