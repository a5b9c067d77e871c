#include "cpu/best.h"

#include <math.h>

#define FEW_HITS 12

/* Returns the place of a hit that has only lower ones before it, and higher ones after. */
static size_t partition(AnnKeptHit *hits, size_t count)
{
    /* No order of arrival makes a hashed choice bad every time. */
    size_t chosen = (size_t)((hits[0].order + count) * 0x9E3779B97F4A7C15U >> 32) * count >> 32;
    AnnKeptHit pivot = hits[chosen];
    size_t n_lower = 0;

    hits[chosen] = hits[count - 1];
    /* Without a branch, since none could be predicted. */
    for (size_t i = 0; i < count - 1; i++) {
        AnnKeptHit hit = hits[i];

        hits[i] = hits[n_lower];
        hits[n_lower] = hit;
        n_lower += hit.order < pivot.order;
    }
    hits[count - 1] = hits[n_lower];
    hits[n_lower] = pivot;
    return n_lower;
}

static void sort_few(AnnKeptHit *hits, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        AnnKeptHit hit = hits[i];
        size_t hole = i;

        for (; hole > 0 && hits[hole - 1].order > hit.order; hole--)
            hits[hole] = hits[hole - 1];
        hits[hole] = hit;
    }
}

/* Puts the lowest n_wanted in order at the front. */
static void sort_front(AnnKeptHit *hits, size_t count, size_t n_wanted)
{
    while (count > FEW_HITS) {
        size_t place = partition(hits, count);

        if (place + 1 < n_wanted)
            sort_front(hits + place + 1, count - place - 1, n_wanted - place - 1);
        count = place;
    }
    sort_few(hits, count);
}

AnnBest ann_best_start(void *memory, size_t k)
{
    /* No key compares as at most NaN. */
    return (AnnBest){.kept = memory, .k = k, .limit = k > 0 ? INFINITY : NAN};
}

void ann_best_halve(AnnBest *best)
{
    size_t last = best->k - 1;

    for (size_t first = 0, end = best->count; end > first + 1;) {
        size_t place = first + partition(best->kept + first, end - first);

        if (place <= last)
            first = place + 1;
        if (place >= last)
            end = place;
    }
    best->count = best->k;
    best->limit = ann_ordered_score(best->kept[last].order);
}

void ann_best_finish(AnnBest *best, AnnHit *hits, size_t n_places)
{
    size_t count = ANN_MIN(best->count, best->k);

    sort_front(best->kept, best->count, count);
    for (size_t i = 0; i < count; i++) {
        AnnKeptHit hit = best->kept[i];

        hits[i] = (AnnHit){ann_ordered_score(hit.order), hit.slack, (uint32_t)hit.order};
    }
    for (size_t i = count; i < n_places; i++)
        hits[i] = (AnnHit){.key = INFINITY, .slack = INFINITY, .row = ANN_NO_ROW};
}
