/* pair, invert, prune and join. Sums of the inputs are exact, so there is one right answer. */
#include <stdlib.h>
#include <string.h>

#include "codes.h"

typedef struct PairCase {
    const char *name;
    AnnScore score;
    uint32_t n_rows;
    uint32_t dims;
    uint32_t k;
    uint32_t n_groups;
    uint32_t most_targets;
    bool is_own; /* the points are the targets' rows, and both are listed */
    Data data;
} PairCase;

static const PairCase pair_cases[] = {
    {"no groups", ANN_SCORE_L2, 10, 4, 3, 0, 10, true, DATA_NORMAL},
    {"nearest centroid", ANN_SCORE_L2, 700, 70, 1, 1, 300, false, DATA_NORMAL},
    {"cells", ANN_SCORE_L2, 1500, 33, 64, 5, 1500, true, DATA_NORMAL},
    {"few targets", ANN_SCORE_L2, 900, 5, 40, 300, 50, true, DATA_NORMAL},
    {"largest k", ANN_SCORE_L2, 1200, 12, ANN_MAX_NEIGHBOURS, 2, 1200, true, DATA_NORMAL},
    {"wide", ANN_SCORE_L2, 70, 3000, 5, 1, 70, true, DATA_NORMAL},
    {"ties", ANN_SCORE_L2, 1100, 8, 20, 1, 1100, true, DATA_TIES},
    {"hamming", ANN_SCORE_HAMMING, 900, 43, 30, 3, 900, true, DATA_NORMAL},
    {"hamming, one word", ANN_SCORE_HAMMING, 600, 1, 9, 1, 200, false, DATA_NORMAL},
    {"jaccard", ANN_SCORE_JACCARD, 900, 5, 30, 3, 900, true, DATA_NORMAL},
};

static uint32_t *shuffled_numbers(uint32_t count)
{
    uint32_t *numbers = host_array(count, sizeof(uint32_t));

    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = random_below(i + 1);

        numbers[i] = numbers[other];
        numbers[other] = i;
    }
    return numbers;
}

static float *exact_rows(const PairCase *shape, Coding coding)
{
    float *rows = random_rows(coding, shape->data, shape->n_rows, shape->dims);

    for (size_t i = 0; coding.score == ANN_SCORE_L2 && i < (size_t)shape->n_rows * shape->dims; i++)
        rows[i] = roundf(rows[i] * 8);
    return rows;
}

typedef struct Ranked {
    double score;
    uint32_t order;
    uint32_t row;
} Ranked;

static int compare_ranked(const void *left, const void *right)
{
    const Ranked *a = left, *b = right;

    if (a->score != b->score)
        return a->score < b->score ? -1 : 1;
    return (a->order > b->order) - (a->order < b->order);
}

static bool check_nearest(const PairCase *shape, const uint32_t *nearest, Ranked *ranked,
                          size_t count, uint32_t row)
{
    qsort(ranked, count, sizeof(Ranked), compare_ranked);
    for (size_t j = 0; j < shape->k; j++)
        if (nearest[j] != (j < count ? ranked[j].row : ANN_NO_ROW))
            return fail("neighbour %zu of row %u is %u", j, row, nearest[j]);
    return true;
}

static void pair_case(const void *input)
{
    const PairCase *shape = input;
    uint32_t n = shape->n_rows, dims = shape->dims;
    Coding coding = {nullptr,
                     shape->score == ANN_SCORE_L2 ? ANN_ENCODING_HALVES : ANN_ENCODING_BITS,
                     shape->score};
    const float *points = exact_rows(shape, coding);
    const float *targets = shape->is_own ? points : exact_rows(shape, coding);
    const uint32_t *list = shape->is_own ? shuffled_numbers(n) : nullptr;
    AnnGroup *groups = host_array(shape->n_groups, sizeof(AnnGroup));
    AnnPairing pairing = {shape->score, pack_codes(tested, coding.encoding, points, n, dims),
                          .groups = groups, .n_groups = shape->n_groups, .k = shape->k};
    uint32_t *nearest = device_array(tested, (size_t)n * shape->k, sizeof(uint32_t));
    Ranked *ranked = host_array(n, sizeof(Ranked));

    pairing.targets =
        shape->is_own ? pairing.points : pack_codes(tested, coding.encoding, targets, n, dims);
    pairing.point_rows = pairing.target_rows = to_device(tested, list, n, sizeof(uint32_t));
    for (size_t g = 0; g < shape->n_groups; g++) {
        uint32_t share = n / shape->n_groups;
        uint32_t count = g == 0 ? shape->most_targets : random_below(shape->most_targets);

        groups[g] = (AnnGroup){g * share, share - g % 4, random_below(n - count + 1), count};
    }
    tested.device->pair(tested.queue, nearest, &pairing);
    nearest = to_host(tested, nearest, (size_t)n * shape->k, sizeof(uint32_t));
    for (const AnnGroup *group = groups; group < groups + shape->n_groups; group++) {
        for (size_t p = group->first_point; p < group->first_point + group->n_points; p++) {
            size_t row = list ? list[p] : p, count = 0;

            for (size_t t = 0; t < group->n_centroids; t++) {
                size_t other = list ? list[group->first_centroid + t] : group->first_centroid + t;

                if (!shape->is_own || other != row)
                    ranked[count++] = (Ranked){
                        true_score(shape->score, points + row * dims, targets + other * dims, dims),
                        ann_pair_order(row, other), other};
            }
            if (!check_nearest(shape, nearest + row * shape->k, ranked, count, row))
                return;
            memset(nearest + row * shape->k, POISON_BYTE, shape->k * sizeof(uint32_t));
        }
    }
    for (size_t i = 0; i < (size_t)n * shape->k; i++)
        EXPECT(nearest[i] == UINT32_MAX, "a row outside the groups was written");
}

typedef struct TableCase {
    const char *name;
    uint32_t n_rows;
    uint32_t width;
    uint32_t n_labels; /* for invert */
    uint32_t room;     /* for each label; or prune's degree */
} TableCase;

static const TableCase table_cases[] = {
    {"no rows", 0, 4, 5, 4},
    {"one column", 1000, 1, 7, 1},
    {"usual", 700, 64, 700, 32},
    {"ample room", 300, 37, 900, 37},
    {"widest", 400, ANN_MAX_NEIGHBOURS, 300, ANN_MAX_DEGREE},
    {"more rows than hashes", 20000, 96, 500, 48},
};

/* Rows of distinct labels, some cut short. With as many labels as rows, none has its own number. */
static uint32_t *random_table(uint32_t n_rows, uint32_t width, uint32_t n_labels)
{
    uint32_t *table = host_array((size_t)n_rows * width, sizeof(uint32_t));
    const uint32_t *labels = nullptr;

    for (size_t row = 0; row < n_rows; row++) {
        uint32_t count = row % 7 == 0 ? random_below(width) : width;

        /* A shuffle for every row of a long table would take too long. */
        if (row % ANN_DIV_CEIL(n_rows, 1000) == 0)
            labels = shuffled_numbers(n_labels - 1);
        for (size_t j = 0; j < width; j++)
            table[row * width + j] = j < count ? (row + 1 + labels[j]) % n_labels : ANN_NO_ROW;
    }
    return table;
}

static uint32_t find_label(const uint32_t *row, uint32_t width, uint32_t label)
{
    uint32_t column = 0;

    while (column < width && row[column] != label)
        column++;
    return column;
}

static bool check_label(const AnnLabels *labels, uint32_t label, uint32_t count,
                        const uint32_t *rows, uint32_t room)
{
    uint32_t place = 0;

    for (uint32_t column = 0; column < labels->width; column++) {
        for (size_t row = 0; row < labels->n_rows; row++) {
            if (labels->data[row * labels->stride + column] != label)
                continue;
            if (place < room &&
                (rows[place] >= labels->n_rows || find_label(rows, room, rows[place]) != place ||
                 labels->data[(size_t)rows[place] * labels->stride + column] != label))
                return fail("place %u of label %u has row %u", place, label, rows[place]);
            place++;
        }
    }
    return EXPECT(count == place, "label %u has a count of %u, not %u", label, count, place);
}

static void invert_case(const void *input)
{
    const TableCase *shape = input;
    uint32_t n_labels = shape->n_labels, stride = ANN_MIN(shape->width + 1, n_labels - 1);
    const uint32_t *table = random_table(shape->n_rows, stride, n_labels);
    AnnLabels labels = {to_device(tested, table, shape->n_rows, stride * sizeof(uint32_t)),
                        shape->n_rows, shape->width, stride, n_labels};
    uint32_t *starts = host_array(n_labels + 1, sizeof(uint32_t));
    uint32_t *counts = device_array(tested, 2 * (size_t)n_labels, sizeof(uint32_t));
    uint32_t *rows = device_array(tested, n_labels, shape->room * sizeof(uint32_t));

    for (uint32_t label = 0; label <= n_labels; label++)
        starts[label] = label * shape->room;
    tested.device->invert(tested.queue, counts, rows,
                          to_device(tested, starts, n_labels + 1, sizeof(uint32_t)), &labels);
    tested.device->invert(tested.queue, counts + n_labels, nullptr, nullptr, &labels);
    counts = to_host(tested, counts, 2 * (size_t)n_labels, sizeof(uint32_t));
    rows = to_host(tested, rows, n_labels, shape->room * sizeof(uint32_t));
    labels.data = table;
    EXPECT(memcmp(counts, counts + n_labels, n_labels * sizeof(uint32_t)) == 0,
           "counting alone gives other counts");
    for (uint32_t label = 0; label < n_labels; label++)
        if (!check_label(&labels, label, counts[label], rows + starts[label], shape->room))
            return;
}

static void prune_case(const void *input)
{
    const TableCase *shape = input;
    uint32_t n = shape->n_rows, k = shape->width, degree = shape->room;
    const uint32_t *table = random_table(n, k, n);
    uint32_t *edges = device_array(tested, n, degree * sizeof(uint32_t));
    Ranked ranked[ANN_MAX_NEIGHBOURS];

    tested.device->zero(tested.queue, edges, (size_t)n * degree * sizeof(uint32_t));
    tested.device->prune(tested.queue, edges, degree,
                         to_device(tested, table, n, k * sizeof(uint32_t)), k, n);
    edges = to_host(tested, edges, n, degree * sizeof(uint32_t));
    for (size_t row = 0; row < n; row += 1 + k / 8) {
        const uint32_t *own = table + row * k;
        uint32_t count = find_label(own, k, ANN_NO_ROW);

        for (uint32_t j = 0; j < count; j++) {
            ranked[j] = (Ranked){0, j, own[j]};
            for (size_t i = 0; i < j; i++)
                ranked[j].score += find_label(table + (size_t)own[i] * k, j, own[j]) < j;
        }
        if (!check_nearest(&(PairCase){.k = degree}, edges + row * degree, ranked, count, row))
            return;
    }
}

static void join_case(const void *input)
{
    const TableCase *shape = input;
    uint32_t n = shape->n_rows, degree = ANN_MIN(shape->width, ANN_MAX_DEGREE),
             room = degree * 3 / 4;
    const uint32_t *forward = random_table(n, degree, n);
    const uint32_t *reverse = random_table(n, room, n);
    uint32_t *counts = host_array(n, sizeof(uint32_t));
    uint32_t *edges = to_device(tested, forward, n, degree * sizeof(uint32_t));

    for (size_t row = 0; row < n; row++) {
        counts[row] = find_label(reverse + row * room, room, ANN_NO_ROW);
        counts[row] += counts[row] == room ? random_below(9) : 0;
    }
    tested.device->join(tested.queue, edges, degree,
                        to_device(tested, reverse, n, room * sizeof(uint32_t)),
                        to_device(tested, counts, n, sizeof(uint32_t)), room, n);
    edges = to_host(tested, edges, n, degree * sizeof(uint32_t));
    for (size_t row = 0; row < n; row++) {
        const uint32_t *own = forward + row * degree;
        uint32_t n_kept = find_label(own, degree / 2, ANN_NO_ROW), count = 0;
        uint32_t n_reverse = ANN_MIN(counts[row], room);
        uint32_t expected[2 * ANN_MAX_DEGREE] = {};

        for (uint32_t i = 0; i < degree + n_reverse; i++) {
            uint32_t end = i < n_kept               ? own[i]
                           : i < n_kept + n_reverse ? reverse[row * room + i - n_kept]
                                                    : own[i - n_reverse];

            if (end == ANN_NO_ROW || find_label(expected, count, end) == count)
                expected[count++] = end;
        }
        if (!EXPECT(memcmp(edges + row * degree, expected, degree * sizeof(uint32_t)) == 0,
                    "row %zu has other edges", row))
            return;
    }
}

void test_edges(void)
{
    RUN_CASES("pair", pair_case, pair_cases);
    RUN_CASES("invert", invert_case, table_cases);
    RUN_CASES("prune", prune_case, table_cases);
    RUN_CASES("join", join_case, table_cases);
}
