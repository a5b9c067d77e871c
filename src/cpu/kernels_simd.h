/*
 * The kernels for any vector width. A level's file defines TARGET, LANES, its tiles, the types
 * Floats and Words and the vec_ functions, and then includes this one.
 *
 * INLINE functions take their shape as constant arguments, so that their loops unroll and their
 * arrays live in registers.
 */
#include <string.h>

#define ROW_TILE 4
#define POINT_VECTORS 4
#define GROUP_VECTORS (ANN_PQ_GROUP_ROWS / LANES)
/* Memory serves many scattered rows side by side faster than a few in bursts. */
#define SCATTERED_TILE 8
#define LEAD_ROWS 24

INLINE Floats vec_load(const float *from)
{
    Floats value;

    memcpy(&value, from, sizeof(value));
    return value;
}

INLINE Words vec_load_words(const uint32_t *from)
{
    Words value;

    memcpy(&value, from, sizeof(value));
    return value;
}

INLINE void vec_store(float *to, Floats value)
{
    memcpy(to, &value, sizeof(value));
}

TARGET static void narrow(uint16_t *to, const float *from, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store_halves(to + i, vec_load(from + i));
}

TARGET static void widen(float *to, const uint16_t *from, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_load_halves(from + i));
}

INLINE Floats add_term(Floats sum, Floats a, Floats b, bool subtract)
{
    return subtract ? vec_fma(a - b, a - b, sum) : vec_fma(a, b, sum);
}

INLINE Floats vec_load_some(const float *from, size_t count)
{
    return count == LANES ? vec_load(from) : vec_load_first(from, count);
}

INLINE void add_terms(Floats sums[ROW_TILE][QUERY_TILE], AnnMatrix a, AnnMatrix b, size_t column,
                      size_t count, bool subtract)
{
    for (size_t r = 0; r < b.n_rows; r++)
        for (size_t q = 0; q < a.n_rows; q++)
            sums[r][q] = add_term(sums[r][q], vec_load_some(a.data + q * a.stride + column, count),
                                  vec_load_some(b.data + r * b.stride + column, count), subtract);
}

INLINE void score_tile(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width,
                       bool subtract)
{
    Floats sums[ROW_TILE][QUERY_TILE] = {};
    size_t i = 0;

    for (; i + LANES <= width; i += LANES)
        add_terms(sums, a, b, i, LANES, subtract);
    if (i < width)
        add_terms(sums, a, b, i, width % LANES, subtract);
#pragma GCC unroll 4
    for (size_t r = 0; r < b.n_rows; r++)
        for (size_t q = 0; q < a.n_rows; q++)
            to[q * to_stride + r] = vec_sum(sums[r][q]);
}

INLINE AnnMatrix slice(AnnMatrix matrix, size_t first, size_t n_rows)
{
    return (AnnMatrix){matrix.data + first * matrix.stride, matrix.stride, n_rows};
}

INLINE void score_slice(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width,
                        bool subtract)
{
    size_t q = 0;

    for (; q + QUERY_TILE <= a.n_rows; q += QUERY_TILE)
        score_tile(to + q * to_stride, to_stride, slice(a, q, QUERY_TILE), b, width, subtract);
    for (; q < a.n_rows; q++)
        score_tile(to + q * to_stride, to_stride, slice(a, q, 1), b, width, subtract);
}

INLINE void score_rows(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width,
                       bool subtract)
{
    size_t r = 0;

    for (; r + ROW_TILE <= b.n_rows; r += ROW_TILE)
        score_slice(to + r, to_stride, a, slice(b, r, ROW_TILE), width, subtract);
    for (; r < b.n_rows; r++)
        score_slice(to + r, to_stride, a, slice(b, r, 1), width, subtract);
}

TARGET static void dots(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width)
{
    score_rows(to, to_stride, a, b, width, false);
}

TARGET static void distances(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width)
{
    score_rows(to, to_stride, a, b, width, true);
}

/* A vector holds several whole codewords, so adding neighbours repeatedly leaves their sums. */
INLINE void folded_table(float *to, const float *query, const float *codewords, size_t n_codewords,
                         size_t width)
{
    float repeated[LANES];

    for (size_t i = 0; i < LANES; i++)
        repeated[i] = query[i % width];
    for (size_t c = 0; c < n_codewords; c += LANES) {
        Floats terms[8];

        for (size_t i = 0; i < width; i++)
            terms[i] = vec_load(repeated) * vec_load(codewords + c * width + i * LANES);
#pragma GCC unroll 3
        for (size_t left = width / 2; left > 0; left /= 2)
            for (size_t i = 0; i < left; i++)
                terms[i] = vec_add_pairs(terms[2 * i], terms[2 * i + 1]);
        vec_store(to + c, terms[0]);
    }
}

TARGET static void table(float *to, const float *query, const float *codewords, size_t n_codewords,
                         size_t width)
{
    if (width == 1)
        folded_table(to, query, codewords, n_codewords, 1);
    else if (width == 2)
        folded_table(to, query, codewords, n_codewords, 2);
    else if (width == 4)
        folded_table(to, query, codewords, n_codewords, 4);
    else if (width == 8)
        folded_table(to, query, codewords, n_codewords, 8);
    else
        dots(to, 0, (AnnMatrix){query, 0, 1}, (AnnMatrix){codewords, width, n_codewords}, width);
}

INLINE void half_tile(float *to, size_t to_stride, const float *queries, size_t n_queries,
                      const uint16_t *rows, size_t n_rows, size_t width)
{
    Floats sums[ROW_TILE][QUERY_TILE] = {};

    for (size_t i = 0; i < width; i += LANES) {
        for (size_t r = 0; r < n_rows; r++) {
            Floats row = vec_load_halves(rows + r * width + i);

            /* Hardware prefetchers lose track of several short streams. */
            __builtin_prefetch(rows + (r + ROW_TILE) * width + i);
            for (size_t q = 0; q < n_queries; q++)
                sums[r][q] = vec_fma(row, vec_load(queries + q * width + i), sums[r][q]);
        }
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < n_rows; r++)
        for (size_t q = 0; q < n_queries; q++)
            to[q * to_stride + r] = vec_sum(sums[r][q]);
}

INLINE void half_strip(float *to, size_t to_stride, const float *queries, size_t n_queries,
                       const uint16_t *rows, size_t n_rows, size_t width)
{
    size_t q = 0;

    for (; q + QUERY_TILE <= n_queries; q += QUERY_TILE)
        half_tile(to + q * to_stride, to_stride, queries + q * width, QUERY_TILE, rows, n_rows,
                  width);
    for (; q < n_queries; q++)
        half_tile(to + q * to_stride, to_stride, queries + q * width, 1, rows, n_rows, width);
}

TARGET static void half_dots(float *to, const float *queries, size_t n_queries,
                             const uint16_t *rows, size_t n_rows, size_t width)
{
    size_t r = 0;

    for (; r + ROW_TILE <= n_rows; r += ROW_TILE)
        half_strip(to + r, n_rows, queries, n_queries, rows + r * width, ROW_TILE, width);
    for (; r < n_rows; r++)
        half_strip(to + r, n_rows, queries, n_queries, rows + r * width, 1, width);
}

INLINE Floats load_codes(AnnEncoding encoding, const char *codes, size_t i)
{
    if (encoding == ANN_ENCODING_BYTES)
        return vec_load_bytes((const int8_t *)codes + i);
    if (encoding == ANN_ENCODING_SIGNS)
        return vec_load_signs((const uint8_t *)codes + i / 8);
    return vec_load_halves((const uint16_t *)codes + i);
}

/* Meanwhile it fetches the next tile's rows, a line of each in turn, from their second on. */
INLINE void sum_tile(float *to, const float *query, const AnnFlat *flat, bool is_l1,
                     const uint32_t rows[2 * SCATTERED_TILE])
{
    size_t width = ann_flat_width(flat);
    size_t code_bits = flat->encoding == ANN_ENCODING_HALVES  ? 16
                       : flat->encoding == ANN_ENCODING_BYTES ? 8
                                                              : 1;
    const char *codes[2 * SCATTERED_TILE];
    Floats sums[SCATTERED_TILE] = {};

    for (size_t r = 0; r < 2 * (size_t)SCATTERED_TILE; r++)
        codes[r] = ann_flat_row(flat, rows[r]);
    for (size_t i = 0; i < width; i += LANES) {
        size_t ahead = ANN_MIN(i * code_bits / 8 + ANN_CACHE_LINE_BYTES, width * code_bits / 8 - 1);

        if (i * code_bits / 8 % ANN_CACHE_LINE_BYTES == 0) {
#pragma GCC unroll 8
            for (size_t r = 0; r < SCATTERED_TILE; r++)
                __builtin_prefetch(codes[SCATTERED_TILE + r] + ahead);
        }
#pragma GCC unroll 8
        for (size_t r = 0; r < SCATTERED_TILE; r++) {
            Floats row = load_codes(flat->encoding, codes[r], i);

            if (is_l1)
                sums[r] +=
                    (Floats)((Words)(vec_load(query + i) - row * flat->terms[rows[r]].scale) &
                             INT32_MAX);
            else
                sums[r] = vec_fma(row, vec_load(query + i), sums[r]);
        }
    }
#pragma GCC unroll 8
    for (size_t r = 0; r < SCATTERED_TILE; r++)
        to[r] = vec_sum(sums[r]);
}

/* Fetches the first line of the rows from *ahead on, until it leads the given place. */
INLINE void lead_rows(const AnnFlat *flat, const uint32_t *rows, size_t n_rows, size_t place,
                      size_t *ahead)
{
    for (; *ahead < ANN_MIN(place + LEAD_ROWS, n_rows); ++*ahead)
        __builtin_prefetch(ann_flat_row(flat, rows[*ahead]));
}

INLINE void sum_rows(float *to, const float *query, AnnFlat flat, AnnEncoding encoding, bool is_l1,
                     const uint32_t *rows, size_t n_rows)
{
    flat.encoding = encoding;
    for (size_t first = 0, ahead = 0; first < n_rows; first += SCATTERED_TILE) {
        uint32_t tile[2 * SCATTERED_TILE];
        float sums[SCATTERED_TILE];

        lead_rows(&flat, rows, n_rows, first, &ahead);
        for (size_t r = 0; r < 2 * (size_t)SCATTERED_TILE; r++)
            tile[r] = rows[ANN_MIN(first + r, n_rows - 1)];
        sum_tile(sums, query, &flat, is_l1, tile);
        for (size_t r = 0; r < SCATTERED_TILE && first + r < n_rows; r++)
            to[first + r] = sums[r];
    }
}

INLINE void count_rows(float *to, const float *query, AnnFlat flat, const uint32_t *rows,
                       size_t n_rows)
{
    for (size_t i = 0, ahead = 0; i < n_rows; i++) {
        lead_rows(&flat, rows, n_rows, i, &ahead);
        to[i] = ann_common_bits(query, ann_flat_row(&flat, rows[i]), ann_flat_row_bytes(&flat));
    }
}

TARGET static void row_sums(float *to, const float *query, const AnnFlat *flat, bool is_l1,
                            const uint32_t *rows, size_t n_rows)
{
    if (flat->encoding == ANN_ENCODING_BITS)
        count_rows(to, query, *flat, rows, n_rows);
    else if (flat->encoding == ANN_ENCODING_SIGNS)
        sum_rows(to, query, *flat, ANN_ENCODING_SIGNS, false, rows, n_rows);
    else if (flat->encoding == ANN_ENCODING_BYTES && is_l1)
        sum_rows(to, query, *flat, ANN_ENCODING_BYTES, true, rows, n_rows);
    else if (flat->encoding == ANN_ENCODING_BYTES)
        sum_rows(to, query, *flat, ANN_ENCODING_BYTES, false, rows, n_rows);
    else if (is_l1)
        sum_rows(to, query, *flat, ANN_ENCODING_HALVES, true, rows, n_rows);
    else
        sum_rows(to, query, *flat, ANN_ENCODING_HALVES, false, rows, n_rows);
}

/* Each lane follows one point, so finding the minimum needs no work across lanes. */
INLINE void nearest_tile(Words *labels, const float *columns, const float *centroids,
                         uint32_t n_centroids, size_t width)
{
    Floats lowest[POINT_VECTORS];

    for (size_t v = 0; v < POINT_VECTORS; v++)
        lowest[v] = vec_repeat(INFINITY);
    for (uint32_t c = 0; c < n_centroids; c++) {
        Floats scores[POINT_VECTORS] = {};

        for (size_t i = 0; i < width; i++)
            for (size_t v = 0; v < POINT_VECTORS; v++)
                scores[v] = add_term(scores[v], vec_load(columns + (i * POINT_VECTORS + v) * LANES),
                                     vec_repeat(centroids[c * width + i]), true);
        for (size_t v = 0; v < POINT_VECTORS; v++)
            vec_keep_lower(&lowest[v], &labels[v], scores[v], c);
    }
}

TARGET static void nearest(uint32_t *labels, const float *points, size_t stride, size_t n_points,
                           const float *centroids, uint32_t n_centroids, size_t width)
{
    const size_t tile = (size_t)POINT_VECTORS * LANES;
    alignas(Floats) float columns[ANN_CPU_NARROW_WIDTH * POINT_VECTORS * LANES];

    for (size_t first = 0; first < n_points; first += tile) {
        size_t count = ANN_MIN(tile, n_points - first);
        Words found[POINT_VECTORS] = {};

        for (size_t i = 0; i < width; i++)
            for (size_t p = 0; p < tile; p++)
                columns[i * tile + p] = p < count ? points[(first + p) * stride + i] : 0;
        if (width == 2)
            nearest_tile(found, columns, centroids, n_centroids, 2);
        else if (width == 4)
            nearest_tile(found, columns, centroids, n_centroids, 4);
        else
            nearest_tile(found, columns, centroids, n_centroids, width);
        memcpy(labels + first, found, count * sizeof(uint32_t));
    }
}

TARGET static uint32_t find_lowest(const float *dots, const float *norms2, size_t count)
{
    Floats lowest = vec_repeat(INFINITY);
    Words firsts = {};
    uint32_t place = UINT32_MAX;
    float least = INFINITY;
    uint32_t i = 0;

    for (; i + LANES <= count; i += LANES)
        vec_keep_lower(&lowest, &firsts, vec_load(norms2 + i) - 2 * vec_load(dots + i), i);
    for (uint32_t lane = 0; lane < LANES; lane++)
        least = ANN_MIN(least, lowest[lane]);
    for (uint32_t lanes = vec_at_most(lowest, vec_repeat(least)); lanes; lanes &= lanes - 1)
        place = ANN_MIN(place, firsts[__builtin_ctz(lanes)] + __builtin_ctz(lanes));
    for (; i < count; i++) {
        if (norms2[i] - 2 * dots[i] < least) {
            least = norms2[i] - 2 * dots[i];
            place = i;
        }
    }
    return place;
}

TARGET static void accumulate(double *sums, const float *values, size_t count)
{
#pragma omp simd simdlen(LANES)
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

INLINE void scan_group(float *to, const AnnCodeTile *tile, size_t group, uint32_t pq_bits,
                       const float *tables)
{
    Floats sums[GROUP_VECTORS] = {};

    for (size_t s = 0; s < tile->pq_dim; s++) {
        size_t at = s * pq_bits / 32 * ANN_PQ_GROUP_ROWS;
        const uint32_t *word = tile->groups[group] + at;
        uint32_t shift = s * pq_bits % 32;

        __builtin_prefetch(tile->next_groups[group] + at + s % 2 * ANN_PQ_GROUP_ROWS / 2);
        for (size_t v = 0; v < GROUP_VECTORS; v++) {
            Words codes = vec_load_words(word + v * LANES) >> shift;

            if (shift + pq_bits > 32)
                codes |= vec_load_words(word + ANN_PQ_GROUP_ROWS + v * LANES) << (32 - shift);
            sums[v] += vec_look_up(tables + (s << pq_bits), codes & ((1U << pq_bits) - 1), pq_bits);
        }
    }
    for (size_t v = 0; v < GROUP_VECTORS; v++)
        vec_store(to + v * LANES, sums[v]);
}

TARGET static void scan(float *sums, const AnnCodeTile *tile, const float *tables)
{
    for (size_t g = 0; g < tile->n_groups; g++, sums += ANN_PQ_GROUP_ROWS) {
        if (tile->pq_bits == 4)
            scan_group(sums, tile, g, 4, tables);
        else if (tile->pq_bits == 8)
            scan_group(sums, tile, g, 8, tables);
        else
            scan_group(sums, tile, g, tile->pq_bits, tables);
    }
}

TARGET static uint32_t at_most(const float *keys, float limit)
{
    uint32_t bits = 0;

    for (size_t v = 0; v < GROUP_VECTORS; v++)
        bits |= vec_at_most(vec_load(keys + v * LANES), vec_repeat(limit)) << v * LANES;
    return bits;
}
