/* Frames queries, runs them on the device and turns its hits into candidates. */
#include <math.h>

#include "engine/part_state.h"
#include "engine/support/scope.h"

/* Reading this many rows costs about what a walk does. More are better read in a batch. */
#define MAX_ERRAND_ROWS 8192

static uint32_t list_wild_rows(const AnnPart *part, AnnCandidate *candidates, uint32_t n_wanted)
{
    uint32_t count = 0;

    for (size_t i = 0; i < part->n_wild && count < n_wanted; i++)
        if (!part->wild[i].dead)
            candidates[count++] =
                (AnnCandidate){part->wild[i].tid, ANN_CANDIDATE_BOUNDED, -INFINITY, INFINITY};
    return count;
}

/* What the device is asked for, once wild rows have taken their places. */
static AnnBatch make_batch(const AnnPart *part, const AnnEffort *effort, uint32_t n_wanted)
{
    uint32_t n_wild = ANN_MIN(n_wanted, ann_part_live_wild_rows(part));
    uint32_t most = effort->walk.beam > 0 ? ANN_MAX_BEAM : UINT32_MAX;

    return (AnnBatch){
        .score = ann_frame_score(&part->frame),
        .n_queries = 1,
        .k = ANN_MIN(ANN_MIN(n_wanted - n_wild, effort->mask.n_ranked), most),
        .dead = effort->mask.hidden,
        .estimates = !effort->exact &&
                     (part->kind == ANN_PART_IVFPQ || ann_encoding_is_coarse(part->flat.encoding)),
    };
}

static AnnWalk widen(AnnWalk walk, uint32_t k)
{
    walk.beam = ANN_MAX(walk.beam, k);
    return walk;
}

static uint32_t list_candidates(const AnnPart *part, const AnnQueryFrame *query,
                                const AnnBatch *batch, const AnnHit *hits, AnnCandidate *candidates,
                                uint32_t n_wanted)
{
    uint32_t n_wild = list_wild_rows(part, candidates, n_wanted);
    uint32_t count = 0;

    candidates += n_wild;
    /* Apart from the arithmetic, so that the cache misses overlap. */
    for (; count < batch->k && hits[count].row < part->n_ranked; count++)
        candidates[count].tid = part->tids[hits[count].row];
    for (size_t i = 0; i < count; i++) {
        candidates[i].kind = batch->estimates ? ANN_CANDIDATE_ESTIMATED : ANN_CANDIDATE_BOUNDED;
        ann_frame_bounds(&part->frame, query, hits[i], &candidates[i]);
    }
    return n_wild + count;
}

static AnnStatus run_batch(AnnQueue *queue, const AnnPart *part, const AnnEffort *effort,
                           const AnnBatch *batch)
{
    if (effort->walk.beam > 0) {
        AnnGraph graph = ann_segment_graph(&part->segment);
        AnnWalk walk = widen(effort->walk, batch->k);

        return queue->device->graph_search(queue, &graph, &walk, batch);
    }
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
    AnnBatch batch = make_batch(part, effort, n_wanted);

    if (batch.k == 0 || n_queries == 0) {
        for (size_t q = 0; q < n_queries; q++)
            n_found[q] = list_wild_rows(part, candidates + q * n_wanted, n_wanted);
        return queue->error.status;
    }

    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t dims = part->frame.dims;
    float *framed = ann_scope_host(&scope, sizeof(float) * n_queries * dims);
    AnnQueryFrame *frames = ann_scope_host(&scope, sizeof(AnnQueryFrame) * n_queries);

    batch.queries = framed;
    batch.n_queries = n_queries;
    batch.hits = ann_scope_host(&scope, sizeof(AnnHit) * n_queries * batch.k);
    if (queue->error.status)
        return queue->error.status;
    for (size_t q = 0; q < n_queries; q++)
        frames[q] = ann_frame_query(&part->frame, framed + q * dims, queries[q]);
    if (run_batch(queue, part, effort, &batch))
        return queue->error.status;
    for (size_t q = 0; q < n_queries; q++)
        n_found[q] = list_candidates(part, &frames[q], &batch, batch.hits + q * batch.k,
                                     candidates + q * n_wanted, n_wanted);
    return ANN_OK;
}

bool ann_part_suits_errands(const AnnPart *part, const AnnEffort *effort)
{
    return effort->walk.beam > 0 ||
           (part->kind != ANN_PART_IVFPQ && part->n_ranked <= MAX_ERRAND_ROWS);
}

AnnProgress ann_part_post(AnnQueue *queue, AnnPartErrand *errand, const float *query,
                          uint32_t lifetime_ms)
{
    const AnnPart *part = errand->part;
    AnnBatch batch = make_batch(part, &errand->effort, errand->n_wanted);
    AnnErrand sent = {
        {.flat = part->flat}, widen(errand->effort.walk, batch.k), batch, lifetime_ms};
    float framed[ANN_MAX_DIMS];

    if (batch.k == 0)
        return ANN_PROGRESS_MADE;
    if (errand->effort.walk.beam > 0)
        sent.graph = ann_segment_graph(&part->segment);
    errand->frame = ann_frame_query(&part->frame, framed, query);
    sent.batch.queries = framed;
    return queue->device->post(queue, &sent, &errand->ticket);
}

AnnProgress ann_part_collect(AnnQueue *queue, const AnnPartErrand *errand, AnnCandidate *candidates,
                             uint32_t *n_found)
{
    AnnBatch batch = make_batch(errand->part, &errand->effort, errand->n_wanted);
    AnnHit hits[ANN_MAX_BEAM];
    AnnProgress progress =
        batch.k > 0 ? queue->device->collect(queue, errand->ticket, hits) : ANN_PROGRESS_MADE;

    if (progress == ANN_PROGRESS_MADE)
        *n_found = list_candidates(errand->part, &errand->frame, &batch, hits, candidates,
                                   errand->n_wanted);
    return progress;
}
