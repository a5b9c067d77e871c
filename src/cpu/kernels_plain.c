/* The reference for every other level and device, and what runs on processors other than x86. */
#include "cpu/kernels.h"

#include <assert.h>
#include <string.h>

#include "protocol/row.h"

static uint16_t half_from_float(float value)
{
    uint32_t sign = signbit(value) ? 0x8000 : 0;
    float magnitude = fabsf(value);
    uint32_t bits;

    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24F));

    /* Round the 13 dropped bits to even, then move the exponent's bias from 127 to 15. */
    memcpy(&bits, &magnitude, sizeof(bits));
    bits += 0xFFF + (bits >> 13 & 1);
    return (uint16_t)(sign | ((bits >> 13) - (112 << 10)));
}

static void narrow(uint16_t *to, const float *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = half_from_float(from[i]);
}

static void widen(float *to, const uint16_t *from, size_t count)
{
    ann_row_from_halves(to, from, (uint32_t)count);
}

static float dot(const float *a, const float *b, size_t width)
{
    float sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < width; i++)
        sum += a[i] * b[i];
    return sum;
}

static float distance(const float *a, const float *b, size_t width)
{
    float sum = 0;

    for (size_t i = 0; i < width; i++)
        sum += (a[i] - b[i]) * (a[i] - b[i]);
    return sum;
}

static void dots(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width)
{
    for (size_t j = 0; j < b.n_rows; j++)
        for (size_t i = 0; i < a.n_rows; i++)
            to[i * to_stride + j] = dot(a.data + i * a.stride, b.data + j * b.stride, width);
}

static void distances(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width)
{
    for (size_t j = 0; j < b.n_rows; j++)
        for (size_t i = 0; i < a.n_rows; i++)
            to[i * to_stride + j] = distance(a.data + i * a.stride, b.data + j * b.stride, width);
}

static void table(float *to, const float *query, const float *codewords, size_t n_codewords,
                  size_t width)
{
    dots(to, 0, (AnnMatrix){query, 0, 1}, (AnnMatrix){codewords, width, n_codewords}, width);
}

static void half_dots(float *to, const float *queries, size_t n_queries, const uint16_t *rows,
                      size_t n_rows, size_t width)
{
    float piece[256];

    memset(to, 0, n_queries * n_rows * sizeof(float));
    for (size_t i = 0; i < n_rows; i++) {
        for (size_t first = 0; first < width; first += 256) {
            size_t count = ANN_MIN(width - first, 256);

            widen(piece, rows + i * width + first, count);
            for (size_t q = 0; q < n_queries; q++)
                to[q * n_rows + i] += dot(queries + q * width + first, piece, count);
        }
    }
}

static float read_element(AnnEncoding encoding, const void *codes, size_t i)
{
    float value;

    if (encoding == ANN_ENCODING_BYTES)
        return ((const int8_t *)codes)[i];
    if (encoding == ANN_ENCODING_SIGNS)
        return ((const uint8_t *)codes)[i / 8] >> i % 8 & 1 ? -1 : 1;
    widen(&value, (const uint16_t *)codes + i, 1);
    return value;
}

static float row_sum(const float *query, const AnnFlat *flat, bool is_l1, uint32_t row)
{
    const void *codes = ann_flat_row(flat, row);
    size_t width = ann_flat_width(flat);
    float sum = 0;

    if (flat->encoding == ANN_ENCODING_BITS)
        return ann_common_bits(query, codes, ann_flat_row_bytes(flat));
    for (size_t i = 0; i < width; i++) {
        float element = read_element(flat->encoding, codes, i);

        sum += is_l1 ? fabsf(query[i] - flat->terms[row].scale * element) : query[i] * element;
    }
    return sum;
}

static void row_sums(float *to, const float *query, const AnnFlat *flat, bool is_l1,
                     const uint32_t *rows, size_t n_rows)
{
    for (size_t i = 0; i < n_rows; i++)
        to[i] = row_sum(query, flat, is_l1, rows[i]);
}

static float round_halves(int16_t *to, const uint16_t *from, size_t count)
{
    float norm2 = 0;

    for (size_t i = 0; i < count; i++) {
        float element = read_element(ANN_ENCODING_HALVES, from, i);

        norm2 += element * element;
    }

    float unit = ann_rounding_unit(norm2);

    for (size_t i = 0; i < count; i++)
        to[i] = (int16_t)rintf(read_element(ANN_ENCODING_HALVES, from, i) / unit);
    return unit;
}

static void score_strip(AnnStripScores *to, const AnnPanel *panel, const AnnStrip *strip,
                        size_t width)
{
    for (size_t t = 0; t < ANN_STRIP_TARGETS; t++) {
        AnnFlatTerms target = {strip->norms2[t], strip->scales[t], 0};
        int32_t products[ANN_PANEL_POINTS] = {};

        for (size_t i = 0; i < width; i++)
            for (size_t p = 0; p < ANN_PANEL_POINTS; p++)
                products[p] += panel->codes[(i / 2 * ANN_PANEL_POINTS + p) * 2 + i % 2] *
                               strip->codes[t * width + i];
        to->close[t] = 0;
        for (size_t p = 0; p < ANN_PANEL_POINTS; p++) {
            AnnFlatTerms point = {.scale = panel->scales[p]};

            to->scores[t][p] = ann_pair_score(ANN_SCORE_L2, point, target, (float)products[p]);
            to->close[t] |= (uint32_t)(to->scores[t][p] <= panel->limits[p]) << p;
        }
    }
}

static void insert(uint64_t *list, size_t length, uint64_t value)
{
    uint64_t *hole = list + length - 1;

    for (; hole[-1] > value; hole--)
        *hole = hole[-1];
    *hole = value;
}

static void nearest(uint32_t *labels, const float *points, size_t stride, size_t n_points,
                    const float *centroids, uint32_t n_centroids, size_t width)
{
    for (size_t i = 0; i < n_points; i++) {
        float lowest = INFINITY;

        labels[i] = 0;
        for (uint32_t c = 0; c < n_centroids; c++) {
            float score = distance(points + i * stride, centroids + c * width, width);

            if (score < lowest) {
                lowest = score;
                labels[i] = c;
            }
        }
    }
}

static uint32_t find_lowest(const float *dots, const float *norms2, size_t count)
{
    uint32_t place = 0;
    float least = INFINITY;

    for (uint32_t i = 0; i < count; i++) {
        if (norms2[i] - 2 * dots[i] < least) {
            least = norms2[i] - 2 * dots[i];
            place = i;
        }
    }
    return place;
}

static void accumulate(double *sums, const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i];
}

/* words points at the row's first word. */
static uint32_t read_code(const uint32_t *words, size_t subspace, uint32_t pq_bits)
{
    size_t bit = subspace * pq_bits;
    const uint32_t *word = words + bit / 32 * ANN_PQ_GROUP_ROWS;
    uint32_t code = word[0] >> bit % 32;

    assert(pq_bits <= ANN_MAX_PQ_BITS);
    if (bit % 32 + pq_bits > 32)
        code |= word[ANN_PQ_GROUP_ROWS] << (32 - bit % 32);
    return code & ((1U << pq_bits) - 1);
}

static void scan(float *sums, const AnnCodeTile *tile, const float *tables)
{
    uint32_t pq_bits = tile->pq_bits;

    for (size_t g = 0; g < tile->n_groups; g++, sums += ANN_PQ_GROUP_ROWS) {
        memset(sums, 0, ANN_PQ_GROUP_ROWS * sizeof(float));
        for (size_t s = 0; s < tile->pq_dim; s++)
            for (size_t r = 0; r < ANN_PQ_GROUP_ROWS; r++)
                sums[r] += tables[(s << pq_bits) + read_code(tile->groups[g] + r, s, pq_bits)];
    }
}

static uint32_t at_most(const float *keys, float limit)
{
    uint32_t bits = 0;

    for (size_t i = 0; i < ANN_PQ_GROUP_ROWS; i++)
        bits |= (uint32_t)(keys[i] <= limit) << i;
    return bits;
}

const AnnKernels ann_kernels_plain = {
    .name = "plain",
    .narrow = narrow,
    .widen = widen,
    .dots = dots,
    .distances = distances,
    .table = table,
    .half_dots = half_dots,
    .row_sums = row_sums,
    .round_halves = round_halves,
    .score_strip = score_strip,
    .insert = insert,
    .nearest = nearest,
    .find_lowest = find_lowest,
    .accumulate = accumulate,
    .scan = scan,
    .at_most = at_most,
};
