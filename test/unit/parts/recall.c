/* Calibrated searches reach their target, at an effort that is worth having. */
#include "suite.h"

#define L2 ANN_METRIC_L2
#define IP ANN_METRIC_INNER_PRODUCT
#define COSINE ANN_METRIC_COSINE

static const struct {
    const char *name;
    Recipe recipe;
    uint32_t max_probes;
    uint32_t max_window;
} DATA[] = {
    {"cosine", {COSINE, SHAPE_TOPICS, 64, 10000, 300, 1, 0}, 40, 20},
    {"inner product", {IP, SHAPE_TOPICS, 64, 10000, 300, 1, 0}, 40, 20},
    {"uneven norms", {IP, SHAPE_UNEVEN_NORMS, 64, 10000, 300, 1, 0}, 60, 30},
    {"topic order", {L2, SHAPE_TOPICS_IN_ORDER, 64, 10000, 300, 1, 0}, 40, 20},
    {"duplicates", {L2, SHAPE_DUPLICATES, 40, 50000, 300, 1, 0}, 80, 20},
    {"outliers", {L2, SHAPE_OUTLIERS, 64, 10000, 300, 1, 0}, 40, 20},
    {"islands", {L2, SHAPE_ISLANDS, 64, 10000, 300, 1, 0}, 40, 30},
    {"tiny", {L2, SHAPE_TOPICS, 64, 10000, 300, 1e-17F, 0}, 40, 20},
    {"huge", {IP, SHAPE_TOPICS, 64, 10000, 300, 1e16F, 0}, 40, 20},
    {"offset", {L2, SHAPE_TOPICS, 64, 10000, 300, 1, 1e4F}, 40, 20},
    {"ties", {L2, SHAPE_SMALL_INTEGERS, 12, 10000, 300, 1, 0}, 50, 30},
    {"isotropic noise", {L2, SHAPE_NOISE, 64, 10000, 300, 1, 0}, 78, 30},
    {"1 dimension", {L2, SHAPE_NOISE, 1, 20000, 300, 1, 0}, 8, 30},
    {"3 dimensions", {L2, SHAPE_NOISE, 3, 20000, 300, 1, 0}, 12, 20},
    {"257 dimensions", {COSINE, SHAPE_TOPICS, 257, 4000, 300, 1, 0}, 20, 20},
};

static void test_data(AnnQueue *queue, size_t number)
{
    if (!begin_case("recall: %s", DATA[number].name))
        return;

    Table table = make_table(DATA[number].recipe);
    AnnPart *part = make_part(queue, &table, (Build){.kind = ANN_PART_IVFPQ});

    if (part) {
        AnnEffort effort =
            check_recall(queue, part, &table, (AnnSearchParams){.k = 10, .target_recall = 0.95F});

        CHECK(effort.probe.n_probes <= DATA[number].max_probes &&
                  effort.window <= DATA[number].max_window,
              "it takes %u probes and a window of %u", effort.probe.n_probes, effort.window);
        table.n_queries = 3;
        check_exact(queue, part, &table, 6000);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

static void check_targets(AnnQueue *queue, const AnnPart *part, Table *table)
{
    static const AnnSearchParams TARGETS[] = {
        {.k = 1, .target_recall = 0.95F},    {.k = 3, .target_recall = 0.9F},
        {.k = 10, .target_recall = 0.3F},    {.k = 10, .target_recall = 0.85F},
        {.k = 10, .target_recall = 0.995F},  {.k = 33, .target_recall = 0.97F},
        {.k = 100, .target_recall = 0.999F}, {.k = 700, .target_recall = 0.95F},
        {.k = 2000, .target_recall = 0.95F},
    };

    for (size_t i = 0; i < COUNT(TARGETS); i++) {
        table->n_queries = TARGETS[i].k > 100 ? 40 : 300;
        check_recall(queue, part, table, TARGETS[i]);
    }
}

static void check_settings(AnnQueue *queue, const AnnPart *part, Table *table)
{
    AnnSearchParams params = {10, 0.95F, 7, 1.2F, ANN_DTYPE_FP8, ANN_DTYPE_FP16, 0, 0};
    AnnEffort effort = ann_part_plan(part, &params, nullptr);

    CHECK(!effort.exact && effort.window == 12 && effort.probe.n_probes == 7 &&
              effort.probe.lut_dtype == ANN_DTYPE_FP8 &&
              effort.probe.distance_dtype == ANN_DTYPE_FP16,
          "settings were not honoured");
    params.n_probes = UINT32_MAX;
    params.refine_ratio = 10;
    table->n_queries = 100;
    for (params.lut_dtype = ANN_DTYPE_FP32; params.lut_dtype <= ANN_DTYPE_FP8; params.lut_dtype++)
        check_recall(queue, part, table, params);
}

static void check_plans(const AnnPart *part, const Table *table)
{
    AnnEffort low =
        ann_part_plan(part, &(AnnSearchParams){.k = 10, .target_recall = 0.8F}, nullptr);
    AnnEffort high =
        ann_part_plan(part, &(AnnSearchParams){.k = 10, .target_recall = 0.99F}, nullptr);
    AnnSearchParams beyond = {.k = 10, .target_recall = 0.99999F};
    AnnSearchParams most = {.k = table->n_rows / 2, .target_recall = 0.5F};
    AnnSearchParams all = {.k = UINT32_MAX, .target_recall = 0.5F};

    CHECK(low.probe.n_probes < high.probe.n_probes, "a higher target takes no more probes");
    CHECK(ann_part_plan(part, &beyond, nullptr).exact, "an unmeasured target is not exact");
    CHECK(ann_part_plan(part, &most, nullptr).exact, "half the rows are not searched exactly");
    CHECK(ann_part_plan(part, &all, nullptr).window == UINT32_MAX, "the window is below k");
}

static void test_plans(AnnQueue *queue)
{
    if (!begin_case("recall: targets and settings"))
        return;

    Table table = make_table((Recipe){L2, SHAPE_TOPICS, 48, 20000, .n_queries = 300});
    AnnPart *part = make_part(queue, &table, (Build){ANN_PART_IVFPQ, .options.pq_dim = 8});

    if (part) {
        check_targets(queue, part, &table);
        check_settings(queue, part, &table);
        check_plans(part, &table);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

void test_recall(AnnQueue *queue)
{
    for (size_t i = 0; i < COUNT(DATA); i++)
        test_data(queue, i);
    test_plans(queue);
}
