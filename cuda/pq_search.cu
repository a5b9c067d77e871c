/* IVF-PQ search around the scan: scoring lists, planning slots, making tables and picking hits. */
#include "device/formulas.h"
#include "pq_search.cuh"

constexpr uint32_t LOAD_THREADS = 256;
constexpr uint32_t PROJECT_WARPS = 8;

/* Queries whose table entries one thread computes from one reading of a codeword. */
constexpr uint32_t TABLE_QUERIES = 4;

/* Brings each query over the bus once. Padding it here stands in for a missing rotation. */
static __global__ void load_queries_kernel(AnnPqSearch search)
{
    size_t query = blockIdx.x;
    uint32_t dims = search.index.dims;
    const float *__restrict__ from = search.pass.queries + query * dims;
    double norm2 = 0;

#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < search.rot_dim; i += LOAD_THREADS) {
        float value = i < dims ? __ldg(from + i) : 0;

        if (i < dims)
            search.queries[query * dims + i] = value;
        if (!search.index.rotation)
            search.rotated[query * search.rot_dim + i] = value;
        norm2 += (double)value * value;
    }
    norm2 = ann_block_sum(norm2);
    if (threadIdx.x == 0)
        search.states[query] = {ann_root_above(norm2), 0, 0, 0};
}

/* Rows of a matrix that meet the same run of each query's inputs. */
struct Projection {
    const float *rows;
    uint32_t n_rows;
    uint32_t stride;
    uint32_t first_input;
    uint32_t n_inputs;
    float *outputs;
    uint32_t output_stride;
};

/* One warp sums term(input, weight) over ROWS rows for QUERIES queries. */
template <uint32_t ROWS, uint32_t QUERIES, typename Term>
static __device__ __forceinline__ void project(const AnnPqSearch &search, Projection projection,
                                               Term term)
{
    uint32_t first_query = blockIdx.y * QUERIES;
    uint32_t n_queries = search.pass.n_queries - first_query;
    const float *inputs =
        search.queries + (size_t)first_query * search.index.dims + projection.first_input;
    float sums[ROWS][QUERIES] = {};
    float own = 0;

#pragma unroll(ROWS == 1 ? 12 : 4)
    for (uint32_t i = ann_lane(); i < projection.n_inputs; i += ANN_WARP)
#pragma unroll
        for (uint32_t r = 0; r < ROWS; r++) {
            float weight = projection.rows[min(r, projection.n_rows - 1) * projection.stride + i];

#pragma unroll
            for (uint32_t q = 0; q < QUERIES; q++)
                sums[r][q] =
                    term(inputs[min(q, n_queries - 1) * search.index.dims + i], weight, sums[r][q]);
        }
#pragma unroll
    for (uint32_t i = 0; i < ROWS * QUERIES; i++) {
        float sum = ann_warp_sum(sums[i % ROWS][i / ROWS]);

        own = ann_lane() == i ? sum : own;
    }

    uint32_t row = ann_lane() % ROWS, query = ann_lane() / ROWS;

    if (row < projection.n_rows && query < min(QUERIES, n_queries))
        projection.outputs[(size_t)(first_query + query) * projection.output_stride + row] = own;
}

template <uint32_t ROWS, uint32_t QUERIES>
static __device__ void score_lists(const AnnPqSearch &search, uint32_t first)
{
    const AnnIvfPq &index = search.index;
    Projection lists = {index.centroids + (size_t)first * index.dims,
                        index.n_lists - first,
                        index.dims,
                        0,
                        index.dims,
                        search.list_scores + first,
                        index.n_lists};

    if (search.pass.score == ANN_SCORE_L2)
        project<ROWS, QUERIES>(search, lists,
                               [](float q, float c, float sum) { return fmaf(q - c, q - c, sum); });
    else
        project<ROWS, QUERIES>(search, lists,
                               [](float q, float c, float sum) { return fmaf(-q, c, sum); });
}

/* A warp's rows never straddle two diagonal blocks, which have different inputs. */
template <uint32_t ROWS, uint32_t QUERIES>
static __device__ void rotate(const AnnPqSearch &search, uint32_t warp)
{
    const AnnIvfPq &index = search.index;
    uint32_t block_warps = ANN_DIV_CEIL(index.rot_block, ROWS);
    uint32_t start = warp / block_warps * index.rot_block;
    uint32_t end = min(start + index.rot_block, search.rot_dim);
    uint32_t first = start + warp % block_warps * ROWS;

    if (first >= end)
        return;

    Projection block = {index.rotation + (size_t)first * index.rot_block,
                        end - first,
                        index.rot_block,
                        start,
                        max(min(end, index.dims), start) - start,
                        search.rotated + first,
                        search.rot_dim};

    project<ROWS, QUERIES>(search, block,
                           [](float q, float r, float sum) { return fmaf(q, r, sum); });
}

/* Scores the centroids and rotates the queries, which are independent, in one launch. */
template <uint32_t ROWS, uint32_t QUERIES>
static __global__ void __launch_bounds__(PROJECT_WARPS *ANN_WARP) project_kernel(AnnPqSearch search)
{
    uint32_t warp = blockIdx.x * PROJECT_WARPS + ann_warp();
    uint32_t list_warps = ANN_DIV_CEIL(search.index.n_lists, ROWS);

    ann_await_previous_kernel();
    if (warp < list_warps)
        score_lists<ROWS, QUERIES>(search, warp * ROWS);
    else if (search.index.rotation)
        rotate<ROWS, QUERIES>(search, warp - list_warps);
}

template <uint32_t ROWS, uint32_t QUERIES>
static void launch_project(AnnQueue *queue, const AnnPqSearch &search)
{
    const AnnIvfPq &index = search.index;
    uint32_t warps = ANN_DIV_CEIL(index.n_lists, ROWS);

    if (index.rotation)
        warps +=
            ANN_DIV_CEIL(search.rot_dim, index.rot_block) * ANN_DIV_CEIL(index.rot_block, ROWS);

    dim3 blocks = {ANN_DIV_CEIL(warps, PROJECT_WARPS),
                   ANN_DIV_CEIL(search.pass.n_queries, QUERIES)};

    ann_launch_early(queue, project_kernel<ROWS, QUERIES>, {blocks, PROJECT_WARPS * ANN_WARP},
                     search);
}

/* Admits the lists to probe. */
template <typename Source>
static __device__ uint64_t probe_threshold(const AnnPqSearch &search, size_t query, Source lists)
{
    uint32_t n_lists = search.index.n_lists, count = search.probe.n_probes;

    if (search.max_probes > count) {
        float lowest = ann_key_score(ann_candidate_key(ann_radix_range(lists, n_lists).low));
        float limit = ann_stretch_limit(search.pass.score, lowest, search.states[query].norm,
                                        search.probe.margin);
        uint64_t threshold = ann_candidate(ann_key(limit), UINT32_MAX);
        uint32_t n_within = 0;

        ann_radix_visit(lists, n_lists, [&](uint64_t list) { n_within += list <= threshold; });
        n_within = ann_block_sum(n_within);
        count = min(max(n_within, count), search.max_probes);
        if (count == n_within)
            return threshold;
    }
    return ann_radix_threshold(lists, n_lists, count, 0);
}

static __device__ void join_screen(const AnnPqSearch &search, AnnPqProber prober, uint32_t probe,
                                   uint32_t list)
{
    const AnnPqScreen &screen = search.screen;
    uint32_t place = atomicAdd(&screen.n_probers[list], 1);

    screen.lists[(size_t)prober.query * search.max_probes + probe] = list;
    screen.probers[(size_t)list * search.pass.n_queries + place] = prober;
    if (place % ANN_SCREEN_QUERIES == 0)
        screen.tiles[atomicAdd(ann_pq_tile_count(search), 1)] = {list, place};
}

/* Chooses the lists to probe and numbers their slots. Each thread takes a run of lists. */
static __device__ void plan_slots(const AnnPqSearch &search, size_t query)
{
    const AnnIvfPq &index = search.index;
    const float *scores = search.list_scores + query * index.n_lists;
    AnnPqSlot *slots = search.slots + query * search.max_slots;
    uint32_t *first_slots = search.first_slots + query * (search.max_probes + 1);
    auto lists = [=](uint32_t list) { return ann_candidate(ann_key(scores[list]), list); };
    uint64_t threshold = probe_threshold(search, query, lists);
    uint32_t run = ANN_DIV_CEIL(index.n_lists, ANN_SELECT_THREADS);
    uint32_t first = threadIdx.x * run, end = min(first + run, index.n_lists);
    uint32_t probe = 0, slot = 0;

    for (uint32_t list = first; list < end; list++)
        if (lists(list) <= threshold) {
            probe++;
            slot += ann_pq_list_groups(index, list).y;
        }
    probe = ann_block_prefix(probe);
    slot = ann_block_prefix(slot);
    for (uint32_t list = first; list < end; list++)
        if (lists(list) <= threshold) {
            uint2 groups = ann_pq_list_groups(index, list);

            if (ann_pq_is_screened(search))
                join_screen(search, {(uint32_t)query, slot}, probe, list);
            else
                for (uint32_t i = 0; i < groups.y; i++)
                    slots[slot + i] = {groups.x + i, list};
            first_slots[probe++] = slot;
            slot += groups.y;
        }
    if (ann_warp() == ANN_SELECT_THREADS / ANN_WARP - 1) {
        probe = __shfl_sync(ANN_ALL_LANES, probe, ANN_WARP - 1);
        slot = __shfl_sync(ANN_ALL_LANES, slot, ANN_WARP - 1);
        for (probe += ann_lane(); probe <= search.max_probes; probe += ANN_WARP)
            first_slots[probe] = slot;
        if (ann_lane() == 0)
            search.states[query].n_slots = slot;
    }
}

/* Entry (s, j) is the product of the rotated query's subspace s with codeword j. */
static __device__ void fill_tables(const AnnPqSearch &search, uint32_t first_query, uint32_t number)
{
    const AnnIvfPq &index = search.index;
    AnnPqEntry entry = ann_pq_entry(index.pq_bits, number);
    uint32_t pq_len = index.pq_len;
    uint32_t n_queries = min(TABLE_QUERIES, search.pass.n_queries - first_query);
    float sums[TABLE_QUERIES] = {};

    if (entry.subspace < index.pq_dim) {
        const float *codeword =
            index.codebooks + (size_t)((entry.subspace << index.pq_bits) + entry.code) * pq_len;
        const float *inputs =
            search.rotated + (size_t)first_query * search.rot_dim + entry.subspace * pq_len;

#pragma unroll 4
        for (uint32_t i = 0; i < pq_len; i++)
#pragma unroll
            for (uint32_t q = 0; q < TABLE_QUERIES; q++)
                sums[q] += codeword[i] * inputs[min(q, n_queries - 1) * search.rot_dim + i];
    }
#pragma unroll
    for (uint32_t q = 0; q < TABLE_QUERIES; q++)
        if (q < n_queries) {
            size_t query = first_query + q;
            float peak = ann_block_peak(sums[q]);

            if (number < search.table_entries)
                search.tables[query * search.table_entries + entry.place] = sums[q];
            if (threadIdx.x == 0)
                atomicMax((uint32_t *)&search.states[query].table_peak, __float_as_uint(peak));
        }
}

/* The first blocks plan a query each while the rest make the tables. */
static __global__ void __launch_bounds__(ANN_SELECT_THREADS, 1) prepare_kernel(AnnPqSearch search)
{
    ann_await_previous_kernel();
    if (blockIdx.x < search.pass.n_queries) {
        plan_slots(search, blockIdx.x);
        return;
    }

    uint32_t block = blockIdx.x - search.pass.n_queries;
    uint32_t table_blocks = ANN_DIV_CEIL(search.table_entries, ANN_SELECT_THREADS);

    fill_tables(search, block / table_blocks * TABLE_QUERIES,
                block % table_blocks * ANN_SELECT_THREADS + threadIdx.x);
}

/* The k best rows lie in the k slots with the lowest minima, and are no worse than those. */
static __global__ void __launch_bounds__(ANN_SELECT_THREADS, 1) pq_hits_kernel(AnnPqSearch search)
{
    __shared__ uint64_t shared_chosen[ANN_SELECT_SHARED];
    size_t first_slot = (size_t)blockIdx.x * search.max_slots;
    size_t n_overflow = ann_select_overflow(search.pass.k);
    uint64_t *chosen = n_overflow ? search.slot_overflow + blockIdx.x * n_overflow : shared_chosen;
    auto slots = [&](uint32_t slot) {
        return ann_candidate(search.minima[first_slot + slot], slot);
    };

    ann_await_previous_kernel();

    uint32_t n_slots = search.states[blockIdx.x].n_slots;
    AnnSelection best = ann_select(chosen, slots, n_slots, search.pass.k, ANN_SELECT_SPARE);
    auto rows = [&](uint32_t i) {
        size_t slot = first_slot + ann_candidate_id(chosen[i / ANN_PQ_GROUP_ROWS]);
        uint32_t key = search.keys[slot * ANN_PQ_GROUP_ROWS + i % ANN_PQ_GROUP_ROWS];
        uint32_t row = search.slots[slot].group * ANN_PQ_GROUP_ROWS + i % ANN_PQ_GROUP_ROWS;

        return ann_candidate(key <= ann_candidate_key(best.threshold) ? key : ANN_NO_KEY, row);
    };

    ann_write_hits(search.pass, search.row_overflow, rows, best.count * ANN_PQ_GROUP_ROWS,
                   [](uint32_t) { return INFINITY; });
}

static void lay_out(AnnPqSearch *search, AnnArena *arena)
{
    size_t n = search->pass.n_queries;
    size_t n_overflow = n * ann_select_overflow(search->pass.k);

    search->states = ann_arena_take<AnnPqQuery>(arena, n);
    search->queries = ann_arena_take<float>(arena, n * search->index.dims);
    search->rotated = ann_arena_take<float>(arena, n * search->rot_dim);
    search->list_scores = ann_arena_take<float>(arena, n * search->index.n_lists);
    search->tables = ann_arena_take<float>(arena, n * search->table_entries);
    search->first_slots = ann_arena_take<uint32_t>(arena, n * (search->max_probes + 1));
    search->slots = ann_arena_take<AnnPqSlot>(arena, n * search->max_slots);
    search->minima = ann_arena_take<uint32_t>(arena, n * search->max_slots);
    search->keys = ann_arena_take<uint32_t>(arena, n * search->max_slots * ANN_PQ_GROUP_ROWS);
    search->slot_overflow = ann_arena_take<uint64_t>(arena, n_overflow);
    search->row_overflow = ann_arena_take<uint64_t>(arena, n_overflow);
    if (ann_pq_is_screened(*search))
        ann_pq_lay_out_screen(search, arena);
}

static void launch_search(AnnQueue *queue, const AnnPqSearch &search)
{
    uint32_t n = search.pass.n_queries;
    uint32_t table_blocks =
        ANN_DIV_CEIL(n, TABLE_QUERIES) * ANN_DIV_CEIL(search.table_entries, ANN_SELECT_THREADS);

    if (ann_pq_is_screened(search))
        ann_cuda_zero(queue, search.screen.n_probers,
                      (search.index.n_lists + 1) * sizeof(uint32_t));
    ann_launch(queue, load_queries_kernel, {n, LOAD_THREADS}, search);
    if (n <= 2)
        launch_project<1, 1>(queue, search);
    else
        launch_project<4, 8>(queue, search);
    ann_launch_early(queue, prepare_kernel, {n + table_blocks, ANN_SELECT_THREADS}, search);
    if (ann_pq_is_screened(search))
        ann_pq_launch_screen(queue, search);
    ann_pq_launch_scan(queue, search);
    ann_launch_early(queue, pq_hits_kernel, {n, ann_select_threads(n, search.pass.k)}, search);
}

/* A list's own table is used once, so narrowing it costs more than it saves. */
static AnnProbe resolve_probe(const AnnIvfPq *index, AnnProbe probe)
{
    if (probe.exact)
        return ann_exact_probe(index->n_lists);
    probe.n_probes = ANN_MIN(probe.n_probes, index->n_lists);
    if (probe.lut_dtype == ANN_DTYPE_AUTO)
        probe.lut_dtype =
            index->codebook_kind == ANN_CODEBOOK_CLUSTER ? ANN_DTYPE_FP32 : ANN_DTYPE_FP16;
    if (probe.distance_dtype == ANN_DTYPE_AUTO)
        probe.distance_dtype = ANN_DTYPE_FP32;
    return probe;
}

AnnStatus ann_cuda_pq_search(AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                             const AnnBatch *batch)
{
    AnnPqSearch search = {};

    search.index = *index;
    search.probe = resolve_probe(index, *probe);
    search.rot_dim = index->pq_dim * index->pq_len;
    if (index->codebook_kind != ANN_CODEBOOK_CLUSTER)
        search.table_entries = ANN_ROUND_UP(index->pq_dim, ANN_RUN_CODES) << index->pq_bits;

    size_t n_probes = search.max_probes =
        ann_stretch_most(search.probe.n_probes, search.probe.margin, index->n_lists);
    size_t most_rows = ANN_MIN(n_probes * index->longest_list, index->n_rows);

    /* Each list can reach into one more group at either end. */
    search.max_slots = most_rows / ANN_PQ_GROUP_ROWS + 2 * n_probes;
    ann_pq_plan_screen(&search, batch);
    return ann_run_batch(queue, search, batch, index->dims, most_rows);
}
