/*
 * Keeps the k lowest hits, by key and then by row. Hits pile up unordered, and the worse half goes
 * whenever there are twice k, so the average cost of a hit does not grow with k.
 */
#ifndef ANN_CPU_BEST_H
#define ANN_CPU_BEST_H

#include "cpu/ordered.h"
#include "device/device.h"

typedef struct AnnKeptHit {
    uint64_t order; /* of its key and row */
    float slack;
} AnnKeptHit;

typedef struct AnnBest {
    AnnKeptHit *kept;
    size_t k;
    size_t count;
    float limit; /* no higher key can enter */
} AnnBest;

static inline size_t ann_best_bytes(size_t k)
{
    return 2 * k * sizeof(AnnKeptHit);
}

AnnBest ann_best_start(void *memory, size_t k);
/* Drops all but the lowest k, of which there must be more. */
void ann_best_halve(AnnBest *best);
/* Writes the hits in order into k or more places, and marks those left over. */
void ann_best_finish(AnnBest *best, AnnHit *hits, size_t n_places);

static inline void ann_best_offer(AnnBest *best, AnnHit hit)
{
    if (!(hit.key <= best->limit))
        return;
    best->kept[best->count++] = (AnnKeptHit){ann_ordered(hit.key, hit.row), hit.slack};
    if (best->count == 2 * best->k)
        ann_best_halve(best);
}

#endif
