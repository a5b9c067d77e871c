/* Keeps the k lowest hits, by key and then by row, in the array where they will be returned. */
#ifndef ANN_CPU_BEST_H
#define ANN_CPU_BEST_H

#include "device/device.h"

typedef struct AnnBest {
    AnnHit *hits; /* once full, a heap with the highest on top */
    size_t k;
    size_t count;
    float limit; /* no higher key can enter */
} AnnBest;

AnnBest ann_best_start(AnnHit *hits, size_t k);
void ann_best_insert(AnnBest *best, AnnHit hit);
/* Sorts the hits and marks the places left over. */
void ann_best_finish(AnnBest *best);

static inline void ann_best_offer(AnnBest *best, AnnHit hit, const uint32_t *dead)
{
    if (hit.key <= best->limit && !(dead && dead[hit.row / 32] >> hit.row % 32 & 1))
        ann_best_insert(best, hit);
}

#endif
