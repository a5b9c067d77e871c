/*
 * The IVF-PQ scan. A block keeps a lookup table in shared memory, and each warp turns a slot's
 * codes into keys, one row a lane. A table that does not fit is taken in slices, and the partial
 * sums wait where the keys will go.
 */
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "device/formulas.h"
#include "pq_search.cuh"

/* More would leave too few registers to keep the banks of a run at hand. */
constexpr uint32_t SCAN_THREADS = 384;
constexpr uint32_t SCAN_WARPS = SCAN_THREADS / ANN_WARP;

extern __shared__ uint4 table_memory[];

/* Narrow entries have magnitudes of at most 1 when read, so their sums cannot overflow. */
struct Fp32Entry {
    static constexpr bool IS_SCALED = false;
    float value;

    static __device__ Fp32Entry from(float value)
    {
        return {value};
    }

    __device__ float read() const
    {
        return value;
    }
};

struct Fp16Entry {
    static constexpr bool IS_SCALED = true;
    __half value;

    static __device__ Fp16Entry from(float value)
    {
        return {__float2half_rn(value)};
    }

    __device__ __half read() const
    {
        return value;
    }
};

/* E4M3. Its bits, moved into a half's fields, read as 1/256 of its value, on any card. */
struct Fp8Entry {
    static constexpr bool IS_SCALED = true;
    int8_t bits;

    static __device__ Fp8Entry from(float value)
    {
        return {(int8_t)__nv_cvt_float_to_fp8(value * 256, __NV_SATFINITE, __NV_E4M3)};
    }

    __device__ __half read() const
    {
        return __ushort_as_half(bits * 128 & 0xbf80);
    }
};

/* The runs [first, end) of every code. */
struct Slice {
    uint32_t first;
    uint32_t end;
};

/* A table is a row of bands. In a banked one, narrow entries of several runs share each word. */
template <uint32_t BITS, typename Entry> struct Band {
    static constexpr uint32_t RUNS = ann_pq_is_banked(BITS) ? sizeof(float) / sizeof(Entry) : 1;
    static constexpr uint32_t PLACES = ANN_RUN_CODES << BITS;
    static constexpr uint32_t SLICE_RUNS = ANN_SHARED_BYTES / (PLACES * sizeof(Entry));

    struct alignas(4 * RUNS * sizeof(Entry)) Quad {
        Entry entries[4][RUNS];
    };

    Quad quads[PLACES / 4];
};

/* Blocks that run together have the same share of different queries, so many rows are in cache. */
static __device__ size_t own_query(const AnnPqSearch &search)
{
    return blockIdx.x % search.pass.n_queries;
}

/* Narrows a slice of the query's own table. Returns the factor that undoes the scaling. */
template <uint32_t BITS, typename Entry>
static __device__ float copy_table(Band<BITS, Entry> *table, const AnnPqSearch &search, Slice slice)
{
    constexpr uint32_t RUNS = Band<BITS, Entry>::RUNS, QUADS = Band<BITS, Entry>::PLACES / 4;
    size_t query = own_query(search);
    const float4 *from = (const float4 *)(search.tables + query * search.table_entries);
    uint32_t n_quads = ANN_DIV_CEIL(slice.end - slice.first, RUNS) * QUADS;
    float scale = Entry::IS_SCALED ? ann_scale_above(search.states[query].table_peak) : 1;
    float inverse = 1 / scale;

#pragma unroll(8 / RUNS)
    for (uint32_t i = threadIdx.x; i < n_quads; i += SCAN_THREADS) {
        typename Band<BITS, Entry>::Quad narrow;

#pragma unroll
        for (uint32_t r = 0; r < RUNS; r++) {
            uint32_t run = min(slice.first + i / QUADS * RUNS + r, slice.end - 1);
            float4 quad = __ldcg(from + run * QUADS + i % QUADS);

            narrow.entries[0][r] = Entry::from(quad.x * inverse);
            narrow.entries[1][r] = Entry::from(quad.y * inverse);
            narrow.entries[2][r] = Entry::from(quad.z * inverse);
            narrow.entries[3][r] = Entry::from(quad.w * inverse);
        }
        table[i / QUADS].quads[i % QUADS] = narrow;
    }
    return scale;
}

static __device__ float list_table_entry(const AnnPqSearch &search, uint32_t list, AnnPqEntry entry)
{
    const AnnIvfPq &index = search.index;
    const float *codeword =
        index.codebooks + (((size_t)list << index.pq_bits) + entry.code) * index.pq_len;
    const float *inputs =
        search.rotated + own_query(search) * search.rot_dim + entry.subspace * index.pq_len;
    float sum = 0;

    if (entry.subspace < index.pq_dim)
        for (uint32_t i = 0; i < index.pq_len; i++)
            sum += codeword[i] * inputs[i];
    return sum;
}

/* Computes a slice of the table for one list's codebook, and returns as copy_table() does. */
template <uint32_t BITS, typename Entry>
static __device__ float make_table(Band<BITS, Entry> *table, const AnnPqSearch &search, Slice slice,
                                   uint32_t list)
{
    constexpr uint32_t RUNS = Band<BITS, Entry>::RUNS, PLACES = Band<BITS, Entry>::PLACES;
    uint32_t first = slice.first * PLACES + threadIdx.x, end = slice.end * PLACES;
    float scale = 1;

    if (Entry::IS_SCALED) {
        float peak = 0;

        for (uint32_t i = first; i < end; i += SCAN_THREADS)
            peak = fmaxf(peak, fabsf(list_table_entry(search, list, ann_pq_entry(BITS, i))));
        scale = ann_scale_above(ann_block_peak(peak));
    }

    float inverse = 1 / scale;

    for (uint32_t i = first; i < end; i += SCAN_THREADS) {
        AnnPqEntry entry = ann_pq_entry(BITS, i);
        uint32_t run = entry.place / PLACES - slice.first, place = entry.place % PLACES;

        table[run / RUNS].quads[place / 4].entries[place % 4][run % RUNS] =
            Entry::from(list_table_entry(search, list, entry) * inverse);
    }
    return scale;
}

template <uint32_t BITS> struct Run {
    uint32_t words[BITS];
};

/* Words from n_words on read as zero. Most runs are whole, and are spared the comparisons. */
template <uint32_t BITS>
static __device__ Run<BITS> load_run(const uint32_t *code, uint32_t run, uint32_t n_words)
{
    const uint32_t *words = code + run * BITS * ANN_PQ_GROUP_ROWS;
    Run<BITS> loaded = {};
    auto load = [&](uint32_t count) {
#pragma unroll
        for (uint32_t i = 0; i < BITS; i++)
            if (i < count)
                loaded.words[i] = __ldg(words + i * ANN_PQ_GROUP_ROWS);
    };

    if ((run + 1) * BITS <= n_words)
        load(BITS);
    else if (run * BITS < n_words)
        load(n_words - run * BITS);
    return loaded;
}

template <uint32_t BITS, typename Entry, typename Sum>
static __device__ float sum_run(const Entry *table, Run<BITS> run)
{
    Sum sums[2] = {0.0F, 0.0F};

#pragma unroll
    for (uint32_t i = 0; i < ANN_RUN_CODES; i++) {
        uint32_t word = i * BITS / 32, shift = i * BITS % 32;
        uint32_t bits = shift + BITS <= 32
                            ? run.words[word] >> shift
                            : __funnelshift_r(run.words[word], run.words[word + 1], shift);

        sums[i % 2] += (Sum)table[(i << BITS) + bits % (1 << BITS)].read();
    }
    return sums[0] + sums[1];
}

/* The order of a balanced tree is the same for every lane, so copies of a row get the same key. */
template <uint32_t COUNT, typename Term>
static __device__ __forceinline__ auto sum_tree(uint32_t first, Term term)
{
    if constexpr (COUNT == 1)
        return term(first);
    else
        return sum_tree<COUNT / 2>(first, term) + sum_tree<COUNT / 2>(first + COUNT / 2, term);
}

/* In step i, a lane takes subspace i ^ lane. */
template <typename Entry, typename Sum>
static __device__ __forceinline__ float sum_banked_run(const Entry *table, Run<8> run)
{
    constexpr uint32_t CODE_BYTES = ANN_RUN_CODES * sizeof(float);

    ann_untwist(run.words, ann_lane() / 4, 1);
    return sum_tree<ANN_RUN_CODES>(0, [&](uint32_t i) {
        uint32_t subspace = i ^ ann_lane();
        /* One instruction picks the byte, scales it and adds the bank. */
        uint32_t at = __dp4a(run.words[i / 4], CODE_BYTES << subspace % 4 * 8,
                             subspace * (uint32_t)sizeof(float));

        return (Sum)((const Entry *)((const char *)table + at))->read();
    });
}

/* The next run's words are on their way while this run is looked up. */
template <uint32_t BITS, typename Entry, typename Sum>
static __device__ float sum_slice(const AnnIvfPq &index, Slice slice, size_t group)
{
    using Bands = Band<BITS, Entry>;
    uint32_t n_words = ann_pq_words(index.pq_dim, BITS);
    uint32_t end_word = min(n_words, slice.end * BITS);
    const uint32_t *code = index.codes + group * n_words * ANN_PQ_GROUP_ROWS + ann_lane();
    Run<BITS> next = load_run<BITS>(code, slice.first, end_word);
    float sum = 0;

    /* Unrolled, a banked run's place in the table costs no instruction. */
#pragma unroll(ann_pq_is_banked(BITS) ? Bands::SLICE_RUNS : 1)
    for (uint32_t run = 0; run < Bands::SLICE_RUNS; run++) {
        const Entry *table =
            (const Entry *)((const Bands *)table_memory + run / Bands::RUNS) + run % Bands::RUNS;
        Run<BITS> current = next;

        if (slice.first + run == slice.end)
            break;
        next = load_run<BITS>(code, slice.first + run + 1, end_word);
        if constexpr (ann_pq_is_banked(BITS))
            sum += sum_banked_run<Entry, Sum>(table, current);
        else
            sum += sum_run<BITS, Entry, Sum>(table, current);
    }
    return sum;
}

/* What a row's key needs besides its code. It is loaded first, to overlap with the lookups. */
struct RowContext {
    bool is_live;
    float list_score;
    AnnPqTerms terms;
};

static __device__ RowContext load_context(const AnnPqSearch &search, AnnPqSlot slot)
{
    const AnnIvfPq &index = search.index;
    uint32_t row = slot.group * ANN_PQ_GROUP_ROWS + ann_lane();

    return {ann_pq_row_is_live(search, slot.list, row),
            search.list_scores[own_query(search) * index.n_lists + slot.list],
            index.terms[min(row, index.n_rows - 1)]};
}

static __device__ uint32_t row_key(const AnnPqSearch &search, uint32_t list, RowContext row,
                                   float product)
{
    float key = search.pass.score == ANN_SCORE_L2 ? row.list_score + row.terms.bias - 2 * product
                                                  : row.list_score - product;

    if (search.probe.exact)
        key = ann_pq_lower_bound(search.pass.score, search.rot_dim,
                                 search.states[own_query(search)].norm,
                                 search.index.list_reach[list], key, row.terms.error);
    return row.is_live ? ann_key(key) : ANN_NO_KEY;
}

template <uint32_t BITS, typename Entry, typename Sum>
static __device__ void scan_slot(const AnnPqSearch &search, float scale, Slice slice, size_t place)
{
    AnnPqSlot slot = search.slots[place];
    uint32_t *stored = search.keys + place * ANN_PQ_GROUP_ROWS + ann_lane();
    RowContext context = load_context(search, slot);
    float product = slice.first > 0 ? __uint_as_float(*stored) : 0;

    /* Under a sparse mask, most groups have nothing to read. */
    if (!search.pass.dead || search.pass.dead[slot.group] != UINT32_MAX)
        product += scale * sum_slice<BITS, Entry, Sum>(search.index, slice, slot.group);
    if (slice.end * ANN_RUN_CODES < search.index.pq_dim) {
        *stored = __float_as_uint(product);
        return;
    }

    uint32_t key = row_key(search, slot.list, context, product);
    uint32_t lowest = __reduce_min_sync(ANN_ALL_LANES, key);

    *stored = key;
    if (ann_lane() == 0)
        search.minima[place] = lowest;
}

/* The slots [x, y) that share this block's table: one list's, or an even share of the query's. */
static __device__ uint2 block_slots(const AnnPqSearch &search)
{
    uint32_t number = blockIdx.x / search.pass.n_queries;

    if (search.table_entries == 0) {
        const uint32_t *first =
            search.first_slots + own_query(search) * (search.max_probes + 1) + number;

        return {first[0], first[1]};
    }

    uint32_t n_slots = search.states[own_query(search)].n_slots;
    uint32_t share = ANN_DIV_CEIL(n_slots, gridDim.x / search.pass.n_queries);

    return {number * share, min((number + 1) * share, n_slots)};
}

template <uint32_t BITS, typename Entry, typename Sum>
static __global__ void __launch_bounds__(SCAN_THREADS, 2)
    scan_kernel(const __grid_constant__ AnnPqSearch search)
{
    using Bands = Band<BITS, Entry>;
    Bands *table = (Bands *)table_memory;
    uint32_t n_runs = ANN_DIV_CEIL(search.index.pq_dim, ANN_RUN_CODES);
    size_t first_place = own_query(search) * search.max_slots;

    ann_await_previous_kernel();

    uint2 slots = block_slots(search);

    if (slots.x >= slots.y)
        return;
    for (uint32_t run = 0; run < n_runs; run += Bands::SLICE_RUNS) {
        Slice slice = {run, min(run + Bands::SLICE_RUNS, n_runs)};
        float scale =
            search.table_entries > 0
                ? copy_table(table, search, slice)
                : make_table(table, search, slice, search.slots[first_place + slots.x].list);

        __syncthreads();
        for (uint32_t slot = slots.x + ann_warp(); slot < slots.y; slot += SCAN_WARPS)
            scan_slot<BITS, Entry, Sum>(search, scale, slice, first_place + slot);
        __syncthreads();
    }
}

/* Every block copies the table, so a query is split only as far as it takes to fill the card. */
static uint32_t blocks_per_query(const AnnQueue *queue, const AnnPqSearch &search)
{
    uint32_t n = search.pass.n_queries;
    uint32_t per_multiprocessor = n == 1 ? 1 : n < 32 || ann_pq_is_screened(search) ? 2 : 8;
    uint32_t blocks = ann_cuda_device(queue)->n_multiprocessors * per_multiprocessor / n;

    if (search.table_entries == 0)
        return search.max_probes;
    return ANN_MAX(ANN_MIN(blocks, search.max_slots / SCAN_WARPS), 1);
}

template <uint32_t BITS, typename Entry, typename Sum>
static void launch_scan_of(AnnQueue *queue, const AnnPqSearch &search)
{
    using Bands = Band<BITS, Entry>;
    size_t bytes = ANN_DIV_CEIL(search.index.pq_dim, ANN_RUN_CODES * Bands::RUNS) * sizeof(Bands);

    ann_launch_early(queue, scan_kernel<BITS, Entry, Sum>,
                     {blocks_per_query(queue, search) * search.pass.n_queries, SCAN_THREADS,
                      (uint32_t)ANN_MIN(bytes, ANN_SHARED_BYTES)},
                     search);
}

template <typename Entry, typename Sum>
static void launch_scan(AnnQueue *queue, const AnnPqSearch &search)
{
    static void (*const launchers[])(AnnQueue *, const AnnPqSearch &) = {
        launch_scan_of<4, Entry, Sum>, launch_scan_of<5, Entry, Sum>, launch_scan_of<6, Entry, Sum>,
        launch_scan_of<7, Entry, Sum>, launch_scan_of<8, Entry, Sum>};

    launchers[search.index.pq_bits - 4](queue, search);
}

template <typename Entry> static void launch_narrow_scan(AnnQueue *queue, const AnnPqSearch &search)
{
    if (search.probe.distance_dtype == ANN_DTYPE_FP32)
        launch_scan<Entry, float>(queue, search);
    else
        launch_scan<Entry, __half>(queue, search);
}

/* Narrow sums of float32 entries would only add conversions. */
void ann_pq_launch_scan(AnnQueue *queue, const AnnPqSearch &search)
{
    if (search.probe.lut_dtype == ANN_DTYPE_FP8)
        launch_narrow_scan<Fp8Entry>(queue, search);
    else if (search.probe.lut_dtype == ANN_DTYPE_FP16)
        launch_narrow_scan<Fp16Entry>(queue, search);
    else
        launch_scan<Fp32Entry, float>(queue, search);
}
