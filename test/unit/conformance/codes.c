/* flat_pack and flat_search in every encoding and score. flat.c goes deeper into halves. */
#include "codes.h"

#include <stdio.h>
#include <string.h>

const Coding CODINGS[10] = {
    {"halves, l2", ANN_ENCODING_HALVES, ANN_SCORE_L2},
    {"halves, dot", ANN_ENCODING_HALVES, ANN_SCORE_DOT},
    {"halves, l1", ANN_ENCODING_HALVES, ANN_SCORE_L1},
    {"bytes, l2", ANN_ENCODING_BYTES, ANN_SCORE_L2},
    {"bytes, dot", ANN_ENCODING_BYTES, ANN_SCORE_DOT},
    {"bytes, l1", ANN_ENCODING_BYTES, ANN_SCORE_L1},
    {"signs, l2", ANN_ENCODING_SIGNS, ANN_SCORE_L2},
    {"signs, dot", ANN_ENCODING_SIGNS, ANN_SCORE_DOT},
    {"bits, hamming", ANN_ENCODING_BITS, ANN_SCORE_HAMMING},
    {"bits, jaccard", ANN_ENCODING_BITS, ANN_SCORE_JACCARD},
};

typedef struct CodesCase {
    const char *name;
    uint32_t n_rows;
    uint32_t dims;
    uint32_t n_queries;
    uint32_t k;
    uint32_t dead_percent;
    Data data;
} CodesCase;

static const CodesCase cases[] = {
    {"one row", 1, 3, 1, 10, 0, DATA_NORMAL},
    {"one dimension", 2100, 1, 3, 10, 0, DATA_NORMAL},
    {"usual", 1100, 300, 3, 20, 30, DATA_NORMAL},
    {"lone query", 9000, 12, 1, 20, 10, DATA_NORMAL},
    {"some queries", 600, 150, 20, 5, 0, DATA_NORMAL},
    {"many queries", 300, 140, 70, 5, 10, DATA_NORMAL},
    {"widest", 20, ANN_MAX_DIMS, 2, 20, 0, DATA_NORMAL},
    {"large batch", 100, 5, 1000, 4, 10, DATA_NORMAL},
    {"large k", 3000, 9, 2, 2500, 10, DATA_NORMAL},
    {"all dead", 300, 20, 2, 10, 100, DATA_NORMAL},
    {"tiny", 200, 70, 3, 200, 0, DATA_TINY},
    {"vanishing", 200, 20, 6, 200, 0, DATA_VANISHING},
    {"huge", 200, 70, 3, 200, 0, DATA_HUGE},
    {"uneven", 200, 70, 6, 200, 0, DATA_UNEVEN},
    {"ties", 1500, 20, 3, 50, 10, DATA_TIES},
};

float *random_rows(Coding coding, Data data, size_t n_rows, size_t dims)
{
    if (coding.encoding != ANN_ENCODING_BITS)
        return random_matrix(data, n_rows, dims);

    void *rows = host_array(n_rows * dims, sizeof(uint32_t));
    uint32_t *words = rows;

    for (size_t row = 0; row < n_rows; row++) {
        uint32_t *own = words + row * dims;
        uint32_t kind = random_below(20);

        /* Among them are empty strings, sparse ones, and patterns that would be NaNs. */
        for (size_t i = 0; i < dims && kind > 0; i++)
            own[i] = kind == 1  ? 0xFFA00001
                     : kind < 6 ? 1U << random_below(32)
                                : random_below(UINT32_MAX);
        if (data == DATA_TIES && row > 3)
            memcpy(own, words + random_below(4) * dims, dims * sizeof(uint32_t));
    }
    return rows;
}

/* In two calls, as a growing log does. */
AnnFlat pack_codes(Rig rig, AnnEncoding encoding, const float *host_rows, uint32_t n_rows,
                   uint32_t dims)
{
    const float *rows = to_device(rig, host_rows, n_rows, dims * sizeof(float));
    AnnFlat flat = {.dims = dims, .n_rows = n_rows, .encoding = encoding};
    uint32_t split = n_rows / 3;

    flat.codes = device_array(rig, n_rows, ann_flat_row_bytes(&flat));
    flat.terms = device_array(rig, n_rows, sizeof(AnnFlatTerms));
    rig.device->flat_pack(rig.queue, &flat, 0, rows, split);
    rig.device->flat_pack(rig.queue, &flat, split, rows + (size_t)split * dims, n_rows - split);
    return flat;
}

double true_score(AnnScore score, const float *query, const float *row, size_t dims)
{
    double sum = 0;
    double either = 0;

    if (score == ANN_SCORE_L2 || score == ANN_SCORE_DOT)
        return exact_score(score, query, row, dims);
    for (size_t i = 0; i < dims; i++) {
        uint32_t a, b;

        memcpy(&a, &query[i], sizeof(a));
        memcpy(&b, &row[i], sizeof(b));
        sum += score == ANN_SCORE_L1 ? fabs((double)query[i] - row[i]) : __builtin_popcount(a ^ b);
        either += __builtin_popcount(a | b);
    }
    return score != ANN_SCORE_JACCARD ? sum : either > 0 ? sum / either : 1;
}

void run_codings(const char *family, const char *name, void (*body)(const void *),
                 const void *shape)
{
    for (size_t i = 0; i < LENGTH(CODINGS); i++) {
        char full[96];

        (void)snprintf(full, sizeof(full), "%s, %s", CODINGS[i].name, name);
        run_case(family, full, body, &(Variant){CODINGS[i], shape});
    }
}

/* How far from a score its bounds may be. */
static double allowance(Coding coding, const float *query, const float *row, uint32_t dims)
{
    if (coding.encoding == ANN_ENCODING_BITS)
        return coding.score == ANN_SCORE_JACCARD ? 0x1p-20 : 0;

    double query_norm = exact_norm(query, dims) + 0x1p-62;
    double norm = exact_norm(row, dims) + 0x1p-62;
    double loss = coding.encoding == ANN_ENCODING_SIGNS   ? 1.2
                  : coding.encoding == ANN_ENCODING_BYTES ? 0.03
                                                          : 0.001;
    double rounding = 2 * ann_sum_error(dims);

    if (coding.score == ANN_SCORE_L1)
        return 2 * sqrt(dims) * (loss * norm + rounding * (norm + query_norm));
    return 4 * (loss + rounding) * norm * query_norm + 0x1p-122 +
           (coding.score == ANN_SCORE_L2 ? 0x1p-18 * (norm * norm + query_norm * query_norm) : 0);
}

static void bounds_case(const void *input)
{
    Coding coding = ((const Variant *)input)->coding;
    const CodesCase *shape = ((const Variant *)input)->shape;
    uint32_t n_rows = shape->n_rows, dims = shape->dims, k = shape->k;
    const float *rows = random_rows(coding, shape->data, n_rows, dims);
    const float *queries = random_rows(coding, shape->data, shape->n_queries, dims);
    const uint32_t *dead = random_bitmap(n_rows, shape->dead_percent);
    const uint32_t *twins = find_twins(rows, n_rows, dims);
    Expected *expected = host_array(n_rows, sizeof(Expected));
    Rig rigs[2] = {tested, reference};
    AnnHit *hits[2];

    for (size_t i = 0; i < 2; i++) {
        AnnFlat flat = pack_codes(rigs[i], coding.encoding, rows, n_rows, dims);
        const uint32_t *hidden =
            to_device(rigs[i], dead, ANN_DIV_CEIL(n_rows, 32), sizeof(uint32_t));

        hits[i] = host_array((size_t)shape->n_queries * k, sizeof(AnnHit));
        rigs[i].device->flat_search(
            rigs[i].queue, &flat,
            &(AnnBatch){coding.score, queries, shape->n_queries, k, hidden, hits[i], false});
    }
    for (size_t q = 0; q < shape->n_queries; q++) {
        const float *query = queries + q * dims;
        const AnnHit *own = hits[0] + q * k;

        for (size_t r = 0; r < n_rows; r++) {
            double score = true_score(coding.score, query, rows + r * dims, dims);

            expected[r] = (Expected){bit_is_set(dead, r) ? ROW_EXCLUDED : ROW_ELIGIBLE,
                                     score - allowance(coding, query, rows + r * dims, dims), score,
                                     twins[r]};
        }
        if (!check_hits(own, hits[1] + q * k, k, expected, n_rows))
            return;
        for (const AnnHit *hit = own; hit < own + k && hit->row != ANN_NO_ROW; hit++)
            EXPECT((double)hit->key + hit->slack >= expected[hit->row].highest_key,
                   "row %u's score is above its key and slack", hit->row);
    }
}

/* Rows that vary in only a few dimensions would have the same signs without the rotation. */
static void estimates_case(const void *input)
{
    Coding coding = *(const Coding *)input;
    const uint32_t n_rows = 300, dims = 600, used = 20;
    float *rows = random_matrix(DATA_NORMAL, n_rows + 1, dims);
    const float *query = rows + (size_t)n_rows * dims;
    AnnHit *hits = host_array(n_rows, sizeof(AnnHit));
    double bias = 0, squares = 0;

    for (size_t i = 0; i < (size_t)(n_rows + 1) * dims; i++)
        rows[i] = i % dims < used ? rows[i] + 0.5F : 0;

    /* Packed on one device and searched on the other, since indexes move between them. */
    AnnFlat flat = pack_codes(reference, coding.encoding, rows, n_rows, dims);

    flat.codes = to_device(tested, flat.codes, n_rows, ann_flat_row_bytes(&flat));
    flat.terms = to_device(tested, flat.terms, n_rows, sizeof(AnnFlatTerms));
    tested.device->flat_search(tested.queue, &flat,
                               &(AnnBatch){coding.score, query, 1, n_rows, nullptr, hits, true});
    for (size_t i = 0; i < n_rows; i++) {
        if (!EXPECT(hits[i].row < n_rows && hits[i].slack == INFINITY, "hit %zu is no estimate", i))
            return;

        const float *row = rows + (size_t)hits[i].row * dims;
        double error = (hits[i].key - true_score(coding.score, query, row, dims)) /
                       (exact_norm(query, dims) * exact_norm(row, dims));

        bias += error / n_rows;
        squares += error * error / n_rows;
    }

    double limit = coding.encoding == ANN_ENCODING_SIGNS ? 2 / sqrt(dims) : 0.005;

    EXPECT(sqrt(squares) < limit && fabs(bias) < limit, "estimates err by %g, with a bias of %g",
           sqrt(squares), bias);
}

void test_codes(void)
{
    for (size_t i = 0; i < LENGTH(cases); i++)
        run_codings("codes", cases[i].name, bounds_case, &cases[i]);
    for (size_t i = 0; i < LENGTH(CODINGS); i++)
        if (ann_encoding_is_coarse(CODINGS[i].encoding))
            run_case("estimates", CODINGS[i].name, estimates_case, &CODINGS[i]);
}
