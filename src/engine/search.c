/* Frames queries, runs them on the device and turns its hits into candidates. */
#include <math.h>

#include "engine/part_state.h"
#include "engine/support/scope.h"

static uint32_t list_wild_rows(const AnnPart *part, AnnCandidate *candidates, uint32_t n_wanted)
{
    uint32_t count = 0;

    for (size_t i = 0; i < part->n_wild && count < n_wanted; i++)
        if (!part->wild[i].dead)
            candidates[count++] =
                (AnnCandidate){part->wild[i].tid, ANN_CANDIDATE_BOUNDED, -INFINITY, INFINITY};
    return count;
}

static uint32_t list_hits(const AnnPart *part, const AnnQueryFrame *query, AnnCandidateKind kind,
                          const AnnHit *hits, uint32_t n_hits, AnnCandidate *candidates)
{
    uint32_t count = 0;

    /* Apart from the arithmetic, so that the cache misses overlap. */
    for (; count < n_hits && hits[count].row < part->n_ranked; count++)
        candidates[count].tid = part->tids[hits[count].row];
    for (size_t i = 0; i < count; i++) {
        candidates[i].kind = kind;
        ann_frame_bounds(&part->frame, query, hits[i], &candidates[i]);
    }
    return count;
}

static AnnStatus run_batch(AnnQueue *queue, const AnnPart *part, const AnnEffort *effort,
                           const AnnBatch *batch)
{
    if (part->kind != ANN_PART_IVFPQ)
        return queue->device->flat_search(queue, &part->flat, batch);

    AnnProbe probe = effort->probe;

    probe.exact = effort->exact;
    probe.n_probes = probe.exact ? part->ivfpq.n_lists
                                 : ANN_MIN(ANN_MAX(probe.n_probes, 1), part->ivfpq.n_lists);
    return queue->device->pq_search(queue, &part->ivfpq, &probe, batch);
}

AnnStatus ann_part_search(AnnQueue *queue, const AnnPart *part, const AnnEffort *effort,
                          const float *const *queries, uint32_t n_queries, uint32_t n_wanted,
                          AnnCandidate *candidates, uint32_t *n_found)
{
    uint32_t n_wild = ANN_MIN(n_wanted, ann_part_live_wild_rows(part));
    uint32_t k = ANN_MIN(n_wanted - n_wild, effort->mask.n_ranked);

    for (size_t q = 0; q < n_queries; q++)
        n_found[q] = list_wild_rows(part, candidates + q * n_wanted, n_wild);
    if (k == 0 || n_queries == 0)
        return queue->error.status;

    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t dims = part->frame.dims;
    float *framed = ann_scope_host(&scope, sizeof(float) * n_queries * dims);
    AnnQueryFrame *frames = ann_scope_host(&scope, sizeof(AnnQueryFrame) * n_queries);
    AnnHit *hits = ann_scope_host(&scope, sizeof(AnnHit) * n_queries * k);
    AnnBatch batch = {ann_frame_score(&part->frame), framed, n_queries, k,
                      effort->mask.hidden,           hits};
    bool estimated = part->kind == ANN_PART_IVFPQ && !effort->exact;

    if (queue->error.status)
        return queue->error.status;
    for (size_t q = 0; q < n_queries; q++)
        frames[q] = ann_frame_query(&part->frame, framed + q * dims, queries[q]);
    if (run_batch(queue, part, effort, &batch))
        return queue->error.status;
    for (size_t q = 0; q < n_queries; q++)
        n_found[q] +=
            list_hits(part, &frames[q], estimated ? ANN_CANDIDATE_ESTIMATED : ANN_CANDIDATE_BOUNDED,
                      hits + q * k, k, candidates + q * n_wanted + n_wild);
    return ANN_OK;
}
