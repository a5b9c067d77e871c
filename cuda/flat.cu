/*
 * Exact search. One pass of tensor-core products keeps only the lowest key of each group of 32
 * rows. The k best rows lie in the k groups with the lowest minima, which are then scored again.
 *
 * Against rows of bytes, a query is two vectors of bytes: the high and low digits of its elements.
 * They are neighbours in a tile, so one thread gets both products.
 */
#include <cuda_fp16.h>

#include "batch.cuh"
#include "device/formulas.h"
#include "half_tile.cuh"

constexpr uint32_t GROUP_ROWS = 32;
constexpr uint32_t PACK_THREADS = 256;
constexpr uint32_t MOST_LINES = 128; /* of queries in a tile */
constexpr float LOW_DIGIT = 0x1p-14F;

/* Scoring this many groups outright is quicker than two more launches to choose among them. */
constexpr size_t FEW_GROUPS = 256;

/* The first two stream rows at memory bandwidth. The third is bound by the tensor cores. */
template <AnnEncoding E> using FewQueriesTile = AnnHalfTile<E, 128, 16, 32, 16, 4>;
template <AnnEncoding E> using SomeQueriesTile = AnnHalfTile<E, 128, 64, 32, 64, 3>;
template <AnnEncoding E> using ManyQueriesTile = AnnHalfTile<E, 128, MOST_LINES, 32, MOST_LINES, 3>;
template <AnnEncoding E> using GroupTile = AnnHalfTile<E, GROUP_ROWS, 16, GROUP_ROWS, 16, 4>;

template <AnnEncoding E> constexpr uint32_t QUERY_LINES = E == ANN_ENCODING_BYTES ? 2 : 1;

struct __align__(16) QueryTerms {
    float norm;
    float scale;
    float error;
};

struct FlatSearch {
    AnnPass pass;
    AnnFlat flat;
    uint32_t n_groups;
    uint32_t n_chosen;       /* the groups scored row by row for each query, perhaps all */
    uint16_t *query_codes;   /* [n_queries][stride] */
    QueryTerms *query_terms; /* [n_queries], and room for a tile to read beyond */
    uint32_t *minima;        /* [n_queries][n_groups] */
    uint64_t *chosen;        /* [n_queries][n_chosen], candidates whose ids are groups */
    uint64_t *candidates;    /* [n_queries][n_chosen][GROUP_ROWS] */
    uint64_t *overflow;
};

struct Packed {
    double norm2;
    float scale;
    float error;
};

/* Stores element i, of magnitude below 1, and returns what is left of it. */
template <AnnEncoding E>
static __device__ float store_element(uint16_t *codes, uint32_t dims, uint32_t i, float value)
{
    if constexpr (E == ANN_ENCODING_BYTES) {
        int whole = __float2int_rn(value / LOW_DIGIT);

        ((int8_t *)codes)[i] = (int8_t)((whole + 128) >> 8);
        ((int8_t *)codes)[ann_flat_stride(dims) + i] = (int8_t)whole;
        return whole * LOW_DIGIT;
    } else {
        __half half = __float2half_rn(value);

        codes[i] = __half_as_ushort(half);
        return __half2float(half);
    }
}

/* One block packs one vector. */
template <AnnEncoding E>
static __device__ Packed pack_vector(uint16_t *codes, const float *vector, uint32_t dims)
{
    float peak = 0;
    double norm2 = 0, error2 = 0;

#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < dims; i += blockDim.x)
        peak = fmaxf(peak, fabsf(vector[i]));

    float scale = ann_scale_above(ann_block_peak(peak));
    float inverse = 1 / scale;

#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < ann_flat_stride(dims); i += blockDim.x) {
        float value = i < dims ? vector[i] : 0;
        double lost = value - (double)store_element<E>(codes, dims, i, value * inverse) * scale;

        norm2 += (double)value * value;
        error2 += lost * lost;
    }
    norm2 = ann_block_sum(norm2);
    return {norm2, scale, ann_root_above(ann_block_sum(error2))};
}

static __global__ void pack_rows_kernel(uint16_t *halves, AnnFlatTerms *terms, const float *rows,
                                        uint32_t dims)
{
    size_t row = blockIdx.x;
    Packed packed = pack_vector<ANN_ENCODING_HALVES>(halves + row * ann_flat_stride(dims),
                                                     rows + row * dims, dims);

    if (threadIdx.x == 0)
        terms[row] = {(float)packed.norm2, packed.scale, packed.error};
}

void ann_cuda_flat_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                        uint32_t n_rows)
{
    uint32_t threads = ANN_MIN(ANN_ROUND_UP(ANN_DIV_CEIL(flat->dims, 8), ANN_WARP), PACK_THREADS);

    if (flat->encoding != ANN_ENCODING_HALVES)
        ann_cuda_scan_pack(queue, flat, first_row, rows, n_rows);
    else
        ann_launch(queue, pack_rows_kernel, {n_rows, threads},
                   (uint16_t *)ann_flat_row(flat, first_row), flat->terms + first_row, rows,
                   flat->dims);
}

template <AnnEncoding E> static __global__ void pack_queries_kernel(FlatSearch search)
{
    size_t query = blockIdx.x;
    uint32_t dims = search.flat.dims;
    Packed packed = pack_vector<E>(search.query_codes + query * ann_flat_stride(dims),
                                   search.pass.queries + query * dims, dims);

    /* The extra error covers a product that underflows when the query's scale is put back. */
    if (threadIdx.x == 0)
        search.query_terms[query] = {(float)sqrt(packed.norm2), packed.scale,
                                     __fadd_ru(packed.error, ANN_UNDERFLOW)};
}

static __device__ AnnHit bounds(const FlatSearch &search, QueryTerms query, AnnFlatTerms row,
                                float product)
{
    return ann_flat_bounds(search.pass.score, search.flat.dims, query.norm, query.error,
                           product * query.scale, row, 0);
}

static __device__ bool is_live(const FlatSearch &search, uint32_t row)
{
    return row < search.flat.n_rows && !ann_row_is_dead(search.pass, row);
}

template <typename Tile>
static __device__ Tile multiply(const FlatSearch &search, uint32_t first_row, uint32_t first_query,
                                uint32_t n_queries)
{
    constexpr uint32_t LINES = QUERY_LINES<Tile::ENCODING>;
    size_t width = ann_flat_stride(search.flat.dims), stride = width / LINES;

    return ann_half_products<Tile>(
        AnnHalfVectors{(const uint16_t *)search.flat.codes + first_row * stride,
                       search.flat.n_rows - first_row},
        AnnHalfVectors{search.query_codes + first_query * width, n_queries * LINES}, stride);
}

/* These two are as a tile's own, but count queries and not lines. */
template <typename Tile> static __device__ uint32_t query_of(uint32_t j)
{
    return Tile::query(j * QUERY_LINES<Tile::ENCODING>) / QUERY_LINES<Tile::ENCODING>;
}

template <typename Tile>
static __device__ float product_of(const Tile &tile, uint32_t i, uint32_t j)
{
    if constexpr (Tile::ENCODING == ANN_ENCODING_BYTES)
        return fmaf(tile.product(i, 2 * j), 256, tile.product(i, 2 * j + 1)) * LOW_DIGIT;
    else
        return tile.product(i, j);
}

/*
 * Takes minima over the eight lanes that hold a group's products with the same queries. At each
 * step a lane hands half of its queries to its partner. Returns the first query that it ends up
 * with.
 */
template <uint32_t COUNT, uint32_t DISTANCE = 4>
static __device__ __forceinline__ uint32_t fold_lanes(float *lowest)
{
    constexpr uint32_t HALF = COUNT / 2;
    bool is_upper = ann_lane() & DISTANCE;

#pragma unroll
    for (uint32_t j = 0; j < ANN_MAX(HALF, 1); j++) {
        float kept = is_upper ? lowest[j + HALF] : lowest[j];
        float given = is_upper ? lowest[j] : lowest[j + HALF];

        lowest[j] = fminf(kept, __shfl_xor_sync(ANN_ALL_LANES, given, DISTANCE));
    }

    uint32_t first = is_upper ? HALF : 0;

    if constexpr (2 * DISTANCE < ANN_WARP)
        first += fold_lanes<HALF, 2 * DISTANCE>(lowest);
    return first;
}

/* A dead or missing row gets a key of NaN, which a minimum ignores. */
static __device__ AnnFlatTerms load_terms(const FlatSearch &search, uint32_t row)
{
    AnnFlatTerms terms = search.flat.terms[min(row, search.flat.n_rows - 1)];

    terms.error = is_live(search, row) ? terms.error : NAN;
    return terms;
}

/* Stores the minima of the group that begins with the thread's row number `first`. */
template <typename Tile>
static __device__ __forceinline__ void store_minima(const FlatSearch &search, const Tile &tile,
                                                    uint32_t first_row, uint32_t first_query,
                                                    uint32_t first)
{
    constexpr uint32_t OWN_ROWS = GROUP_ROWS / 8;
    constexpr uint32_t OWN_QUERIES = Tile::WARP_QUERIES / 4 / QUERY_LINES<Tile::ENCODING>;
    uint32_t group = (first_row + Tile::row(first)) / GROUP_ROWS;
    const QueryTerms *queries = search.query_terms + first_query;
    AnnFlatTerms rows[OWN_ROWS];
    float lowest[OWN_QUERIES];

#pragma unroll
    for (uint32_t i = 0; i < OWN_ROWS; i++)
        rows[i] = load_terms(search, first_row + Tile::row(first + i));
#pragma unroll
    for (uint32_t j = 0; j < OWN_QUERIES; j++) {
        QueryTerms query = queries[query_of<Tile>(j)];

        lowest[j] = NAN;
#pragma unroll
        for (uint32_t i = 0; i < OWN_ROWS; i++)
            lowest[j] = fminf(lowest[j],
                              bounds(search, query, rows[i], product_of(tile, first + i, j)).key);
    }

    uint32_t first_kept = fold_lanes<OWN_QUERIES>(lowest);

#pragma unroll
    for (uint32_t j = 0; j < ANN_DIV_CEIL(OWN_QUERIES, 8); j++) {
        size_t query = first_query + query_of<Tile>(first_kept + j);

        if (query < search.pass.n_queries && group < search.n_groups)
            search.minima[query * search.n_groups + group] = ann_key(lowest[j]);
    }
}

/* Neighbouring blocks share their rows, so that only the first reads them from memory. */
template <typename Tile, AnnScore SCORE>
static __global__ void __launch_bounds__(Tile::THREADS) group_minima_kernel(FlatSearch search)
{
    constexpr uint32_t QUERIES = Tile::QUERIES / QUERY_LINES<Tile::ENCODING>;
    uint32_t query_tiles = ANN_DIV_CEIL(search.pass.n_queries, QUERIES);
    uint32_t first_row = blockIdx.x / query_tiles * Tile::ROWS;
    uint32_t first_query = blockIdx.x % query_tiles * QUERIES;

    /* As a constant, it takes the other score's arithmetic out of the unrolled epilogue. */
    search.pass.score = SCORE;
    ann_await_previous_kernel();

    Tile tile = {};

    /* Under a sparse mask, most tiles have nothing to read. */
    static_assert(Tile::THREADS == Tile::ROWS);
    if (!search.pass.dead || __syncthreads_or(is_live(search, first_row + threadIdx.x)))
        tile = multiply<Tile>(search, first_row, first_query, search.pass.n_queries - first_query);

#pragma unroll
    for (uint32_t first = 0; first < Tile::WARP_ROWS / 8; first += GROUP_ROWS / 8)
        store_minima(search, tile, first_row, first_query, first);
}

/* Every group has a minimum, infinite if all its rows are dead, so exactly n_chosen are picked. */
static __global__ void __launch_bounds__(ANN_SELECT_THREADS, 1)
    choose_groups_kernel(FlatSearch search)
{
    const uint32_t *minima = search.minima + (size_t)blockIdx.x * search.n_groups;
    auto groups = [=](uint32_t group) { return ann_candidate(minima[group], group); };

    ann_await_previous_kernel();
    ann_select(search.chosen + (size_t)blockIdx.x * search.n_chosen, groups, search.n_groups,
               search.n_chosen, 0);
}

/* One warp scores one group for one query. */
template <typename Tile>
static __global__ void __launch_bounds__(Tile::THREADS) score_groups_kernel(FlatSearch search)
{
    __shared__ float products[GROUP_ROWS];
    uint32_t query = blockIdx.y;
    size_t place = (size_t)query * search.n_chosen + blockIdx.x;

    ann_await_previous_kernel();

    uint32_t group =
        search.n_chosen < search.n_groups ? ann_candidate_id(search.chosen[place]) : blockIdx.x;
    uint32_t row = group * GROUP_ROWS + ann_lane();
    bool live = is_live(search, row);
    AnnFlatTerms terms = search.flat.terms[min(row, search.flat.n_rows - 1)];
    QueryTerms query_terms = search.query_terms[query];
    Tile tile = multiply<Tile>(search, group * GROUP_ROWS, query, 1);

#pragma unroll
    for (uint32_t i = 0; i < GROUP_ROWS / 8; i++)
        if (Tile::query(0) == 0)
            products[Tile::row(i)] = product_of(tile, i, 0);
    __syncwarp();

    float key = bounds(search, query_terms, terms, products[ann_lane()]).key;

    search.candidates[place * GROUP_ROWS + ann_lane()] =
        ann_candidate(live ? ann_key(key) : ANN_NO_KEY, row);
}

static __global__ void __launch_bounds__(ANN_SELECT_THREADS, 1) flat_hits_kernel(FlatSearch search)
{
    uint32_t n = search.n_chosen * GROUP_ROWS;
    const uint64_t *candidates = search.candidates + (size_t)blockIdx.x * n;

    ann_await_previous_kernel();

    QueryTerms query = search.query_terms[blockIdx.x];
    auto rows = [=](uint32_t i) { return candidates[i]; };
    auto slack = [&](uint32_t row) {
        return bounds(search, query, search.flat.terms[row], 0).slack;
    };

    ann_write_hits(search.pass, search.overflow, rows, n, slack);
}

static void lay_out(FlatSearch *search, AnnArena *arena)
{
    size_t n = search->pass.n_queries;
    bool scores_all = n * search->n_groups <= FEW_GROUPS;

    search->n_chosen = scores_all ? search->n_groups : ANN_MIN(search->pass.k, search->n_groups);
    search->query_codes = ann_arena_take<uint16_t>(arena, n * ann_flat_stride(search->flat.dims));
    search->query_terms = ann_arena_take<QueryTerms>(arena, n + MOST_LINES);
    search->minima = ann_arena_take<uint32_t>(arena, n * search->n_groups);
    search->chosen = ann_arena_take<uint64_t>(arena, n * search->n_chosen);
    search->candidates = ann_arena_take<uint64_t>(arena, n * search->n_chosen * GROUP_ROWS);
    search->overflow = ann_arena_take<uint64_t>(arena, n * ann_select_overflow(search->pass.k));
}

template <typename Tile> static void launch_minima(AnnQueue *queue, const FlatSearch &search)
{
    uint32_t blocks =
        ANN_DIV_CEIL(search.n_groups, Tile::ROWS / GROUP_ROWS) *
        ANN_DIV_CEIL(search.pass.n_queries * QUERY_LINES<Tile::ENCODING>, Tile::QUERIES);
    auto kernel = search.pass.score == ANN_SCORE_L2 ? group_minima_kernel<Tile, ANN_SCORE_L2>
                                                    : group_minima_kernel<Tile, ANN_SCORE_DOT>;

    ann_launch_early(queue, kernel, {blocks, Tile::THREADS, Tile::SHARED_BYTES}, search);
}

template <AnnEncoding E> static void launch_kernels(AnnQueue *queue, const FlatSearch &search)
{
    uint32_t n = search.pass.n_queries;
    AnnGrid selection = {n, ann_select_threads(n, search.pass.k)};

    ann_launch(queue, pack_queries_kernel<E>, {n, PACK_THREADS}, search);
    if (search.n_chosen < search.n_groups) {
        if (n * QUERY_LINES<E> <= FewQueriesTile<E>::QUERIES)
            launch_minima<FewQueriesTile<E>>(queue, search);
        else if (n * QUERY_LINES<E> <= SomeQueriesTile<E>::QUERIES)
            launch_minima<SomeQueriesTile<E>>(queue, search);
        else
            launch_minima<ManyQueriesTile<E>>(queue, search);
        ann_launch_early(queue, choose_groups_kernel, selection, search);
    }
    ann_launch_early(queue, score_groups_kernel<GroupTile<E>>,
                     {{search.n_chosen, n}, GroupTile<E>::THREADS, GroupTile<E>::SHARED_BYTES},
                     search);
    ann_launch_early(queue, flat_hits_kernel, selection, search);
}

static void launch_search(AnnQueue *queue, const FlatSearch &search)
{
    if (search.flat.encoding == ANN_ENCODING_BYTES)
        launch_kernels<ANN_ENCODING_BYTES>(queue, search);
    else
        launch_kernels<ANN_ENCODING_HALVES>(queue, search);
}

AnnStatus ann_cuda_flat_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch)
{
    FlatSearch search = {};

    if (flat->encoding > ANN_ENCODING_BYTES || batch->score == ANN_SCORE_L1 || batch->estimates)
        return ann_cuda_scan_search(queue, flat, batch);
    search.flat = *flat;
    search.n_groups = ANN_DIV_CEIL((size_t)flat->n_rows, GROUP_ROWS);
    return ann_run_batch(queue, search, batch, flat->dims, flat->n_rows);
}
