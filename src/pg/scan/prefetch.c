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

/* Whether the row before is likely to settle within this one's bounds. Most settle mid-way. */
static bool is_contested(const AnnAnswer *answer, uint32 i)
{
    const AnnCandidate *candidates = answer->candidates;

    return i > 0 && (candidates[i - 1].lower + candidates[i - 1].upper) / 2 > candidates[i].lower;
}

static bool needs_value(const AnnScan *scan, const AnnAnswer *answer, uint32 i)
{
    const AnnCandidate *candidates = answer->candidates;

    if (scan->conditions->filter)
        return false;
    return scan->needs_distances || is_contested(answer, i) ||
           (i + 1 < answer->result.n_candidates && candidates[i].upper > candidates[i + 1].lower);
}

/* Where the group that starts at the round's next candidate ends, in this answer. */
static uint32 find_end(const AnnRound *round, const AnnAnswer *answer)
{
    const AnnSearchResult *result = &answer->result;
    uint32 most = Min(round->next + ANN_PEEK_GROUP, result->n_candidates);
    uint32 end = result->exact ? round->k : result->window;

    if (end <= round->next)
        end = round->next + LATER_ROWS;
    while (result->exact && end < most && is_contested(answer, end))
        end++;
    return Min(end, most);
}

static void prefetch_group(AnnScan *scan, RowGroup *group)
{
    if (group->count > 0)
        ann_fetcher_prefetch(ann_row_fetcher(scan), group->tids, group->needs_value, group->count);
    group->count = 0;
}

static void add_answer(AnnScan *scan, RowGroup *group, const AnnAnswer *answer)
{
    const AnnRound *round = &scan->search.round;
    uint32 end = find_end(round, answer);

    for (uint32 i = round->next; i < end; i++) {
        group->tids[group->count] = ann_tid_unpack(answer->candidates[i].tid);
        group->needs_value[group->count] = needs_value(scan, answer, i);
        if (++group->count == ANN_PEEK_GROUP)
            prefetch_group(scan, group);
    }
}

void ann_prefetch_candidates(AnnScan *scan)
{
    AnnRound *round = &scan->search.round;
    const AnnAnswer *answers = &round->answer;
    uint32 n_answers = 1;
    RowGroup group;

    if (round->next < round->n_prefetched)
        return;
    round->n_prefetched = find_end(round, answers);
    /* One search has too few rows to keep the memory busy, so those after it join in. */
    if (round->next == 0 && round->was_read_ahead)
        n_answers =
            ann_ahead_preview(scan->guide->ahead, ANN_PEEK_GROUP / round->n_prefetched, &answers);
    group.count = 0;
    for (uint32 i = 0; i < n_answers; i++)
        add_answer(scan, &group, &answers[i]);
    prefetch_group(scan, &group);
}
