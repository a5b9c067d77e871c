#include "engine/server/search.h"

#include <stdlib.h>
#include <string.h>

#include "engine/mask.h"
#include "protocol/clock.h"

static bool has_rows(const AnnResidentPart *part)
{
    return part->part && ann_part_live_rows(part->part) > 0;
}

static AnnEffort plan_part(AnnScope *scope, AnnPart *part, const AnnSearchBatch *batch)
{
    if (batch->n_mask_tids > 0) {
        AnnMask mask = ann_part_mask(scope, part, batch->mask, batch->n_mask_tids);

        return ann_part_plan(part, &batch->request.params, &mask);
    }

    AnnEffort effort = ann_part_plan(part, &batch->request.params, nullptr);

    if (batch->left_out.offset != 0 && batch->n_queries == 1)
        ann_part_leave_out(scope, part, batch->left_out, &effort);
    return effort;
}

static uint32_t count_eligible(const AnnPart *part, const AnnEffort *effort)
{
    return effort->mask.n_ranked + ann_part_live_wild_rows(part);
}

void ann_search_plan(AnnScope *scope, const AnnResident *resident, const AnnSearchBatch *batch,
                     AnnSearchPlan *plan)
{
    uint64_t shared_window = 0;
    uint64_t loose_window = 0;
    uint64_t n_wild = 0;

    plan->result = (AnnSearchResult){.exact = true, .on_gpu = resident->pool->device->is_gpu};
    plan->n_live = 0;
    for (uint32_t i = 0; i < resident->n_parts; i++) {
        plan->n_wanted[i] = 0;
        if (!has_rows(&resident->parts[i]))
            continue;

        AnnPart *part = resident->parts[i].part;
        const AnnEffort *effort = &plan->efforts[i];

        plan->efforts[i] = plan_part(scope, part, batch);
        plan->result.exact &= effort->exact;
        plan->result.breadth += effort->probe.n_probes + effort->walk.beam;
        plan->n_wanted[i] = count_eligible(part, effort);
        plan->n_live += plan->n_wanted[i];
        n_wild += ann_part_live_wild_rows(part);
        /* Bounds from codes lie well below the truth, and would crowd out other parts' rows. */
        if (effort->probe.exact)
            loose_window += effort->window;
        else
            shared_window = ANN_MAX(shared_window, effort->window);
    }

    uint64_t window = shared_window + loose_window;
    /* A few dead or filtered rows should not cost another round. */
    uint64_t spare = plan->result.exact ? 0 : window / 2;

    plan->result.window = (uint32_t)ANN_MIN(window, UINT32_MAX);
    plan->result.n_candidates =
        (uint32_t)ANN_MIN(ANN_MIN(window + spare + n_wild, plan->n_live), UINT32_MAX);
    for (uint32_t i = 0; i < resident->n_parts; i++)
        plan->n_wanted[i] = ANN_MIN(plan->n_wanted[i], plan->result.n_candidates);
}

/* Merges from the back, so that it works in place. */
uint32_t ann_search_merge(AnnCandidate *into, uint32_t n_into, const AnnCandidate *from,
                          uint32_t n_from, uint32_t most)
{
    size_t n_merged = (size_t)n_into + n_from;

    for (size_t place = n_merged; n_from > 0;) {
        bool into_is_last = n_into > 0 && into[n_into - 1].lower > from[n_from - 1].lower;
        AnnCandidate last = into_is_last ? into[--n_into] : from[--n_from];

        if (--place < most)
            into[place] = last;
    }
    return (uint32_t)ANN_MIN(n_merged, most);
}

static void search_parts(AnnQueue *queue, const AnnResident *resident, const AnnSearchPlan *plan,
                         const AnnSearchBatch *batch)
{
    uint32_t most = plan->result.n_candidates;
    AnnCandidate *found = malloc((size_t)batch->n_queries * most * sizeof(AnnCandidate));
    uint32_t *n_found = malloc(batch->n_queries * sizeof(uint32_t));

    if (!found || !n_found)
        ann_fail(&queue->error, ANN_NO_MEMORY, "out of host memory");
    for (uint32_t i = 0; found && n_found && i < resident->n_parts; i++) {
        const AnnPart *part = resident->parts[i].part;
        uint32_t n_wanted = plan->n_wanted[i];

        if (n_wanted == 0)
            continue;
        if (ann_part_search(queue, part, &plan->efforts[i], batch->queries, batch->n_queries,
                            n_wanted, found, n_found) != ANN_OK)
            break;
        for (size_t q = 0; q < batch->n_queries; q++)
            batch->results[q]->n_candidates =
                ann_search_merge(batch->candidates[q], batch->results[q]->n_candidates,
                                 found + q * n_wanted, n_found[q], most);
    }
    free(found);
    free(n_found);
}

void ann_search_conclude(AnnSearchResult *result, uint64_t n_live, int64_t elapsed_ns)
{
    result->complete = result->n_candidates == n_live;
    result->engine_ns = (uint32_t)ANN_MIN(elapsed_ns, UINT32_MAX);
}

static void search_locked(AnnQueue *queue, const AnnResident *resident, const AnnSearchBatch *batch)
{
    const AnnSearchRequest *request = &batch->request;
    int64_t start_ns = ann_clock_ns();
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnSearchPlan plan;

    ann_search_plan(&scope, resident, batch, &plan);

    bool fits =
        plan.result.n_candidates <= request->capacity && resident->pool->device == queue->device;

    for (uint32_t q = 0; q < batch->n_queries; q++) {
        *batch->results[q] = plan.result;
        if (fits)
            batch->results[q]->n_candidates = 0;
    }
    if (!fits) {
        ann_fail(&queue->error, ANN_TOO_LARGE, "the answer needs more room");
        return;
    }
    if (plan.result.n_candidates > 0 && batch->n_queries > 0)
        search_parts(queue, resident, &plan, batch);

    int64_t elapsed_ns = ann_clock_ns() - start_ns;

    for (uint32_t q = 0; q < batch->n_queries; q++)
        ann_search_conclude(batch->results[q], plan.n_live, elapsed_ns);
}

AnnStatus ann_search_check(const AnnResident *resident, const AnnSearchRequest *request,
                           AnnError *error)
{
    if (resident->version == 0 || resident->version < request->version)
        return ann_fail(error, ANN_STALE, "the index is not loaded");
    if (request->dims != resident->dims || request->params.k == 0)
        return ann_fail(error, ANN_INVALID, "malformed search");
    return ANN_OK;
}

AnnStatus ann_search(AnnQueue *queue, AnnResident *resident, const AnnSearchBatch *batch,
                     AnnError *error)
{
    pthread_rwlock_rdlock(&resident->lock);
    if (ann_search_check(resident, &batch->request, error) == ANN_OK)
        search_locked(queue, resident, batch);
    pthread_rwlock_unlock(&resident->lock);
    if (ann_queue_collect(queue, error) == ANN_OK)
        atomic_fetch_add_explicit(&resident->n_searches, batch->n_queries, memory_order_relaxed);
    return error->status;
}

AnnPool *ann_search_pool(AnnResident *resident)
{
    pthread_rwlock_rdlock(&resident->lock);

    AnnPool *pool = resident->pool ? resident->pool : ann_pool_host();

    pthread_rwlock_unlock(&resident->lock);
    return pool;
}
