#include "postgres.h"

#include "access/xact.h"

#include "pg/build/maintain.h"
#include "pg/build/merge.h"
#include "pg/build/shrink.h"
#include "pg/owner.h"
#include "pg/store/parts.h"

#define MAX_CLOSED_LOGS 2

/* Closes the open log for the merge, or leaves it out if failed merges are piling up logs. */
static int close_log(Relation index, const AnnMeta *meta, uint64 *ids, int n_ids)
{
    int log = ann_meta_find_state(meta, ANN_PART_OPEN);
    int n_kept = 0;

    if (log < 0)
        return n_ids;
    if (ann_parts_count_closed_logs(meta) < MAX_CLOSED_LOGS) {
        ann_parts_close_log(index);
        return n_ids;
    }
    for (int i = 0; i < n_ids; i++)
        if (ids[i] != meta->parts[log].summary.id)
            ids[n_kept++] = ids[i];
    return n_kept;
}

static AnnUpkeep maintain(Relation table, Relation index, AnnPace pace)
{
    uint64 ids[ANN_MAX_PARTS];
    AnnMeta meta;

    ann_meta_read(index, &meta);
    if (ann_meta_find_state(&meta, ANN_PART_PENDING) >= 0)
        ann_parts_discard_pending(index);

    int n_ids = ann_policy_choose(&meta, pace, ids);

    if (n_ids > 0) {
        n_ids = close_log(index, &meta, ids, n_ids);
        if (!ann_merge(table, index, ids, n_ids))
            return ANN_UPKEEP_NO_ENGINE;
    }
    if (pace != ANN_PACE_BUSY && !ann_shrink(table, index) && n_ids == 0)
        return ANN_UPKEEP_NO_LOCK;
    return n_ids > 0 ? ANN_UPKEEP_MERGED : ANN_UPKEEP_NO_MERGE;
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
