/* Exact searches: bounds hold whatever the width, metric and magnitudes, and are tight. */
#include <string.h>

#include "suite.h"

static const struct {
    const char *name;
    Shape shape;
    float scale;
    float offset;
} DATA[] = {
    {"ordinary", SHAPE_NOISE, 1, 0},          {"tiny", SHAPE_NOISE, 1e-12F, 0},
    {"underflowing", SHAPE_NOISE, 3e-23F, 0}, {"subnormal", SHAPE_NOISE, 1e-42F, 0},
    {"huge", SHAPE_NOISE, 5e15F, 0},          {"offset", SHAPE_NOISE, 1, 1e4F},
    {"islands", SHAPE_ISLANDS, 1, 0},         {"integers", SHAPE_SMALL_INTEGERS, 1, 0},
    {"identical", SHAPE_IDENTICAL, 1, 0},     {"all scales", SHAPE_ALL_SCALES, 1, 0},
};

static const char *kind_name(AnnPartKind kind)
{
    return kind == ANN_PART_LOG     ? "log"
           : kind == ANN_PART_FLAT  ? "flat"
           : kind == ANN_PART_GRAPH ? "graph"
                                    : "ivfpq";
}

/* The first query is a row, so that a distance of zero is among those checked. */
static void check_data(AnnQueue *queue, AnnPartKind kind, Recipe recipe, size_t data)
{
    if (!begin_case("bounds: %s, %s, %u dimensions, %s", kind_name(kind),
                    metric_name(recipe.metric), recipe.dims, DATA[data].name))
        return;
    recipe.shape = DATA[data].shape;
    recipe.scale = DATA[data].scale;
    recipe.offset = DATA[data].offset;

    Table table = make_table(recipe);

    memcpy(table.values + (size_t)table.n_rows * table.dims, table.values,
           sizeof(float) * table.dims);
    prepare_table(&table);

    AnnPart *part = make_part(
        queue, &table,
        (Build){
            kind, {.kmeans_n_iters = 3, .graph_degree = 8, .quantization = 1 + data % 3}, nullptr});

    if (part) {
        check_exact(queue, part, &table, 10);
        check_exact(queue, part, &table, table.n_rows + 1);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

static void test_all_data(AnnQueue *queue, AnnMetric metric)
{
    static const uint32_t WIDTHS[] = {1, 3, 16, 257, 1000, 3072, 16000};

    for (size_t data = 0; data < COUNT(DATA); data++) {
        for (size_t w = 0; w < COUNT(WIDTHS); w++) {
            uint32_t n_rows = ANN_MIN(200, 40000 / WIDTHS[w] + 3);
            Recipe recipe = {metric, .dims = WIDTHS[w], .n_rows = n_rows, .n_queries = 3};

            check_data(queue, ANN_PART_FLAT, recipe, data);
            check_data(queue, ANN_PART_LOG, recipe, data);
        }

        /* One width has codes that are nearly exact, which leaves only rounding to cover. */
        Recipe trained = {metric, .dims = data % 2 ? 2 : 35,
                          .n_rows = DATA[data].shape == SHAPE_ALL_SCALES ? 4500 : 2100,
                          .n_queries = 8};

        if (metric != ANN_METRIC_L1)
            check_data(queue, ANN_PART_IVFPQ, trained, data);
        check_data(queue, ANN_PART_GRAPH, trained, data);
    }
}

static void test_tightness(AnnQueue *queue, Recipe recipe)
{
    if (!begin_case("bounds: few overlap, %s, scale %g, offset %g", metric_name(recipe.metric),
                    recipe.scale, recipe.offset))
        return;
    recipe.shape = SHAPE_TOPICS;
    recipe.dims = 128;
    recipe.n_rows = 2000;
    recipe.n_queries = 30;

    Table table = make_table(recipe);
    AnnPart *part = make_part(queue, &table, (Build){.kind = ANN_PART_FLAT});
    double n_overlaps = part ? check_exact(queue, part, &table, 11) : 0;

    CHECK(n_overlaps < 1.5, "%.2f of the top 10 overlap the next", n_overlaps);
    ann_part_close(queue, part);
    free_table(&table);
}

static void test_distant_queries(AnnQueue *queue, AnnPartKind kind, AnnMetric metric)
{
    static const float FACTORS[] = {0, 1e-25F, 1e10F, 1e20F, 1e30F, 3e33F};

    if (!begin_case("bounds: %s, %s, queries beyond the frame", kind_name(kind),
                    metric_name(metric)))
        return;

    Table table = make_table((Recipe){metric, SHAPE_NOISE, 5, 2100, COUNT(FACTORS), 1e-14F, 0});

    for (size_t i = 0; i < COUNT(FACTORS) * table.dims; i++)
        table.values[(size_t)table.n_rows * table.dims + i] *= FACTORS[i / table.dims];
    prepare_table(&table);

    AnnPart *part = make_part(queue, &table, (Build){.kind = kind});

    if (part)
        check_exact(queue, part, &table, 10);
    ann_part_close(queue, part);
    free_table(&table);
}

static void test_few_rows(AnnQueue *queue, uint32_t n_rows)
{
    if (!begin_case("bounds: %u rows give a flat segment", n_rows))
        return;

    Table table = make_table((Recipe){ANN_METRIC_COSINE, SHAPE_NOISE, 7, n_rows, .n_queries = 2});
    AnnPart *part = make_part(queue, &table, (Build){ANN_PART_IVFPQ, .options.n_lists = 1000});

    if (part) {
        check_description(part, "\"kind\": \"flat\"");
        check_exact(queue, part, &table, 70);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

void test_bounds(AnnQueue *queue)
{
    static const uint32_t FEW[] = {0, 1, 2, 65, 101, 2047};

    for (size_t m = 0; m < COUNT(METRICS); m++) {
        test_all_data(queue, METRICS[m]);
        test_tightness(queue, (Recipe){METRICS[m], .scale = 1e-15F});
        test_tightness(queue, (Recipe){METRICS[m], .scale = 1e15F});
        test_distant_queries(queue, ANN_PART_FLAT, METRICS[m]);
        test_distant_queries(queue, ANN_PART_IVFPQ, METRICS[m]);
    }
    test_all_data(queue, ANN_METRIC_L1);
    test_distant_queries(queue, ANN_PART_FLAT, ANN_METRIC_L1);
    test_tightness(queue, (Recipe){ANN_METRIC_L2, .scale = 1, .offset = 1000});
    for (size_t i = 0; i < COUNT(FEW); i++)
        test_few_rows(queue, FEW[i]);
}
