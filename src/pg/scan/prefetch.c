/*
 * Chooses the candidates whose reads start together. Each lies on pages of its own, so one by one
 * they would wait for the disk, or for many cache misses, in turn.
 */
#include "postgres.h"

#include "pg/peek.h"
#include "pg/scan/ahead.h"
#include "pg/scan/scan.h"

/* Beyond a round's first rows, nothing says how many more the scan will take. */
#define LATER_ROWS 16

typedef struct RowGroup {
    ItemPointerData tids[ANN_PEEK_GROUP];
    bool needs_value[ANN_PEEK_GROUP];
    uint32 count;
} RowGroup;

static bool overlaps_next(const AnnAnswer *answer, uint32 i)
{
    return i + 1 < answer->result.n_candidates &&
           answer->candidates[i].upper > answer->candidates[i + 1].lower;
}

static void add_candidates(const AnnScan *scan, RowGroup *group, const AnnAnswer *answer, uint32 first,
                           uint32 count)
{
    uint32 end = Min(first + count, answer->result.n_candidates);

    for (uint32 i = first; i < end; i++, group->count++) {
        group->tids[group->count] = ann_tid_unpack(answer->candidates[i].tid);
        group->needs_value[group->count] =
            !scan->conditions->filter && (scan->needs_distances || overlaps_next(answer, i) ||
                                          (i > 0 && overlaps_next(answer, i - 1)));
    }
}

void ann_prefetch_candidates(AnnScan *scan)
{
    AnnRound *round = &scan->search.round;

    if (round->next < round->n_prefetched)
        return;

    const AnnAnswer *answers = &round->answer;
    uint32 n_answers = 1;
    uint32 n_certain = answers->result.exact ? round->k : answers->result.window;
    uint32 count = round->next < n_certain ? Min(n_certain - round->next, ANN_PEEK_GROUP) : LATER_ROWS;
    RowGroup group;

    if (round->next == 0 && round->was_read_ahead)
        n_answers = ann_ahead_preview(scan->guide->ahead, ANN_PEEK_GROUP / count, &answers);
    round->n_prefetched = round->next + count;
    group.count = 0;
    for (uint32 i = 0; i < n_answers; i++)
        add_candidates(scan, &group, &answers[i], round->next, count);
    if (group.count > 0)
        ann_fetcher_prefetch(ann_row_fetcher(scan), group.tids, group.needs_value, group.count);
}
