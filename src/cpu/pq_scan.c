/*
 * Tables hold the rotated query's products with codewords. Groups with many live rows are scanned
 * where they lie. Rows of sparser groups are listed, and copied into groups of their own.
 *
 * An exact search needs float32 tables, which are slow to look up in. So where there are tables of
 * halves too, those screen the groups, and only the rows that they cannot rule out are listed.
 * In a long scan, tables of bytes screen the groups in the same way, and faster. No screen changes
 * a hit.
 */
#include "cpu/pq_scan.h"

#include <string.h>

#include "cpu/best.h"

#define TILE_ROWS ((size_t)ANN_TILE_GROUPS * ANN_PQ_GROUP_ROWS)
/* Listed rows lower the limit only once they are scanned, so they do not wait for a whole tile. */
#define LISTED_ROWS (TILE_ROWS / 2)
/* Copying more rows of a group costs more than scanning all of it. */
#define SPARSE_ROWS 6
/* A screen rules out too little where one row in so many is wanted. */
#define SCREENED_SHARE 8
/* Tables of bytes pay once they serve so many rows, and so many for each that is wanted. */
#define BYTE_SCREEN_ROWS 512
#define BYTE_SCREEN_SHARE 8
/* It takes so many times more where they replace halves, not floats. */
#define HALVES_HANDICAP 8
/* A change of unit takes time, so it waits until the new one is so many times finer. */
#define BYTE_UNIT_STEP 3
#define MAX_CODEWORDS (1 << ANN_MAX_PQ_BITS)

/* The rows that a group, or a single place, has of one list. */
typedef struct Piece {
    AnnHit list;
    uint32_t first_row;
    uint32_t live;
} Piece;

struct AnnPqScan {
    AnnPqQuery query;
    size_t n_words;
    float *tables;         /* NULL where halves will do */
    uint16_t *half_tables; /* NULL where they will not; bytes are made from them */
    float *units;
    float screen_margin; /* how much a sum of halves may fall short */
    uint8_t *byte_tables;
    float *byte_units;
    float byte_margin; /* and one of bytes, besides; 0 while there is no such screen */
    AnnBest best;
    size_t n_groups;
    Piece groups[2 * ANN_TILE_GROUPS]; /* a tile, and the next for prefetching */
    size_t n_listed;
    Piece listed[LISTED_ROWS];
    uint32_t *listed_codes;
};

static size_t count_entries(const AnnIvfPq *index)
{
    return (size_t)index->pq_dim << index->pq_bits;
}

static size_t byte_tables_bytes(const AnnIvfPq *index)
{
    return ann_pq_words(index->pq_dim, index->pq_bits) * sizeof(uint32_t) * MAX_CODEWORDS;
}

size_t ann_pq_scan_bytes(const AnnIvfPq *index, const AnnBatch *batch)
{
    return ANN_ROUND_UP(sizeof(AnnPqScan), 64) +
           LISTED_ROWS * ann_pq_words(index->pq_dim, index->pq_bits) * sizeof(uint32_t) +
           count_entries(index) * (sizeof(float) + sizeof(uint16_t)) + byte_tables_bytes(index) +
           ann_best_bytes(ANN_MIN(batch->k, index->n_rows)) + 2 * sizeof(float) * index->pq_dim;
}

static bool suits_bytes(const AnnPqScan *scan, size_t n_rows)
{
    const AnnKernels *kernels = scan->query.kernels;
    size_t least = BYTE_SCREEN_ROWS + BYTE_SCREEN_SHARE * scan->best.k;

    return kernels->scan_bytes && n_rows >= least * (kernels->scan_halves ? HALVES_HANDICAP : 1);
}

static AnnPqScan *place_scan(const AnnPqQuery *query, char *scratch)
{
    const AnnIvfPq *index = query->index;
    size_t k = ANN_MIN(query->batch->k, index->n_rows);
    bool exact = query->probe->exact;
    AnnPqScan *scan = ann_cpu_take(&scratch, ANN_ROUND_UP(sizeof(AnnPqScan), 64));

    scan->query = *query;
    scan->n_words = ann_pq_words(index->pq_dim, index->pq_bits);
    scan->n_groups = scan->n_listed = 0;
    scan->listed_codes = ann_cpu_take(&scratch, LISTED_ROWS * scan->n_words * sizeof(uint32_t));
    scan->tables = ann_cpu_take(&scratch, count_entries(index) * sizeof(float));
    scan->half_tables = ann_cpu_take(&scratch, count_entries(index) * sizeof(uint16_t));
    scan->byte_tables = ann_cpu_take(&scratch, byte_tables_bytes(index));
    scan->best = ann_best_start(ann_cpu_take(&scratch, ann_best_bytes(k)), k);
    scan->units = ann_cpu_take(&scratch, index->pq_dim * sizeof(float));
    scan->byte_units = ann_cpu_take(&scratch, scan->n_words * sizeof(float));
    if (!(query->kernels->scan_halves || suits_bytes(scan, query->n_rows)) || index->pq_bits != 8 ||
        (exact ? k > index->n_rows / SCREENED_SHARE : query->probe->lut_dtype == ANN_DTYPE_FP32))
        scan->half_tables = nullptr;
    else if (!exact && query->kernels->scan_halves)
        scan->tables = nullptr;
    return scan;
}

static void fill_tables(AnnPqScan *scan, size_t list)
{
    const AnnIvfPq *index = scan->query.index;
    const AnnKernels *kernels = scan->query.kernels;
    size_t n_codewords = (size_t)1 << index->pq_bits;
    alignas(64) float passing[MAX_CODEWORDS];
    float peaks = 0;

    for (size_t s = 0; s < index->pq_dim; s++) {
        size_t book = index->codebook_kind == ANN_CODEBOOK_CLUSTER ? list : s;
        /* cppcheck-suppress legacyUninitvar ; the kernel fills it */
        float *table = scan->tables ? scan->tables + s * n_codewords : passing;

        kernels->table(table, scan->query.rotated + s * index->pq_len,
                       index->codebooks + book * n_codewords * index->pq_len, n_codewords,
                       index->pq_len);
        if (scan->half_tables) {
            scan->units[s] = kernels->narrow_scaled(scan->half_tables + s * n_codewords, table);
            peaks += scan->units[s] * ANN_SCALED_PEAK;
        }
    }
    /* Rounding to halves, and rounding in both sums. */
    scan->screen_margin = peaks * (0x1p-10F + 2 * ann_sum_error(index->pq_dim));
}

/*
 * Bytes are added up as integers, so a run of words shares a unit. The rotation puts the widest
 * axes first, and their unit would be far too coarse for the rest.
 */
static void choose_byte_units(AnnPqScan *scan)
{
    float *units = scan->byte_units;
    float largest = 0;

    for (size_t s = scan->query.index->pq_dim; s-- > 0;) {
        largest = ANN_MAX(largest, scan->units[s]);
        units[s / 4] = largest * ANN_SCALED_PEAK / ANN_BYTE_PEAK;
    }
    for (size_t w = 1; w < scan->n_words; w++)
        if (units[w] * BYTE_UNIT_STEP > units[w - 1])
            units[w] = units[w - 1];
}

static void fill_byte_tables(AnnPqScan *scan, size_t n_rows)
{
    const AnnIvfPq *index = scan->query.index;

    scan->byte_margin = 0;
    if (!scan->half_tables || !suits_bytes(scan, n_rows))
        return;
    choose_byte_units(scan);
    for (size_t s = 0; s < index->pq_dim; s++) {
        float unit = scan->byte_units[s / 4];

        scan->query.kernels->round_to_bytes(scan->byte_tables + s * MAX_CODEWORDS,
                                            scan->half_tables + s * MAX_CODEWORDS,
                                            scan->units[s] / unit);
        /* An entry is rounded by half a unit, and the float32 steps add a little. */
        scan->byte_margin += 0.502F * unit;
    }
    memset(scan->byte_tables + count_entries(index), ANN_BYTE_ZERO,
           byte_tables_bytes(index) - count_entries(index));
}

static const uint32_t *find_codes(const AnnPqScan *scan, size_t row)
{
    size_t lane = row % ANN_PQ_GROUP_ROWS;

    return scan->query.index->codes + (row - lane) * scan->n_words + lane;
}

static AnnCodeTile start_tile(const AnnIvfPq *index, size_t n_groups)
{
    return (AnnCodeTile){.n_groups = n_groups, .pq_dim = index->pq_dim, .pq_bits = index->pq_bits};
}

static void sum_tile(const AnnPqScan *scan, float *sums, const AnnCodeTile *tile, bool use_halves)
{
    const AnnKernels *kernels = scan->query.kernels;

    if (use_halves)
        kernels->scan_halves(sums, tile, scan->half_tables, scan->units);
    else
        kernels->scan(sums, tile, scan->tables);
}

/* Replaces the sums of a list's rows, raised by the margin, with their keys. */
static inline void make_keys(const AnnPqScan *scan, float *restrict sums, Piece piece, size_t count,
                             float margin)
{
    const AnnIvfPq *index = scan->query.index;
    const AnnPqTerms *terms = index->terms + piece.first_row;
    uint32_t rot_dim = index->pq_dim * index->pq_len;
    float reach = index->list_reach[piece.list.row];
    float norm = scan->query.norm;
    size_t n_bounded = scan->query.probe->exact ? count : 0;

    if (scan->query.batch->score == ANN_SCORE_L2) {
        for (size_t i = 0; i < count; i++)
            sums[i] = piece.list.key + (terms[i].bias - 2 * (sums[i] + margin));
        for (size_t i = 0; i < n_bounded; i++)
            sums[i] =
                ann_pq_lower_bound(ANN_SCORE_L2, rot_dim, norm, reach, sums[i], terms[i].error);
    } else {
        for (size_t i = 0; i < count; i++)
            sums[i] = piece.list.key - (sums[i] + margin);
        for (size_t i = 0; i < n_bounded; i++)
            sums[i] =
                ann_pq_lower_bound(ANN_SCORE_DOT, rot_dim, norm, reach, sums[i], terms[i].error);
    }
}

static void scan_listed(AnnPqScan *scan)
{
    const AnnIvfPq *index = scan->query.index;
    AnnCodeTile tile = start_tile(index, ANN_DIV_CEIL(scan->n_listed, ANN_PQ_GROUP_ROWS));
    alignas(64) float sums[TILE_ROWS];

    if (scan->n_listed == 0)
        return;
    for (size_t i = 0; i < tile.n_groups * ANN_PQ_GROUP_ROWS; i++) {
        size_t row = scan->listed[ANN_MIN(i, scan->n_listed - 1)].first_row;
        const uint32_t *from = find_codes(scan, row);
        size_t lane = i % ANN_PQ_GROUP_ROWS;
        uint32_t *to = scan->listed_codes + (i - lane) * scan->n_words + lane;

        __builtin_prefetch(&index->terms[row]);
        for (size_t w = 0; w < scan->n_words; w++)
            to[w * ANN_PQ_GROUP_ROWS] = from[w * ANN_PQ_GROUP_ROWS];
    }
    for (size_t g = 0; g < ANN_TILE_GROUPS; g++)
        tile.groups[g] = tile.next_groups[g] =
            scan->listed_codes + ANN_MIN(g, tile.n_groups - 1) * ANN_PQ_GROUP_ROWS * scan->n_words;
    sum_tile(scan, sums, &tile, !scan->tables);
    for (size_t i = 0; i < scan->n_listed; i++) {
        make_keys(scan, &sums[i], scan->listed[i], 1, 0);
        ann_best_offer(&scan->best, (AnnHit){sums[i], INFINITY, scan->listed[i].first_row});
    }
    scan->n_listed = 0;
}

static void list_rows(AnnPqScan *scan, Piece piece)
{
    for (uint32_t live = piece.live; live; live &= live - 1) {
        scan->listed[scan->n_listed++] =
            (Piece){piece.list, piece.first_row + __builtin_ctz(live), 1};
        if (scan->n_listed == LISTED_ROWS)
            scan_listed(scan);
    }
}

/* Turns sums into keys, and gives each group's rows that could be hits. Returns their count. */
static size_t find_close(const AnnPqScan *scan, Piece *close, float *sums, size_t n_groups,
                         float margin)
{
    size_t n_close = 0;

    for (size_t g = 0; g < n_groups; g++, sums += ANN_PQ_GROUP_ROWS) {
        size_t n_left = scan->query.index->n_rows - scan->groups[g].first_row;

        close[g] = scan->groups[g];
        make_keys(scan, sums, close[g], ANN_MIN(n_left, ANN_PQ_GROUP_ROWS), margin);
        close[g].live &= scan->query.kernels->at_most(sums, scan->best.limit);
        n_close += close[g].live ? (size_t)__builtin_popcount(close[g].live) : 0;
    }
    return n_close;
}

static void offer_rows(AnnPqScan *scan, Piece piece, const float *keys)
{
    for (uint32_t live = piece.live; live; live &= live - 1) {
        uint32_t lane = __builtin_ctz(live);

        ann_best_offer(&scan->best, (AnnHit){keys[lane], INFINITY, piece.first_row + lane});
    }
}

/* Does nothing, and returns false, unless bytes rule out most of the tile. */
static bool screen_by_bytes(AnnPqScan *scan, const AnnCodeTile *tile)
{
    alignas(64) float sums[TILE_ROWS];
    Piece close[ANN_TILE_GROUPS];

    if (scan->byte_margin == 0 || scan->best.limit == INFINITY)
        return false;

    float margin = scan->screen_margin + scan->byte_margin;

    scan->query.kernels->scan_bytes(sums, tile, scan->byte_tables, scan->byte_units);
    if (find_close(scan, close, sums, tile->n_groups, margin) > tile->n_groups * SPARSE_ROWS)
        return false;
    for (size_t g = 0; g < tile->n_groups; g++)
        list_rows(scan, close[g]);
    return true;
}

static void scan_finely(AnnPqScan *scan, const AnnCodeTile *tile)
{
    bool use_halves = scan->half_tables && scan->query.kernels->scan_halves;
    bool is_screening = scan->tables && use_halves;
    alignas(64) float sums[TILE_ROWS];
    Piece close[ANN_TILE_GROUPS];

    sum_tile(scan, sums, tile, use_halves);
    find_close(scan, close, sums, tile->n_groups, is_screening ? scan->screen_margin : 0);
    for (size_t g = 0; g < tile->n_groups; g++) {
        if (is_screening)
            list_rows(scan, close[g]);
        else
            offer_rows(scan, close[g], sums + g * ANN_PQ_GROUP_ROWS);
    }
}

/* Takes a tile off the front of the groups. */
static void scan_tile(AnnPqScan *scan)
{
    const AnnIvfPq *index = scan->query.index;
    AnnCodeTile tile = start_tile(index, ANN_MIN(scan->n_groups, ANN_TILE_GROUPS));

    for (size_t g = 0; g < ANN_TILE_GROUPS; g++) {
        size_t next = scan->groups[ANN_MIN(g + ANN_TILE_GROUPS, scan->n_groups - 1)].first_row;

        tile.groups[g] = find_codes(scan, scan->groups[ANN_MIN(g, scan->n_groups - 1)].first_row);
        tile.next_groups[g] = find_codes(scan, next);
        ann_prefetch_bytes(&index->terms[next], ANN_PQ_GROUP_ROWS * sizeof(AnnPqTerms));
    }
    if (!screen_by_bytes(scan, &tile))
        scan_finely(scan, &tile);
    scan->n_groups -= tile.n_groups;
    memmove(scan->groups, scan->groups + tile.n_groups, scan->n_groups * sizeof(Piece));
}

static void add_list(AnnPqScan *scan, AnnHit list)
{
    const uint32_t *dead = scan->query.batch->dead;
    size_t start = scan->query.index->list_starts[list.row];
    size_t end = scan->query.index->list_starts[list.row + 1];

    for (size_t row = start - start % ANN_PQ_GROUP_ROWS; row < end; row += ANN_PQ_GROUP_ROWS) {
        Piece piece = {list, (uint32_t)row, ann_live_rows(dead, row, end)};

        if (piece.live == 0)
            continue;
        piece.live &= ~ann_low_bits(ANN_MAX(start, row) - row);
        if (__builtin_popcount(piece.live) <= SPARSE_ROWS) {
            list_rows(scan, piece);
            continue;
        }
        scan->groups[scan->n_groups++] = piece;
        if (scan->n_groups == (size_t)2 * ANN_TILE_GROUPS)
            scan_tile(scan);
    }
}

static void scan_what_waits(AnnPqScan *scan)
{
    while (scan->n_groups > 0)
        scan_tile(scan);
    scan_listed(scan);
}

AnnPqScan *ann_pq_scan_start(const AnnPqQuery *query, char *scratch)
{
    AnnPqScan *scan = place_scan(query, scratch);

    if (query->index->codebook_kind != ANN_CODEBOOK_CLUSTER) {
        fill_tables(scan, 0);
        fill_byte_tables(scan, query->n_rows);
    }
    return scan;
}

void ann_pq_scan_list(AnnPqScan *scan, AnnHit list)
{
    size_t n_rows = ann_pq_list_rows(scan->query.index, list.row);

    if (n_rows == 0)
        return;
    if (scan->query.index->codebook_kind == ANN_CODEBOOK_CLUSTER) {
        scan_what_waits(scan);
        fill_tables(scan, list.row);
        fill_byte_tables(scan, n_rows);
    }
    add_list(scan, list);
}

void ann_pq_scan_finish(AnnPqScan *scan)
{
    scan_what_waits(scan);
    ann_best_finish(&scan->best, scan->query.hits, scan->query.batch->k);
}
