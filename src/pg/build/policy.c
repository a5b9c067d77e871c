#include "postgres.h"

#include "pg/build/policy.h"
#include "pg/store/entries.h"

/* A part is rewritten when one entry in so many is dead. */
#define DEAD_SHARE 5
#define MIN_DEAD_ENTRIES 256

/* A segment joins a merge that is at least this share of its size, which bounds rewriting. */
static const uint64 join_shares[] = {
    [ANN_PACE_BUSY] = 2, [ANN_PACE_QUIET] = 8, [ANN_PACE_FULL] = UINT32_MAX};

static bool is_decayed(const AnnMetaPart *part, AnnPace pace)
{
    uint32 n_dead = ann_entries_dead(part);

    if (pace == ANN_PACE_FULL)
        return n_dead > 0;
    return n_dead >= MIN_DEAD_ENTRIES && n_dead >= part->summary.n_entries / DEAD_SHARE;
}

static bool needs_rewriting(const AnnMeta *meta, AnnPace pace)
{
    uint64 n_logged = 0;

    /* A segment needs a width. */
    if (meta->header.dims == 0)
        return false;
    for (uint32 i = 0; i < meta->header.n_parts; i++) {
        const AnnMetaPart *part = &meta->parts[i];

        if (part->state == ANN_PART_PENDING)
            continue;
        if (is_decayed(part, pace))
            return true;
        if (part->summary.kind == ANN_PART_LOG)
            n_logged += part->summary.n_entries;
    }
    return n_logged >= (pace == ANN_PACE_FULL ? 1 : ANN_MIN_TRAINED_ROWS);
}

bool ann_policy_is_due(const AnnMeta *meta)
{
    return needs_rewriting(meta, ANN_PACE_QUIET) ||
           ann_meta_find_state(meta, ANN_PART_PENDING) >= 0;
}

static int compare_live(const void *a, const void *b)
{
    uint32 first = ann_entries_live(a);
    uint32 second = ann_entries_live(b);

    return (first > second) - (first < second);
}

int ann_policy_choose(const AnnMeta *meta, AnnPace pace, uint64 *ids)
{
    AnnMetaPart others[ANN_MAX_PARTS];
    int n_others = 0;
    int n_chosen = 0;
    uint64 n_smaller = 0;

    for (uint32 i = 0; i < meta->header.n_parts; i++) {
        const AnnMetaPart *part = &meta->parts[i];

        if (part->state == ANN_PART_PENDING)
            continue;
        if (part->summary.kind == ANN_PART_LOG || is_decayed(part, pace)) {
            ids[n_chosen++] = part->summary.id;
            n_smaller += ann_entries_live(part);
        } else if (!part->is_full) {
            others[n_others++] = *part;
        }
    }

    /* The largest segment that the smaller parts add up to a share of takes them all in. */
    int n_joining = 0;

    /* cppcheck-suppress uninitvar ; an empty array is not read */
    qsort(others, n_others, sizeof(AnnMetaPart), compare_live);
    for (int i = 0; i < n_others; i++) {
        uint64 n_live = ann_entries_live(&others[i]);

        if (n_smaller > 0 && n_smaller >= n_live / join_shares[pace])
            n_joining = i + 1;
        n_smaller += n_live;
    }
    for (int i = 0; i < n_joining; i++)
        ids[n_chosen++] = others[i].summary.id;
    return n_joining > 1 || needs_rewriting(meta, pace) ? n_chosen : 0;
}
