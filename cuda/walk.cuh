/*
 * One query's walk, as device.h defines it, by one block or by a team of them. Members all keep the
 * same beam and take the same steps, but each scores only its own share of the rows. A team
 * therefore finds exactly what one block would, only sooner.
 */
#ifndef ANN_CUDA_WALK_CUH
#define ANN_CUDA_WALK_CUH

#include "codes.cuh"
#include "queue.cuh"
#include "team.cuh"

struct AnnWalkJob {
    AnnGraph graph; /* with a degree of 0, every live row is scored and nothing is walked */
    AnnWalk walk;
    AnnScore score;
    bool estimates;
    uint32_t k;
    uint32_t avoided;
    const uint32_t *dead;
    const float *query;
    AnnHit *hits;
    AnnTeam team;
};

static inline AnnWalkJob ann_walk_job(const AnnGraph *graph, const AnnWalk *walk,
                                      const AnnBatch *batch)
{
    AnnWalkJob job = {*graph,     *walk,       batch->score, batch->estimates, batch->k,
                      ANN_NO_ROW, batch->dead, nullptr,      nullptr,          {}};

    if (graph->degree == 0)
        job.walk = {batch->k, 0, nullptr, 0, 0};
    job.team.size = 1;
    return job;
}

/* Dynamic shared memory holds the found places, the new rows, the query, the beam and the seen. */
constexpr uint32_t ANN_STEP_BYTES = ANN_STEP_ROWS * (sizeof(uint64_t) + sizeof(uint32_t));

static_assert((ANN_SHARED_BYTES - ANN_STEP_BYTES - ANN_MAX_DIMS * sizeof(float) -
               ANN_MAX_BEAM * sizeof(uint64_t)) /
                      sizeof(uint32_t) / 4 * 3 >=
                  ANN_STEP_ROWS,
              "the largest walk leaves room to see a step's rows");

static inline __host__ __device__ uint32_t ann_walk_seen_offset(const AnnWalkJob &job)
{
    return ANN_STEP_BYTES + ann_flat_width(&job.graph.flat) * sizeof(float) +
           ANN_ROUND_UP(ann_walk_most(&job.walk), 2) * sizeof(uint64_t);
}

static inline __host__ __device__ uint32_t ann_walk_shared_bytes(const AnnWalkJob &job)
{
    uint32_t n_slots =
        ANN_ROUND_UP(2 * ann_walk_most(&job.walk) * job.graph.degree, 4) + 4 * ANN_STEP_ROWS;

    return ANN_MIN(ann_walk_seen_offset(job) + n_slots * sizeof(uint32_t), ANN_SHARED_BYTES);
}

/* What the threads of a block count together. It is zero between steps. */
struct AnnStepCounts {
    uint32_t n_new;
    uint32_t n_found;
    uint32_t n_received;
};

struct AnnWalker {
    const AnnWalkJob &job;
    const bool may_have_team; /* a constant, so that other kernels have no code for one */
    AnnStepCounts &counts;
    uint64_t *found;
    uint32_t *rows;
    AnnPlanes query;
    AnnBeam beam;
    AnnSeen seen;
    float query_norm;
    uint32_t tag;

    __device__ AnnHit hit(float sum, AnnFlatTerms terms, uint32_t row) const
    {
        return ann_flat_hit({job.score, job.estimates, job.graph.flat.dims, query_norm}, sum, terms,
                            row);
    }
};

constexpr uint32_t ANN_CACHE_LINE = 128;

static inline __device__ void ann_prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

static inline __device__ bool ann_walk_is_new(const AnnWalker &walker, uint32_t row)
{
    const AnnWalkJob &job = walker.job;

    if (row >= job.graph.flat.n_rows || row == job.avoided ||
        (row & (job.team.size - 1)) != job.team.rank)
        return false;
    return job.graph.degree == 0 ? !ann_is_dead(job.dead, row) : ann_seen_add(walker.seen, row);
}

/* Lists those of the offered rows that are new and this block's. */
static __device__ __forceinline__ void
ann_walk_discover(AnnWalker *walker, const uint32_t (&offered)[ANN_OWN_STEP_ROWS])
{
#pragma unroll
    for (uint32_t j = 0; j < ANN_OWN_STEP_ROWS; j++)
        if (ann_walk_is_new(*walker, offered[j]))
            walker->rows[atomicAdd(&walker->counts.n_new, 1)] = offered[j];
    __syncthreads();
    walker->seen.count += walker->counts.n_new;
}

/* A member has few rows, and would wait for memory once for each pass over them. */
static inline __device__ void ann_walk_prefetch_rows(const AnnWalker &walker)
{
    constexpr uint32_t LANES = 8;
    const AnnFlat &flat = walker.job.graph.flat;
    uint32_t row_bytes = walker.query.n_chunks * sizeof(uint4);

    for (uint32_t i = threadIdx.x / LANES; i < walker.counts.n_new; i += ANN_WALK_THREADS / LANES) {
        const char *codes = (const char *)flat.codes + (size_t)walker.rows[i] * row_bytes;

        ann_prefetch(flat.terms + walker.rows[i]);
#pragma unroll 1
        for (uint32_t at = threadIdx.x % LANES * ANN_CACHE_LINE; at < row_bytes;
             at += LANES * ANN_CACHE_LINE)
            ann_prefetch(codes + at);
    }
}

/* Scores the listed rows, and keeps those that may enter the beam. */
static __device__ __forceinline__ void ann_walk_score(AnnWalker *walker)
{
    const AnnGraph &graph = walker->job.graph;

    /* On a busy card, rows fetched early would only push each other out of the cache. */
    if (walker->may_have_team && walker->job.team.size > 1)
        ann_walk_prefetch_rows(*walker);
    ann_sum_rows(
        graph.flat, walker->job.score, walker->query, [&](uint32_t i) { return walker->rows[i]; },
        walker->counts.n_new,
        [&](uint32_t row, float sum, AnnFlatTerms terms) {
            uint64_t place = ann_candidate(ann_key(walker->hit(sum, terms, row).key), 2 * row);

            if (!ann_beam_wants(walker->beam, place, walker->seen.has_forgotten))
                return;
            walker->found[atomicAdd(&walker->counts.n_found, 1)] = place;
            if (graph.degree > 0) {
                ann_prefetch(graph.edges + (size_t)row * graph.degree);
                ann_prefetch(graph.edges + (size_t)(row + 1) * graph.degree - 1);
            }
        });
    __syncthreads();
}

/* Drops what the beam no longer stretches to. */
static __device__ __forceinline__ void ann_walk_trim(AnnWalker *walker)
{
    const AnnWalk &walk = walker->job.walk;
    AnnBeam *beam = &walker->beam;

    if (beam->count < walk.beam || beam->capacity == walk.beam)
        return;
    __syncthreads();

    float anchor = ann_key_score(ann_candidate_key(beam->places[walk.anchor]));

    beam->limit =
        ann_key(ann_stretch_limit(walker->job.score, anchor, walker->query_norm, walk.margin));
    beam->count = walk.beam + ann_count_below(beam->places + walk.beam, beam->count - walk.beam,
                                              ann_candidate(beam->limit, UINT32_MAX));
}

static __device__ __forceinline__ void ann_walk_merge(AnnWalker *walker)
{
    const AnnTeam &team = walker->job.team;
    uint32_t n = walker->counts.n_found;

    if (walker->may_have_team && team.size > 1) {
        ann_team_write(team, ++walker->tag, walker->found, n);
        ann_team_read(team, walker->tag, walker->found + n, ANN_STEP_ROWS - n,
                      &walker->counts.n_received);
        __syncthreads();
        n = min(n + walker->counts.n_received, ANN_STEP_ROWS);
    }
    ann_beam_merge(&walker->beam, walker->found, walker->rows, n);
    ann_walk_trim(walker);
    if (threadIdx.x == 0)
        walker->counts = {};
    __syncthreads();
}

/*
 * Rows to offer: a few runs, read one after the other. The walk's stages differ only in how they
 * make them, so the large code that scores rows is needed once.
 */
struct AnnOffer {
    const uint32_t *table; /* NULL offers the positions themselves */
    uint32_t run_length;   /* 0 where they differ, and `ends` is used */
    uint32_t total;
    uint32_t firsts[ANN_MAX_SEARCH_WIDTH]; /* positions in the table; with a length, rows of it */
    uint32_t ends[ANN_OPENED_ROOTS];       /* in the offer */
};

static inline __device__ uint32_t ann_offered_row(const AnnOffer &offer, uint32_t i)
{
    if (i >= offer.total)
        return ANN_NO_ROW;
    if (!offer.table)
        return i;
    if (offer.run_length > 0)
        return __ldcg(offer.table + (size_t)offer.firsts[i / offer.run_length] * offer.run_length +
                      i % offer.run_length);

    uint32_t run = 0;

    while (i >= offer.ends[run])
        run++;
    return __ldcg(offer.table + offer.firsts[run] + i - (run ? offer.ends[run - 1] : 0));
}

static inline __device__ void ann_offer_start(AnnOffer *offer, const AnnGraph &graph)
{
    if (threadIdx.x == 0) {
        offer->table = graph.degree > 0 ? graph.entries : nullptr;
        offer->run_length = offer->firsts[0] = 0;
        offer->total = offer->ends[0] = graph.degree > 0 ? graph.n_roots : graph.flat.n_rows;
    }
}

static inline __device__ void ann_offer_children(AnnOffer *offer, const AnnWalker &walker)
{
    static_assert(ANN_MAX_ROOTS <= ANN_WALK_THREADS);
    const AnnGraph &graph = walker.job.graph;
    uint32_t n_opened = min(walker.beam.count, ANN_OPENED_ROOTS);

    if (threadIdx.x < graph.n_roots) {
        uint32_t root = __ldcg(graph.entries + threadIdx.x);
        uint32_t first = __ldcg(graph.entry_starts + threadIdx.x + 1);
        uint32_t end = __ldcg(graph.entry_starts + threadIdx.x + 2);

        for (uint32_t i = 0; i < n_opened; i++) {
            if (ann_place_row(walker.beam.places[i]) == root) {
                offer->firsts[i] = first;
                offer->ends[i] = end - first;
            }
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        offer->total = 0;
        for (uint32_t i = 0; i < n_opened; i++)
            offer->ends[i] = offer->total += offer->ends[i];
    }
}

static inline __device__ void ann_offer_edges(AnnOffer *offer, const AnnWalker &walker)
{
    const AnnGraph &graph = walker.job.graph;

    if (ann_warp() == 0) {
        uint32_t n_taken = ann_beam_take(walker.beam, offer->firsts, walker.job.walk.width);

        if (threadIdx.x == 0) {
            offer->table = graph.edges;
            offer->run_length = graph.degree;
            offer->total = n_taken * graph.degree;
        }
    }
}

/* Returns how many rows there were. An empty beam admits all, so a long offer starts gently. */
static __device__ __forceinline__ uint32_t ann_walk_offer(AnnWalker *walker, const AnnOffer &offer)
{
    uint32_t total = offer.total, size = offer.table ? ANN_STEP_ROWS : ANN_STEP_ROWS / 8;

    for (uint32_t first = 0; first < total; first += size, size = min(2 * size, ANN_STEP_ROWS)) {
        uint32_t offered[ANN_OWN_STEP_ROWS];

#pragma unroll
        for (uint32_t j = 0, i = threadIdx.x; j < ANN_OWN_STEP_ROWS; j++, i += ANN_WALK_THREADS)
            offered[j] = i < size ? ann_offered_row(offer, first + i) : ANN_NO_ROW;
        if (offer.table)
            ann_seen_make_room(&walker->seen, min(size, total - first));
        ann_walk_discover(walker, offered);
        ann_walk_score(walker);
        ann_walk_merge(walker);
    }
    if (total == 0)
        __syncthreads();
    return total;
}

static inline __device__ void ann_walk_write_hits(const AnnWalker &walker)
{
    __shared__ uint32_t n_written;
    const AnnWalkJob &job = walker.job;
    uint32_t count = 0;

    for (uint32_t first = 0; first < walker.beam.count && count < job.k;
         first += ANN_WALK_THREADS) {
        bool is_there = first + threadIdx.x < walker.beam.count;
        uint64_t place = is_there ? walker.beam.places[first + threadIdx.x] : 0;
        uint32_t row = ann_place_row(place);
        AnnFlatTerms terms = ann_load_terms(job.graph.flat, row);
        bool is_live = is_there && !ann_is_dead(job.dead, row);
        uint32_t position = count + ann_block_prefix(is_live);

        if (is_live && position < job.k)
            job.hits[position] = {ann_key_score(ann_candidate_key(place)),
                                  walker.hit(0, terms, row).slack, row};
        if (threadIdx.x == ANN_WALK_THREADS - 1)
            n_written = position + is_live;
        __syncthreads();
        count = n_written;
    }
    for (uint32_t i = count + threadIdx.x; i < job.k; i += ANN_WALK_THREADS)
        job.hits[i] = {INFINITY, INFINITY, ANN_NO_ROW};
}

/* The job is in shared memory, beside ann_walk_shared_bytes() of dynamic shared memory. */
template <bool MAY_HAVE_TEAM> static __device__ __forceinline__ void ann_walk(const AnnWalkJob &job)
{
    extern __shared__ uint4 ann_walk_memory[];
    __shared__ AnnStepCounts counts;
    __shared__ AnnOffer offer;
    char *memory = (char *)ann_walk_memory;
    uint32_t query_bytes = ann_flat_width(&job.graph.flat) * sizeof(float);
    uint32_t seen_offset = ann_walk_seen_offset(job);
    AnnWalker walker = {job,
                        MAY_HAVE_TEAM,
                        counts,
                        (uint64_t *)memory,
                        (uint32_t *)(memory + ANN_STEP_ROWS * sizeof(uint64_t)),
                        ann_planes(memory + ANN_STEP_BYTES, job.graph.flat),
                        {(uint64_t *)(memory + ANN_STEP_BYTES + query_bytes), 0,
                         ann_walk_most(&job.walk), ANN_NO_KEY},
                        {(uint32_t *)(memory + seen_offset),
                         (ann_walk_shared_bytes(job) - seen_offset) / 4, 0, false},
                        0,
                        job.team.first_tag};
    uint32_t n_stages = job.graph.degree > 0 ? 2 + ann_walk_steps(&job.walk) : 1;

    if (threadIdx.x == 0)
        counts = {};
    ann_seen_clear(&walker.seen);
    walker.query_norm =
        ann_query_norm(job.graph.flat, ann_load_planes(walker.query, job.graph.flat, job.query));
    ann_narrow_planes(&walker.query, job.graph.flat, job.score, job.estimates);
    for (uint32_t stage = 0; stage < n_stages; stage++) {
        if (stage == 0)
            ann_offer_start(&offer, job.graph);
        else if (stage == 1)
            ann_offer_children(&offer, walker);
        else
            ann_offer_edges(&offer, walker);
        __syncthreads();
        if (ann_walk_offer(&walker, offer) == 0 && stage > 1)
            break;
    }
    if (job.team.rank == 0)
        ann_walk_write_hits(walker);
}

#endif
