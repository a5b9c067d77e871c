/* Every index option is honoured or lowered, and leaves an index that searches rightly. */
#include "suite.h"

#define N_ROWS 2400
#define CLUSTER ANN_CODEBOOK_CLUSTER

static const struct {
    uint32_t dims;
    AnnBuildOptions options;
    const char *expected;
} CASES[] = {
    {40, {.n_lists = 1}, "\"n_lists\": 1,"},
    {40, {.n_lists = 77}, "\"n_lists\": 77,"},
    {40, {.n_lists = ANN_MAX_LISTS}, "\"n_lists\": 450,"},
    {40, {.pq_dim = 1}, "\"pq_dim\": 1,"},
    {40, {.pq_dim = 7}, "\"pq_dim\": 7,"},
    {40, {.pq_dim = 39}, "\"pq_dim\": 39,"},
    {40, {.pq_dim = 5000}, "\"pq_dim\": 40,"},
    {40, {.pq_bits = 4}, "\"pq_bits\": 4,"},
    {40, {.pq_bits = 5}, "\"pq_bits\": 5,"},
    {40, {.pq_bits = 6, .pq_dim = 13}, "\"pq_bits\": 6,"},
    {40, {.pq_bits = 7}, "\"pq_bits\": 7,"},
    {40, {.codebook_kind = CLUSTER}, "\"codebook_kind\": \"cluster\""},
    {33, {.codebook_kind = CLUSTER, .n_lists = 300, .pq_bits = 5}, "\"cluster\""},
    {40, {.rotation = ANN_ROTATION_RANDOM}, "\"rotation\": \"random\""},
    {41, {.rotation = ANN_ROTATION_NONE}, "\"rotation\": \"none\""},
    {2, {.rotation = ANN_ROTATION_PCA}, "\"rotation\": \"pca\""},
    {40, {.kmeans_n_iters = 1}, "\"kmeans_n_iters\": 1,"},
    {40, {.kmeans_trainset_fraction = 0.25F}, "\"kmeans_n_rows\": 600,"},
    {40, {.kmeans_trainset_fraction = 1e-6F}, "\"kmeans_n_rows\": 72,"},
    {40, {.kmeans_trainset_fraction = 1}, "\"kmeans_n_rows\": 1800,"},
    /* Two blocks of rotation, the second shorter and padded. */
    {1601, {.pq_bits = 4, .kmeans_n_iters = 2}, "\"rotation\": \"pca\""},
    {1601, {.pq_dim = 1, .kmeans_n_iters = 2}, "\"rotation\": \"none\""},
    {ANN_MAX_DIMS, {.pq_bits = 4, .pq_dim = 1000, .kmeans_n_iters = 1}, "\"rotation\": \"pca\""},
};

static void test_option(AnnQueue *queue, size_t number)
{
    uint32_t dims = CASES[number].dims;

    if (!begin_case("options: %u dimensions, %s", dims, CASES[number].expected))
        return;

    Table table = make_table((Recipe){METRICS[number % 3], SHAPE_TOPICS, dims, N_ROWS,
                                      .n_queries = dims > 100 ? 40 : 200});
    AnnPart *part =
        make_part(queue, &table, (Build){ANN_PART_IVFPQ, .options = CASES[number].options});

    if (part) {
        check_description(part, "%s", CASES[number].expected);
        check_recall(queue, part, &table, (AnnSearchParams){.k = 10, .target_recall = 0.9F});
        table.n_queries = dims > 100 ? 1 : 10;
        check_exact(queue, part, &table, 30);
    }
    ann_part_close(queue, part);
    free_table(&table);
}

static uint32_t window_with(AnnQueue *queue, Table *table, AnnRotation rotation)
{
    AnnPart *part = make_part(
        queue, table, (Build){ANN_PART_IVFPQ, .options = {.pq_dim = 8, .rotation = rotation}});
    AnnSearchParams params = {.k = 10, .target_recall = 0.95F};
    uint32_t window = part ? ann_part_plan(part, &params, nullptr).window : 0;

    ann_part_close(queue, part);
    return window;
}

static void test_pca_helps(AnnQueue *queue)
{
    if (!begin_case("options: pca narrows the window"))
        return;

    Table table = make_table((Recipe){ANN_METRIC_L2, SHAPE_TOPICS, 96, .n_rows = 6000});
    uint32_t with = window_with(queue, &table, ANN_ROTATION_PCA);
    uint32_t without = window_with(queue, &table, ANN_ROTATION_NONE);

    CHECK(with < without, "a window of %u with it and %u without", with, without);
    free_table(&table);
}

void test_options(AnnQueue *queue)
{
    for (size_t i = 0; i < COUNT(CASES); i++)
        test_option(queue, i);
    test_pca_helps(queue);
}
