/*
 * The IVF-PQ scan. A block keeps a lookup table in shared memory, and each warp turns a slot's
 * codes into keys, one row a lane. A table that does not fit is taken in slices, and the partial
 * sums wait where the keys will go.
 */
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "device/formulas.h"
#include "pq_search.cuh"

constexpr uint32_t SCAN_THREADS = 512;
constexpr uint32_t SCAN_WARPS = SCAN_THREADS / ANN_WARP;

/* A run of 32 codes fills whole words at every code width. Tables are padded to whole runs. */
constexpr uint32_t RUN_CODES = 32;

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

template <typename Entry> struct alignas(4 * sizeof(Entry)) FourEntries {
    Entry entries[4];
};

/* The runs [first, end) of every code. */
struct Slice {
    uint32_t first;
    uint32_t end;
};

template <typename Entry> static __host__ __device__ constexpr uint32_t run_bytes(uint32_t pq_bits)
{
    return (RUN_CODES << pq_bits) * sizeof(Entry);
}

/* Narrows a slice of the query's own table. Returns the factor that undoes the scaling. */
template <typename Entry>
static __device__ float copy_table(Entry *table, const AnnPqSearch &search, Slice slice)
{
    uint32_t run_quads = (RUN_CODES << search.index.pq_bits) / 4;
    uint32_t first = slice.first * run_quads;
    const float4 *from =
        (const float4 *)(search.tables + (size_t)blockIdx.y * search.table_entries);
    float scale = Entry::IS_SCALED ? ann_scale_above(search.states[blockIdx.y].table_peak) : 1;
    float inverse = 1 / scale;

#pragma unroll 8
    for (uint32_t i = first + threadIdx.x; i < slice.end * run_quads; i += SCAN_THREADS) {
        float4 quad = i < search.table_entries / 4 ? __ldcg(from + i) : float4{};

        ((FourEntries<Entry> *)table)[i - first] = {
            {Entry::from(quad.x * inverse), Entry::from(quad.y * inverse),
             Entry::from(quad.z * inverse), Entry::from(quad.w * inverse)}};
    }
    return scale;
}

static __device__ float list_table_entry(const AnnPqSearch &search, uint32_t list, uint32_t entry)
{
    const AnnIvfPq &index = search.index;
    uint32_t subspace = entry >> index.pq_bits;
    uint32_t code = entry - (subspace << index.pq_bits);
    const float *codeword =
        index.codebooks + (((size_t)list << index.pq_bits) + code) * index.pq_len;
    const float *inputs =
        search.rotated + (size_t)blockIdx.y * search.rot_dim + subspace * index.pq_len;
    float sum = 0;

    if (subspace < index.pq_dim)
        for (uint32_t i = 0; i < index.pq_len; i++)
            sum += codeword[i] * inputs[i];
    return sum;
}

/* Computes a slice of the table for one list's codebook, and returns as copy_table() does. */
template <typename Entry>
static __device__ float make_table(Entry *table, const AnnPqSearch &search, Slice slice,
                                   uint32_t list)
{
    uint32_t first = slice.first * RUN_CODES << search.index.pq_bits;
    uint32_t end = slice.end * RUN_CODES << search.index.pq_bits;
    float scale = 1;

    if (Entry::IS_SCALED) {
        float peak = 0;

        for (uint32_t i = first + threadIdx.x; i < end; i += SCAN_THREADS)
            peak = fmaxf(peak, fabsf(list_table_entry(search, list, i)));
        scale = ann_scale_above(ann_block_peak(peak));
    }

    float inverse = 1 / scale;

    for (uint32_t i = first + threadIdx.x; i < end; i += SCAN_THREADS)
        table[i - first] = Entry::from(list_table_entry(search, list, i) * inverse);
    return scale;
}

template <uint32_t BITS> struct Run {
    uint32_t words[BITS];
};

/* Words from end_word on read as zero. */
template <uint32_t BITS>
static __device__ Run<BITS> load_run(const uint32_t *code, uint32_t run, uint32_t end_word)
{
    const uint32_t *words = code + run * BITS * ANN_PQ_GROUP_ROWS;
    Run<BITS> loaded;

#pragma unroll
    for (uint32_t i = 0; i < BITS; i++)
        loaded.words[i] = run * BITS + i < end_word ? __ldg(words + i * ANN_PQ_GROUP_ROWS) : 0;
    return loaded;
}

template <uint32_t BITS, typename Entry, typename Sum>
static __device__ float sum_run(const Entry *table, Run<BITS> run)
{
    Sum sums[2] = {0.0F, 0.0F};

#pragma unroll
    for (uint32_t i = 0; i < RUN_CODES; i++) {
        uint32_t word = i * BITS / 32, shift = i * BITS % 32;
        uint32_t bits = shift + BITS <= 32
                            ? run.words[word] >> shift
                            : __funnelshift_r(run.words[word], run.words[word + 1], shift);

        sums[i % 2] += (Sum)table[(i << BITS) + bits % (1 << BITS)].read();
    }
    return sums[0] + sums[1];
}

/* The next run's words are on their way while this run is looked up. */
template <uint32_t BITS, typename Entry, typename Sum>
static __device__ float sum_slice(const Entry *table, const AnnIvfPq &index, Slice slice,
                                  size_t group)
{
    uint32_t n_words = ann_pq_words(index.pq_dim, BITS);
    uint32_t end_word = min(n_words, slice.end * BITS);
    const uint32_t *code = index.codes + group * n_words * ANN_PQ_GROUP_ROWS + ann_lane();
    Run<BITS> next = load_run<BITS>(code, slice.first, end_word);
    float sum = 0;

#pragma unroll 1
    for (uint32_t run = slice.first; run < slice.end; run++, table += RUN_CODES << BITS) {
        Run<BITS> current = next;

        next = load_run<BITS>(code, run + 1, end_word);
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
    uint32_t present = min(row, index.n_rows - 1);
    uint32_t start = index.list_starts[slot.list], end = index.list_starts[slot.list + 1];

    return {!ann_row_is_dead(search.pass, present) && row >= start && row < end,
            search.list_scores[(size_t)blockIdx.y * index.n_lists + slot.list],
            index.terms[present]};
}

static __device__ uint32_t row_key(const AnnPqSearch &search, uint32_t list, RowContext row,
                                   float product)
{
    float key = search.pass.score == ANN_SCORE_L2 ? row.list_score + row.terms.bias - 2 * product
                                                  : row.list_score - product;

    if (search.probe.exact)
        key = ann_pq_lower_bound(search.pass.score, search.rot_dim, search.states[blockIdx.y].norm,
                                 search.index.list_reach[list], key, row.terms.error);
    return row.is_live ? ann_key(key) : ANN_NO_KEY;
}

template <uint32_t BITS, typename Entry, typename Sum>
static __device__ void scan_slot(const AnnPqSearch &search, const Entry *table, float scale,
                                 Slice slice, size_t place)
{
    AnnPqSlot slot = search.slots[place];
    uint32_t *stored = search.keys + place * ANN_PQ_GROUP_ROWS + ann_lane();
    RowContext context = load_context(search, slot);
    float product = slice.first > 0 ? __uint_as_float(*stored) : 0;

    /* Under a sparse mask, most groups have nothing to read. */
    if (!search.pass.dead || search.pass.dead[slot.group] != UINT32_MAX)
        product += scale * sum_slice<BITS, Entry, Sum>(table, search.index, slice, slot.group);
    if (slice.end * RUN_CODES < search.index.pq_dim) {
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
    if (search.table_entries == 0) {
        const uint32_t *first =
            search.first_slots + (size_t)blockIdx.y * (search.max_probes + 1) + blockIdx.x;

        return {first[0], first[1]};
    }

    uint32_t n_slots = search.states[blockIdx.y].n_slots;
    uint32_t share = ANN_DIV_CEIL(n_slots, gridDim.x);

    return {blockIdx.x * share, min((blockIdx.x + 1) * share, n_slots)};
}

template <uint32_t BITS, typename Entry, typename Sum>
static __global__ void __launch_bounds__(SCAN_THREADS, 2)
    scan_kernel(const __grid_constant__ AnnPqSearch search)
{
    extern __shared__ uint4 table_memory[];
    constexpr uint32_t SLICE_RUNS = ANN_SHARED_BYTES / run_bytes<Entry>(BITS);
    Entry *table = (Entry *)table_memory;
    uint32_t n_runs = ANN_DIV_CEIL(search.index.pq_dim, RUN_CODES);
    size_t first_place = (size_t)blockIdx.y * search.max_slots;

    ann_await_previous_kernel();

    uint2 slots = block_slots(search);

    if (slots.x >= slots.y)
        return;
    for (uint32_t run = 0; run < n_runs; run += SLICE_RUNS) {
        Slice slice = {run, min(run + SLICE_RUNS, n_runs)};
        float scale =
            search.table_entries > 0
                ? copy_table(table, search, slice)
                : make_table(table, search, slice, search.slots[first_place + slots.x].list);

        __syncthreads();
        for (uint32_t slot = slots.x + ann_warp(); slot < slots.y; slot += SCAN_WARPS)
            scan_slot<BITS, Entry, Sum>(search, table, scale, slice, first_place + slot);
        __syncthreads();
    }
}

/* Every block copies the table, so a query is split only as far as it takes to fill the card. */
static uint32_t blocks_per_query(const AnnQueue *queue, const AnnPqSearch &search)
{
    uint32_t n = search.pass.n_queries;
    uint32_t per_multiprocessor = n == 1 ? 1 : n < 32 ? 2 : 8;
    uint32_t blocks = ann_cuda_device(queue)->n_multiprocessors * per_multiprocessor / n;

    if (search.table_entries == 0)
        return search.max_probes;
    return ANN_MAX(ANN_MIN(blocks, search.max_slots / SCAN_WARPS), 1);
}

template <typename Entry, typename Sum>
static void launch_scan(AnnQueue *queue, const AnnPqSearch &search)
{
    static void (*const kernels[])(AnnPqSearch) = {
        scan_kernel<4, Entry, Sum>, scan_kernel<5, Entry, Sum>, scan_kernel<6, Entry, Sum>,
        scan_kernel<7, Entry, Sum>, scan_kernel<8, Entry, Sum>};
    const AnnIvfPq &index = search.index;
    uint32_t table_bytes = ANN_DIV_CEIL(index.pq_dim, RUN_CODES) * run_bytes<Entry>(index.pq_bits);
    dim3 blocks = {blocks_per_query(queue, search), search.pass.n_queries};

    ann_launch_early(queue, kernels[index.pq_bits - 4],
                     {blocks, SCAN_THREADS, ANN_MIN(table_bytes, ANN_SHARED_BYTES)}, search);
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
