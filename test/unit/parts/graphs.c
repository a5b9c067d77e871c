/* Graphs reach every row, and their calibrated walks reach the target with a beam worth having. */
#include <stdlib.h>

#include "engine/part_state.h"
#include "suite.h"

#define L2 ANN_METRIC_L2
#define IP ANN_METRIC_INNER_PRODUCT

static const struct {
    const char *name;
    Recipe recipe;
    AnnQuantization quantization;
    uint32_t max_beam;
} DATA[] = {
    {"cosine", {ANN_METRIC_COSINE, SHAPE_TOPICS, 64, 6000, 300, 1, 0}, 0, 40},
    {"l1", {ANN_METRIC_L1, SHAPE_TOPICS, 64, 6000, 300, 1, 0}, 0, 40},
    {"uneven norms", {IP, SHAPE_UNEVEN_NORMS, 64, 6000, 300, 1, 0}, 0, 60},
    {"duplicates", {L2, SHAPE_DUPLICATES, 24, 30000, 300, 1, 0}, 0, 40},
    {"outliers", {L2, SHAPE_OUTLIERS, 64, 6000, 300, 1, 0}, 0, 40},
    {"outliers, ip", {IP, SHAPE_OUTLIERS, 64, 6000, 300, 1, 0}, 0, 100},
    /* Halves cannot rank within an island, so the beam must hold one, of 300 rows, but not two. */
    {"islands", {L2, SHAPE_ISLANDS, 64, 6000, 300, 1, 0}, 0, 599},
    {"ties", {L2, SHAPE_SMALL_INTEGERS, 12, 6000, 300, 1, 0}, 0, 60},
    {"isotropic noise", {L2, SHAPE_NOISE, 64, 6000, 300, 1, 0}, 0, 200},
    {"1 dimension", {L2, SHAPE_NOISE, 1, 6000, 300, 1, 0}, 0, 300},
    {"int8, offset", {L2, SHAPE_TOPICS, 64, 6000, 300, 1, 1e4F}, ANN_QUANTIZATION_INT8, 40},
    {"binary, offset", {L2, SHAPE_TOPICS, 200, 6000, 300, 1, 100}, ANN_QUANTIZATION_BINARY, 120},
    {"binary, ip", {IP, SHAPE_UNEVEN_NORMS, 200, 6000, 300, 1, 0}, ANN_QUANTIZATION_BINARY, 120},
};

static uint32_t *download(AnnQueue *queue, const uint32_t *numbers, size_t count)
{
    uint32_t *copy = allocate(count, sizeof(uint32_t));

    queue->device->download(queue, copy, numbers, count * sizeof(uint32_t));
    return copy;
}

static void check_reach(AnnQueue *queue, const AnnPart *part)
{
    AnnGraph graph = ann_segment_graph(&part->segment);
    uint32_t n_rows = graph.flat.n_rows;
    uint32_t *edges = download(queue, graph.edges, (size_t)n_rows * graph.degree);
    uint32_t *starts = download(queue, graph.entry_starts, graph.n_roots + 2);
    uint32_t *entries = download(queue, graph.entries, starts[graph.n_roots + 1]);
    uint32_t *order = allocate(n_rows, sizeof(uint32_t));
    bool *is_reached = allocate(n_rows, sizeof(bool));
    size_t n_reached = 0;

    for (; n_reached < starts[graph.n_roots + 1]; n_reached++)
        is_reached[order[n_reached] = entries[n_reached]] = true;
    for (size_t i = 0; i < n_reached * graph.degree; i++) {
        uint32_t row = edges[(size_t)order[i / graph.degree] * graph.degree + i % graph.degree];

        if (row != ANN_NO_ROW && !is_reached[row])
            is_reached[order[n_reached++] = row] = true;
    }
    CHECK(n_reached == n_rows, "%zu of %u rows can be reached", n_reached, n_rows);
    free(edges);
    free(starts);
    free(entries);
    free(order);
    free(is_reached);
}

static void test_data(AnnQueue *queue, size_t number)
{
    if (!begin_case("graph: %s", DATA[number].name))
        return;

    Table table = make_table(DATA[number].recipe);
    AnnPart *part = make_part(
        queue, &table, (Build){ANN_PART_GRAPH, .options.quantization = DATA[number].quantization});

    if (part) {
        AnnEffort effort =
            check_recall(queue, part, &table, (AnnSearchParams){.k = 10, .target_recall = 0.95F});

        CHECK(effort.walk.beam > 0 && effort.walk.beam <= DATA[number].max_beam,
              "it takes a beam of %u", effort.walk.beam);
        check_reach(queue, part);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

/* Few edges leave many rows for the repair, and so many islands that entries run out. */
static void test_reach(AnnQueue *queue, Shape shape, uint32_t copies)
{
    if (!begin_case("graph: reach with shape %d and %u copies of each row", shape, copies))
        return;

    Table table = make_table((Recipe){L2, shape, 40, 6000, .n_queries = 1});
    AnnBuildOptions options = {.graph_degree = 4, .intermediate_graph_degree = 4};

    for (size_t i = 0; i < (size_t)table.n_rows * table.dims; i++)
        table.values[i] = table.values[i % ((size_t)table.n_rows / copies * table.dims)];
    prepare_table(&table);

    AnnPart *part = make_part(queue, &table, (Build){ANN_PART_GRAPH, options, nullptr});

    if (part)
        check_reach(queue, part);
    ann_part_close(queue, part);
    free_table(&table);
}

static void bury_half(AnnQueue *queue, AnnPart *part, Table *table)
{
    uint32_t *entries = allocate(table->n_rows / 2, sizeof(uint32_t));

    for (uint32_t row = 0; row < table->n_rows; row += 2) {
        entries[row / 2] = row;
        table->hidden[row] = true;
    }
    ann_part_bury(queue, part, entries, table->n_rows / 2);
    free(entries);
}

static void test_targets(AnnQueue *queue)
{
    static const AnnSearchParams TARGETS[] = {
        {.k = 1, .target_recall = 0.95F},   {.k = 10, .target_recall = 0.7F},
        {.k = 10, .target_recall = 0.99F},  {.k = 33, .target_recall = 0.97F},
        {.k = 100, .target_recall = 0.99F}, {.k = 600, .target_recall = 0.95F},
    };

    if (!begin_case("graph: targets, before and after half the rows die"))
        return;

    Table table = make_table((Recipe){L2, SHAPE_NOISE, 24, 12000, .n_queries = 300});
    AnnPart *part = make_part(queue, &table, (Build){ANN_PART_GRAPH, .options.graph_degree = 16});

    for (size_t i = 0; part && i < 2 * COUNT(TARGETS); i++) {
        AnnSearchParams params = TARGETS[i % COUNT(TARGETS)];

        if (i == COUNT(TARGETS))
            bury_half(queue, part, &table);
        table.n_queries = params.k >= 100 ? 30 : 300;
        check_recall(queue, part, &table, params);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

void test_graphs(AnnQueue *queue)
{
    for (size_t i = 0; i < COUNT(DATA); i++)
        test_data(queue, i);
    test_reach(queue, SHAPE_NOISE, 1);
    test_reach(queue, SHAPE_NOISE, 6);
    test_reach(queue, SHAPE_IDENTICAL, 1);
    test_targets(queue);
}
