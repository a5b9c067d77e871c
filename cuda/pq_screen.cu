/*
 * The IVF-PQ screen. In a large batch many queries probe each list, so its rows are decoded once
 * for a tile of them, straight into the tensor cores' registers. That gives each slot's lowest
 * estimate, and only a query's best slots go on to the scan.
 */
#include <cuda_fp16.h>

#include "device/formulas.h"
#include "half_tile.cuh"
#include "pq_search.cuh"

constexpr uint32_t CODEWORDS = 256;
constexpr uint32_t NARROW_THREADS = 256;
/* A warp takes one group. */
constexpr uint32_t SCREEN_WARPS = 16;
constexpr uint32_t SCREEN_THREADS = SCREEN_WARPS * ANN_WARP;

/* A step covers one line of halves. Its stage has that line of each code, then of each query. */
constexpr uint32_t BOOK_BYTES = CODEWORDS * ANN_LINE_BYTES;
constexpr uint32_t STAGE_BYTES = BOOK_BYTES + ANN_SCREEN_QUERIES * ANN_LINE_BYTES;

/* A thread decodes a quarter of the line for four rows, and has their products with 16 queries. */
constexpr uint32_t OWN_ROWS = 4;
constexpr uint32_t OWN_WORDS = ANN_LINE_BYTES / 4 / sizeof(uint32_t);
constexpr uint32_t OCTETS = ANN_SCREEN_QUERIES / 8;

/* Fewer queries than this gain less than the further launches cost. */
constexpr uint32_t LEAST_QUERIES = 32;
/* For slots that fp16's rounding puts out of order. */
constexpr uint32_t SPARE_SLOTS = 8;

using Sums = float[OWN_ROWS / 2][OCTETS][4];

extern __shared__ __align__(128) char screen_stages[];

static __host__ __device__ uint32_t count_steps(const AnnPqSearch &search)
{
    return ANN_DIV_CEIL(search.rot_dim, ANN_LINE_HALVES);
}

/* A block takes a subspace, and a thread a codeword. */
static __global__ void __launch_bounds__(CODEWORDS) narrow_codebooks_kernel(AnnPqSearch search)
{
    uint32_t subspace = blockIdx.x, pq_len = search.index.pq_len, column = subspace * pq_len;
    const float *codeword =
        search.index.codebooks + ((size_t)subspace * CODEWORDS + threadIdx.x) * pq_len;
    uint16_t *to = search.screen.codebooks + column % ANN_LINE_HALVES +
                   ((size_t)column / ANN_LINE_HALVES * CODEWORDS + threadIdx.x) * ANN_LINE_HALVES;
    auto value = [&](uint32_t i) { return subspace < search.index.pq_dim ? codeword[i] : 0; };
    float peak = 0;

    for (uint32_t i = 0; i < pq_len; i++)
        peak = fmaxf(peak, fabsf(value(i)));

    float scale = ann_scale_above(ann_block_peak(peak));

    for (uint32_t i = 0; i < pq_len; i++)
        to[i] = __half_as_ushort(__float2half_rn(value(i) / scale));
    if (threadIdx.x == 0)
        search.screen.book_scales[subspace] = scale;
}

/* A query takes on the scale of each codebook, so that one factor undoes them all. */
static __global__ void __launch_bounds__(NARROW_THREADS) narrow_queries_kernel(AnnPqSearch search)
{
    size_t query = blockIdx.x;
    uint32_t width = count_steps(search) * ANN_LINE_HALVES;
    auto value = [&](uint32_t i) {
        return i < search.rot_dim ? search.rotated[query * search.rot_dim + i] *
                                        search.screen.book_scales[i / search.index.pq_len]
                                  : 0;
    };
    float peak = 0;

    for (uint32_t i = threadIdx.x; i < width; i += NARROW_THREADS)
        peak = fmaxf(peak, fabsf(value(i)));

    float scale = ann_scale_above(ann_block_peak(peak));

    for (uint32_t i = threadIdx.x; i < width; i += NARROW_THREADS)
        search.screen.queries[query * width + i] =
            __half_as_ushort(__float2half_rn(value(i) / scale));
    if (threadIdx.x == 0)
        search.states[query].screen_scale = scale;
}

/* The queries of a tile. The last stands in for those beyond. */
struct TileQueries {
    uint32_t numbers[ANN_SCREEN_QUERIES];
    uint32_t first_minima[ANN_SCREEN_QUERIES];
    float list_scores[ANN_SCREEN_QUERIES];
    float factors[ANN_SCREEN_QUERIES];
};

static __device__ void fetch_stage(const AnnPqSearch &search, const TileQueries &queries,
                                   uint32_t step)
{
    uint32_t stage = __cvta_generic_to_shared(screen_stages) + step % 2 * STAGE_BYTES;
    const uint16_t *book = search.screen.codebooks + (size_t)step * CODEWORDS * ANN_LINE_HALVES;

#pragma unroll
    for (uint32_t i = 0; i < BOOK_BYTES / sizeof(uint4); i += SCREEN_THREADS)
        ann_fetch_chunk(stage + (i + threadIdx.x) * sizeof(uint4),
                        book + (i + threadIdx.x) * ANN_CHUNK_HALVES, false);
    ann_fetch_lines<ANN_SCREEN_QUERIES, SCREEN_THREADS>(
        stage + BOOK_BYTES, AnnListedVectors{search.screen.queries, queries.numbers},
        count_steps(search) * ANN_LINE_HALVES, step);
}

/* A thread's codes for one step, whose codewords have LEN halves. */
template <uint32_t LEN> struct StepCodes {
    static constexpr uint32_t COUNT = ANN_LINE_HALVES / 4 / LEN;
    static constexpr uint32_t WORDS = ANN_DIV_CEIL(COUNT, 4);

    struct alignas(LEN * sizeof(__half)) Codeword {
        uint32_t words[LEN / 2];
    };

    __align__(16) uint32_t words[WORDS][OWN_ROWS];

    __device__ void load(const AnnIvfPq &index, size_t group, uint32_t step)
    {
        uint32_t n_words = ann_pq_words(index.pq_dim, 8);
        uint32_t first = (step * 4 + ann_lane() % 4) * COUNT / 4;
        const uint4 *from =
            (const uint4 *)(index.codes + (group * n_words + first) * ANN_PQ_GROUP_ROWS);

#pragma unroll
        for (uint32_t i = 0; i < WORDS; i++)
            *(uint4 *)words[i] =
                first + i < n_words
                    ? __ldg(from + i * ANN_PQ_GROUP_ROWS / OWN_ROWS + ann_lane() / 4)
                    : uint4{};
    }

    /* Lanes that share columns would queue for their banks, so each has an order of its own. */
    __device__ void decode(uint32_t (&to)[OWN_WORDS], uint32_t row, const char *book) const
    {
        uint32_t twist = ann_lane() / 4 % COUNT, first = ann_lane() % 4 * COUNT;
        uint32_t ordered[WORDS];

#pragma unroll
        for (uint32_t i = 0; i < WORDS; i++)
            ordered[i] = __byte_perm(words[0][row], words[WORDS - 1][row],
                                     (0x3210 + 0x4444 * i) ^ 0x1111 * (twist + first % 4));
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++) {
            uint32_t at = __dp4a(ordered[i / 4], ANN_LINE_BYTES << i % 4 * 8,
                                 (first + (i ^ twist)) * (uint32_t)sizeof(Codeword));
            Codeword codeword = *(const Codeword *)(book + at);

#pragma unroll
            for (uint32_t w = 0; w < LEN / 2; w++)
                to[i * LEN / 2 + w] = codeword.words[w];
        }
        ann_untwist(to, twist * LEN / 2, LEN / 2);
    }
};

/* The order of a product's terms is free, so long as rows and queries agree on it. */
static __device__ __forceinline__ void multiply(Sums &sums,
                                                const uint32_t (&rows)[OWN_ROWS][OWN_WORDS],
                                                const char *lines, uint32_t n_queries)
{
#pragma unroll
    for (uint32_t octet = 0; octet < OCTETS; octet++) {
        if (octet % 2 == 0 && octet * 8 >= n_queries)
            break;
#pragma unroll
        for (uint32_t w = 0; w < OWN_WORDS; w += 4) {
            uint32_t at = ann_chunk_offset(ann_lane() / 4, ann_lane() % 4 * 2 + w / 4);
            uint4 query = *(const uint4 *)(lines + octet * 8 * ANN_LINE_BYTES + at);

#pragma unroll
            for (uint32_t m = 0; m < OWN_ROWS / 2; m++) {
                const uint32_t *a = rows[2 * m] + w, *b = rows[2 * m + 1] + w;

                ann_mma<ANN_ENCODING_HALVES>(sums[m][octet], {a[0], b[0], a[1], b[1]}, query.x,
                                             query.y);
                ann_mma<ANN_ENCODING_HALVES>(sums[m][octet], {a[2], b[2], a[3], b[3]}, query.z,
                                             query.w);
            }
        }
    }
}

/* A warp with no queries only helps to fetch. */
template <uint32_t LEN>
static __device__ __forceinline__ void multiply_group(Sums &sums, const AnnPqSearch &search,
                                                      const TileQueries &queries, uint32_t group,
                                                      uint32_t n_queries)
{
    uint32_t n_steps = count_steps(search);
    StepCodes<LEN> codes;

    __syncthreads();
    fetch_stage(search, queries, 0);
    if (n_queries > 0)
        codes.load(search.index, group, 0);
#pragma unroll 1
    for (uint32_t step = 0; step < n_steps; step++) {
        const char *stage = screen_stages + step % 2 * STAGE_BYTES;
        uint32_t rows[OWN_ROWS][OWN_WORDS];

        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (step + 1 < n_steps)
            fetch_stage(search, queries, step + 1);
        if (n_queries == 0)
            continue;
#pragma unroll
        for (uint32_t row = 0; row < OWN_ROWS; row++)
            codes.decode(rows[row], row, stage);
        codes.load(search.index, group, step + 1);
        multiply(sums, rows, stage + BOOK_BYTES, n_queries);
    }
}

/* The group is the list's nth. */
static __device__ __forceinline__ void store_minima(const AnnPqSearch &search, const Sums &sums,
                                                    const TileQueries &queries, AnnPqSlot slot,
                                                    uint32_t nth, uint32_t n_queries)
{
    float biases[OWN_ROWS];

#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; i++) {
        uint32_t row = slot.group * ANN_PQ_GROUP_ROWS + ann_lane() / 4 * OWN_ROWS + i;

        biases[i] = !ann_pq_row_is_live(search, slot.list, row) ? INFINITY
                    : search.pass.score == ANN_SCORE_L2         ? search.index.terms[row].bias
                                                                : 0;
    }
#pragma unroll
    for (uint32_t j = 0; j < 2 * OCTETS; j++) {
        uint32_t query = j / 2 * 8 + ann_lane() % 4 * 2 + j % 2;
        float lowest = INFINITY;

        if (j % 4 == 0 && j * 4 >= n_queries)
            break;
#pragma unroll
        for (uint32_t i = 0; i < OWN_ROWS; i++)
            lowest = fminf(lowest, fmaf(sums[i / 2][j / 2][i % 2 * 2 + j % 2],
                                        queries.factors[query], biases[i]));
#pragma unroll
        for (uint32_t apart = 4; apart < ANN_WARP; apart *= 2)
            lowest = fminf(lowest, __shfl_xor_sync(ANN_ALL_LANES, lowest, apart));
        if (ann_lane() < 4 && query < n_queries)
            search.screen.minima[queries.first_minima[query] + nth] =
                ann_key(queries.list_scores[query] + lowest);
    }
}

/* Returns how many there are. */
static __device__ uint32_t load_queries(TileQueries *queries, const AnnPqSearch &search,
                                        AnnPqTile tile)
{
    uint32_t count = min(search.screen.n_probers[tile.list] - tile.first, ANN_SCREEN_QUERIES);
    uint32_t i = threadIdx.x;

    __syncthreads();
    if (i < ANN_SCREEN_QUERIES) {
        AnnPqProber prober = search.screen.probers[(size_t)tile.list * search.pass.n_queries +
                                                   tile.first + min(i, count - 1)];

        queries->numbers[i] = prober.query;
        queries->first_minima[i] = prober.query * search.screen.max_slots + prober.first_slot;
        queries->list_scores[i] =
            search.list_scores[(size_t)prober.query * search.index.n_lists + tile.list];
        queries->factors[i] = search.states[prober.query].screen_scale *
                              (search.pass.score == ANN_SCORE_L2 ? -2 : -1);
    }
    return count;
}

template <uint32_t LEN>
static __global__ void __launch_bounds__(SCREEN_THREADS, 1)
    screen_kernel(const __grid_constant__ AnnPqSearch search)
{
    __shared__ TileQueries queries;

    for (uint32_t i = blockIdx.x; i < *ann_pq_tile_count(search); i += gridDim.x) {
        AnnPqTile tile = search.screen.tiles[i];
        uint2 groups = ann_pq_list_groups(search.index, tile.list);
        uint32_t count = load_queries(&queries, search, tile);

        for (uint32_t first = blockIdx.y * SCREEN_WARPS; first < groups.y;
             first += gridDim.y * SCREEN_WARPS) {
            uint32_t nth = first + ann_warp(), n_queries = nth < groups.y ? count : 0;
            Sums sums = {};

            multiply_group<LEN>(sums, search, queries, groups.x + nth, n_queries);
            if (n_queries > 0)
                store_minima(search, sums, queries, {groups.x + nth, tile.list}, nth, n_queries);
        }
    }
}

static __device__ AnnPqSlot find_slot(const AnnPqSearch &search, size_t query, uint32_t slot)
{
    const uint32_t *first_slots = search.first_slots + query * (search.max_probes + 1);
    uint32_t low = 0, high = search.max_probes;

    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;

        (first_slots[middle] <= slot ? low : high) = middle;
    }

    uint32_t list = search.screen.lists[query * search.max_probes + low];

    return {ann_pq_list_groups(search.index, list).x + slot - first_slots[low], list};
}

/* Each thread takes a run of slots, so that those kept stay in order. */
static __global__ void __launch_bounds__(ANN_SELECT_THREADS) keep_slots_kernel(AnnPqSearch search)
{
    size_t query = blockIdx.x;
    const uint32_t *minima = search.screen.minima + query * search.screen.max_slots;
    auto slots = [=](uint32_t slot) { return ann_candidate(minima[slot], slot); };
    uint32_t n_slots = search.states[query].n_slots;
    uint64_t threshold =
        ann_radix_threshold(slots, n_slots, search.pass.k + SPARE_SLOTS, ANN_SELECT_SPARE);
    uint32_t run = ANN_DIV_CEIL(n_slots, ANN_SELECT_THREADS);
    uint32_t first = threadIdx.x * run, end = min(first + run, n_slots), n_kept = 0;

    for (uint32_t slot = first; slot < end; slot++)
        n_kept += slots(slot) <= threshold;
    n_kept = ann_block_prefix(n_kept);
    for (uint32_t slot = first; slot < end; slot++)
        if (slots(slot) <= threshold)
            search.slots[query * search.max_slots + n_kept++] = find_slot(search, query, slot);
    if (threadIdx.x == ANN_SELECT_THREADS - 1)
        search.states[query].n_slots = n_kept;
}

void ann_pq_plan_screen(AnnPqSearch *search, const AnnBatch *batch)
{
    const AnnIvfPq &index = search->index;
    uint32_t len = index.pq_len;
    double share = (double)search->probe.n_probes / index.n_lists;
    uint32_t n_queries = ANN_MIN(batch->n_queries, ANN_PASS_QUERIES);
    size_t n_kept = (size_t)batch->k + SPARE_SLOTS + ANN_SELECT_SPARE;
    bool is_possible = index.pq_bits == 8 && search->table_entries > 0 &&
                       (len == 2 || len == 4 || len == 8) &&
                       search->probe.lut_dtype != ANN_DTYPE_FP32;

    /* Decoding a row costs as much as looking it up for about `len` queries. */
    if (is_possible && n_queries >= LEAST_QUERIES && n_queries * share >= 2 * len &&
        index.n_rows * share >= 2.0 * n_kept * ANN_PQ_GROUP_ROWS) {
        search->screen.max_slots = search->max_slots;
        search->max_slots = n_kept;
    }
}

void ann_pq_lay_out_screen(AnnPqSearch *search, AnnArena *arena)
{
    AnnPqScreen *screen = &search->screen;
    size_t n = search->pass.n_queries, n_lists = search->index.n_lists;
    size_t width = (size_t)count_steps(*search) * ANN_LINE_HALVES;

    screen->codebooks = ann_arena_take<uint16_t>(arena, CODEWORDS * width);
    screen->book_scales = ann_arena_take<float>(arena, width / search->index.pq_len);
    screen->queries = ann_arena_take<uint16_t>(arena, n * width);
    screen->lists = ann_arena_take<uint32_t>(arena, n * search->max_probes);
    screen->n_probers = ann_arena_take<uint32_t>(arena, n_lists + 1);
    screen->probers = ann_arena_take<AnnPqProber>(arena, n_lists * n);
    screen->tiles = ann_arena_take<AnnPqTile>(arena, n_lists * ANN_DIV_CEIL(n, ANN_SCREEN_QUERIES));
    screen->minima = ann_arena_take<uint32_t>(arena, n * screen->max_slots);
}

void ann_pq_launch_screen(AnnQueue *queue, const AnnPqSearch &search)
{
    const AnnIvfPq &index = search.index;
    uint32_t n = search.pass.n_queries, len = index.pq_len;
    uint32_t most_blocks = 16 * ann_cuda_device(queue)->n_multiprocessors;
    uint32_t n_shares = ANN_MIN(
        ANN_DIV_CEIL(index.n_rows / index.n_lists + 1, 4 * SCREEN_WARPS * ANN_PQ_GROUP_ROWS),
        most_blocks);
    uint32_t n_tiles = index.n_lists * ANN_DIV_CEIL(n, ANN_SCREEN_QUERIES);
    auto kernel = len == 2 ? screen_kernel<2> : len == 4 ? screen_kernel<4> : screen_kernel<8>;

    ann_launch(queue, narrow_codebooks_kernel,
               {count_steps(search) * ANN_LINE_HALVES / len, CODEWORDS}, search);
    ann_launch(queue, narrow_queries_kernel, {n, NARROW_THREADS}, search);
    ann_launch(
        queue, kernel,
        {{ANN_MIN(n_tiles, most_blocks / n_shares), n_shares}, SCREEN_THREADS, 2 * STAGE_BYTES},
        search);
    ann_launch(queue, keep_slots_kernel, {n, ANN_SELECT_THREADS}, search);
}
