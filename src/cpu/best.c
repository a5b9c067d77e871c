#include "cpu/best.h"

#include <math.h>

static bool precedes(AnnHit a, AnnHit b)
{
    return a.key == b.key ? a.row < b.row : a.key < b.key;
}

static void sift_down(AnnHit *heap, size_t count, size_t hole, AnnHit hit)
{
    for (size_t child = 2 * hole + 1; child < count; child = 2 * hole + 1) {
        child += child + 1 < count && precedes(heap[child], heap[child + 1]);
        if (!precedes(hit, heap[child]))
            break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = hit;
}

static void make_heap(AnnHit *hits, size_t count)
{
    for (size_t i = count / 2; i-- > 0;)
        sift_down(hits, count, i, hits[i]);
}

AnnBest ann_best_start(AnnHit *hits, size_t k)
{
    /* No key compares as at most NaN. */
    return (AnnBest){.hits = hits, .k = k, .limit = k > 0 ? INFINITY : NAN};
}

void ann_best_insert(AnnBest *best, AnnHit hit)
{
    if (best->count < best->k) {
        best->hits[best->count++] = hit;
        if (best->count < best->k)
            return;
        make_heap(best->hits, best->k);
    } else if (precedes(hit, best->hits[0])) {
        sift_down(best->hits, best->k, 0, hit);
    }
    best->limit = best->hits[0].key;
}

void ann_best_finish(AnnBest *best)
{
    if (best->count < best->k)
        make_heap(best->hits, best->count);
    for (size_t end = best->count; end-- > 1;) {
        AnnHit last = best->hits[end];

        best->hits[end] = best->hits[0];
        sift_down(best->hits, end, 0, last);
    }
    for (size_t i = best->count; i < best->k; i++)
        best->hits[i] = (AnnHit){.key = INFINITY, .slack = INFINITY, .row = ANN_NO_ROW};
}
