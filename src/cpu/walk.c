/* Graph search, and errands, which a CPU runs as soon as they are posted. */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cpu/ordered.h"

#define TAKEN 1
#define QUERIES_PER_TASK 8
/* For each edge of a row in the beam. */
#define SEEN_PER_EDGE 4

typedef struct WalkJob {
    const AnnKernels *kernels;
    const AnnGraph *graph;
    const AnnWalk *walk;
    const AnnBatch *batch;
    uint32_t n_seen;
} WalkJob;

typedef struct Walker {
    const WalkJob *job;
    AnnScoring scoring;
    float *query;
    uint32_t avoided;
    uint32_t *seen;     /* the latest row to hash to each place; a forgotten row is scored again */
    AnnLowest beam;     /* numbered by twice the row, plus TAKEN */
    uint64_t bar;       /* higher places cannot enter it */
    size_t first_fresh; /* all of the beam before this place is taken */
    size_t n_pending;
    uint32_t pending[ANN_STEP_ROWS];
} Walker;

static uint32_t row_of(uint64_t place)
{
    return (uint32_t)place / 2;
}

/* Drops what the beam no longer stretches to. */
static void lower_bar(Walker *walker)
{
    const AnnWalk *walk = walker->job->walk;
    AnnLowest *beam = &walker->beam;

    if (beam->count < walk->beam)
        return;

    float limit =
        ann_stretch_limit(walker->scoring.score, ann_ordered_score(beam->values[walk->anchor]),
                          walker->scoring.query_norm, walk->margin);
    uint64_t bar = ANN_MAX(beam->values[walk->beam - 1], ann_ordered(limit, UINT32_MAX));

    while (beam->values[beam->count - 1] > bar)
        beam->count--;
    walker->bar = ANN_MIN(bar, ann_lowest_limit(beam));
}

static void offer(Walker *walker, uint64_t place)
{
    AnnLowest *beam = &walker->beam;
    size_t position = ann_lowest_place(beam, place);

    /* The bar only falls, so a row that is scored again can pass it only while in the beam. */
    if (row_of(place) == walker->avoided ||
        (position < beam->count && row_of(beam->values[position]) == row_of(place)))
        return;
    ann_lowest_insert(beam, position, place);
    lower_bar(walker);
    walker->first_fresh = ANN_MIN(walker->first_fresh, position);
}

static void score_pending(Walker *walker)
{
    const AnnGraph *graph = walker->job->graph;
    float sums[ANN_STEP_ROWS];
    AnnFlatTerms terms[ANN_STEP_ROWS];

    walker->job->kernels->row_sums(sums, walker->query, &graph->flat,
                                   walker->scoring.score == ANN_SCORE_L1, walker->pending,
                                   walker->n_pending);
    /* In a loop of their own the cache misses overlap, which prefetching them did not achieve. */
    for (size_t i = 0; i < walker->n_pending; i++)
        terms[i] = graph->flat.terms[walker->pending[i]];
    for (size_t i = 0; i < walker->n_pending; i++) {
        uint32_t row = walker->pending[i];
        AnnHit hit = ann_flat_hit(walker->scoring, sums[i], terms[i], row);
        uint64_t place = ann_ordered(hit.key, 2 * row);

        if (place <= walker->bar)
            offer(walker, place);
    }
    walker->n_pending = 0;
}

static void visit(Walker *walker, const uint32_t *rows, size_t n_rows)
{
    uint32_t end_row = walker->job->graph->flat.n_rows;
    uint64_t n_seen = walker->job->n_seen;

    for (size_t i = 0; i < n_rows; i++) {
        uint32_t row = rows[i];
        uint32_t hash = row * 0x9E3779B1U;
        uint32_t *seen = &walker->seen[hash * n_seen >> 32];

        if (row >= end_row)
            continue;
        /* Without a branch, since none could be predicted. */
        walker->pending[walker->n_pending] = row;
        walker->n_pending += *seen != row;
        *seen = row;
        if (walker->n_pending == ANN_STEP_ROWS)
            score_pending(walker);
    }
}

static void visit_entries(Walker *walker, size_t list)
{
    const AnnGraph *graph = walker->job->graph;
    const uint32_t *starts = graph->entry_starts;

    visit(walker, graph->entries + starts[list], starts[list + 1] - starts[list]);
}

static void enter(Walker *walker)
{
    const AnnGraph *graph = walker->job->graph;
    uint64_t opened[ANN_OPENED_ROOTS];

    visit_entries(walker, 0);
    score_pending(walker);

    size_t n_opened = ANN_MIN(walker->beam.count, ANN_OPENED_ROOTS);

    memcpy(opened, walker->beam.values, n_opened * sizeof(uint64_t));
    for (size_t root = 0; root < graph->n_roots; root++)
        for (size_t i = 0; i < n_opened; i++)
            if (row_of(opened[i]) == graph->entries[root])
                visit_entries(walker, root + 1);
    score_pending(walker);
}

static bool step(Walker *walker)
{
    const AnnGraph *graph = walker->job->graph;
    uint32_t taken[ANN_MAX_SEARCH_WIDTH];
    size_t n_taken = 0;

    while (walker->first_fresh < walker->beam.count && n_taken < walker->job->walk->width) {
        uint64_t *place = &walker->beam.values[walker->first_fresh++];

        if (!(*place & TAKEN))
            taken[n_taken++] = row_of(*place);
        *place |= TAKEN;
    }
    for (size_t i = 0; i < n_taken; i++)
        ann_prefetch_bytes(graph->edges + (size_t)taken[i] * graph->degree,
                           graph->degree * sizeof(uint32_t));
    for (size_t i = 0; i < n_taken; i++)
        visit(walker, graph->edges + (size_t)taken[i] * graph->degree, graph->degree);
    score_pending(walker);
    return n_taken > 0;
}

static void write_hits(const Walker *walker, AnnHit *hits)
{
    const AnnBatch *batch = walker->job->batch;
    size_t count = 0;

    for (size_t i = 0; i < walker->beam.count && count < batch->k; i++) {
        uint32_t row = row_of(walker->beam.values[i]);

        if (batch->dead && batch->dead[row / 32] >> row % 32 & 1)
            continue;
        hits[count] = ann_flat_hit(walker->scoring, 0, walker->job->graph->flat.terms[row], row);
        hits[count++].key = ann_ordered_score(walker->beam.values[i]);
    }
    while (count < batch->k)
        hits[count++] = (AnnHit){INFINITY, INFINITY, ANN_NO_ROW};
}

static void walk_query(const WalkJob *job, size_t query, char *scratch)
{
    const AnnFlat *flat = &job->graph->flat;
    const uint32_t *avoided = job->walk->avoided;
    Walker walker = {.job = job, .beam.capacity = ann_walk_most(job->walk), .bar = UINT64_MAX};

    walker.query = ann_cpu_take(&scratch, ann_flat_width(flat) * sizeof(float));
    walker.beam.values = ann_cpu_take(&scratch, walker.beam.capacity * sizeof(uint64_t));
    walker.seen = memset(scratch, 0xFF, job->n_seen * sizeof(uint32_t));
    walker.scoring = ann_cpu_prepare_query(walker.query, flat, job->batch, query);
    walker.avoided = avoided ? avoided[query] : ANN_NO_ROW;
    enter(&walker);
    for (uint32_t left = ann_walk_steps(job->walk); left > 0 && step(&walker); left--) {
    }
    write_hits(&walker, job->batch->hits + query * job->batch->k);
}

static void walk_queries(const void *context, size_t task, void *scratch)
{
    const WalkJob *job = context;
    size_t end = ANN_MIN((task + 1) * QUERIES_PER_TASK, job->batch->n_queries);

    for (size_t query = task * QUERIES_PER_TASK; query < end; query++)
        walk_query(job, query, scratch);
}

AnnStatus ann_cpu_graph_search(AnnQueue *queue, const AnnGraph *graph, const AnnWalk *walk,
                               const AnnBatch *batch)
{
    WalkJob job = {ann_cpu_kernels(queue), graph, walk, batch,
                   SEEN_PER_EDGE * walk->beam * graph->degree};
    size_t scratch_bytes = ann_flat_width(&graph->flat) * sizeof(float) +
                           ann_walk_most(walk) * sizeof(uint64_t) + job.n_seen * sizeof(uint32_t);

    return ann_cpu_run(queue, (AnnLoop){.run = walk_queries,
                                        .job = &job,
                                        .n_tasks = ANN_DIV_CEIL(batch->n_queries, QUERIES_PER_TASK),
                                        .scratch_bytes = scratch_bytes,
                                        .serial = batch->n_queries < ANN_CPU_PARALLEL_QUERIES});
}

typedef struct Ticket {
    uint32_t k;
    AnnHit hits[];
} Ticket;

AnnProgress ann_cpu_post(AnnQueue *queue, const AnnErrand *errand, void **ticket)
{
    AnnQueue own = {.device = queue->device};
    AnnBatch batch = errand->batch;
    Ticket *done = malloc(sizeof(Ticket) + batch.k * sizeof(AnnHit));

    if (!done)
        return ANN_PROGRESS_REFUSED;
    done->k = batch.k;
    batch.hits = done->hits;
    if (errand->graph.degree ? ann_cpu_graph_search(&own, &errand->graph, &errand->walk, &batch)
                             : ann_cpu_flat_search(&own, &errand->graph.flat, &batch)) {
        free(done);
        return ANN_PROGRESS_REFUSED;
    }
    *ticket = done;
    return ANN_PROGRESS_MADE;
}

AnnProgress ann_cpu_collect(AnnQueue *, void *ticket, AnnHit *hits)
{
    Ticket *done = ticket;

    memcpy(hits, done->hits, done->k * sizeof(AnnHit));
    free(done);
    return ANN_PROGRESS_MADE;
}
