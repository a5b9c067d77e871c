/* Seeded test data, and the SQL operators over it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/support/sampling.h"
#include "protocol/row.h"
#include "suite.h"

#define N_TOPICS 100
#define LATENT_DIMS 12
#define LANES 16

/* The same numbers for the same seed. */
static void add_noise(float *row, uint32_t dims, uint64_t seed, float weight)
{
    AnnRandom random = {seed << 32};

    for (size_t i = 0; i < dims; i++)
        row[i] += weight * ann_random_normal(&random);
}

static void add_topic(float *row, uint32_t dims, const float *basis, uint32_t topic, uint64_t seed)
{
    float latent[LATENT_DIMS] = {};

    add_noise(latent, LATENT_DIMS, topic + 1, 1);
    add_noise(latent, LATENT_DIMS, seed, 0.7F);
    for (size_t j = 0; j < LATENT_DIMS; j++)
        for (size_t i = 0; i < dims; i++)
            row[i] += latent[j] * basis[j * dims + i];
}

/* Returns a factor for the whole row. */
static float fill_row(float *row, const Recipe *recipe, const float *basis, uint32_t number,
                      AnnRandom *random)
{
    uint32_t dims = recipe->dims;
    uint32_t topic = ann_random_below(random, N_TOPICS);
    uint64_t seed = 1000 + (uint64_t)number;
    bool is_query = number >= recipe->n_rows;

    if (recipe->shape == SHAPE_TOPICS_IN_ORDER && !is_query)
        topic = number * N_TOPICS / recipe->n_rows;
    if (!is_query && (recipe->shape == SHAPE_IDENTICAL ||
                      (recipe->shape == SHAPE_DUPLICATES && number % 10 == 0))) {
        add_topic(row, dims, basis, 0, 999);
        return 1;
    }
    switch (recipe->shape) {
    case SHAPE_NOISE:
        add_noise(row, dims, seed, 1);
        return 1;
    case SHAPE_SMALL_INTEGERS:
        for (size_t i = 0; i < dims; i++)
            row[i] = (float)ann_random_below(random, 3);
        return 1;
    case SHAPE_ALL_SCALES:
        add_noise(row, dims, seed, 1);
        return topic < 3 ? 0 : ldexpf(1, (int)ann_random_below(random, 215) - 148);
    case SHAPE_ISLANDS:
        add_noise(row, dims, topic % 20 + 1, 1000);
        break;
    default:
        break;
    }
    add_topic(row, dims, basis, topic, seed);
    add_noise(row, dims, seed + (1 << 24), 0.03F);
    if (recipe->shape == SHAPE_UNEVEN_NORMS)
        return expf(0.7F * ann_random_normal(random));
    return recipe->shape == SHAPE_OUTLIERS && !is_query && number % 1000 == 7 ? 1e9F : 1;
}

Table make_table(Recipe recipe)
{
    size_t total = (size_t)recipe.n_rows + recipe.n_queries;
    Table table = {
        .metric = recipe.metric,
        .dims = recipe.dims,
        .n_rows = recipe.n_rows,
        .n_queries = recipe.n_queries,
        .values = allocate(total * recipe.dims, sizeof(float)),
        .prepared = allocate(total * recipe.dims, sizeof(float)),
        .classes = allocate(total, sizeof(AnnRowClass)),
        .hidden = allocate(total, sizeof(bool)),
    };
    float *basis = allocate((size_t)LATENT_DIMS * recipe.dims, sizeof(float));
    AnnRandom random = {recipe.dims};

    add_noise(basis, LATENT_DIMS * recipe.dims, 998, 0.25F);
    for (uint32_t r = 0; r < total; r++) {
        float *row = table.values + (size_t)r * recipe.dims;
        float factor = fill_row(row, &recipe, basis, r, &random);

        for (size_t i = 0; i < recipe.dims; i++)
            row[i] = (row[i] * factor + recipe.offset) * (recipe.scale > 0 ? recipe.scale : 1);
    }
    free(basis);
    prepare_table(&table);
    return table;
}

void prepare_table(Table *table)
{
    size_t total = (size_t)table->n_rows + table->n_queries;

    memcpy(table->prepared, table->values, sizeof(float) * total * table->dims);
    for (size_t r = 0; r < total; r++)
        table->classes[r] =
            ann_row_prepare(table->metric, table->prepared + r * table->dims, table->dims);
}

void free_table(Table *table)
{
    free(table->values);
    free(table->prepared);
    free(table->classes);
    free(table->hidden);
}

AnnTid tid_of(uint32_t row)
{
    return (AnnTid){(uint16_t)(row >> 16), (uint16_t)row, 1};
}

uint32_t row_of(AnnTid tid)
{
    return tid.offset == 1 ? (uint32_t)tid.block_high << 16 | tid.block_low : ANN_NO_ROW;
}

static inline float term(const float *a, const float *b, size_t i, bool subtract)
{
    return subtract ? (a[i] - b[i]) * (a[i] - b[i]) : a[i] * b[i];
}

/* In SIMD lanes; forwards; or backwards and fused. */
static inline float sum_terms(const float *a, const float *b, size_t dims, bool subtract, int order)
{
    float sum = 0;

    if (order == 0) {
#pragma omp simd reduction(+ : sum) simdlen(LANES)
        for (size_t i = 0; i < dims; i++)
            sum += term(a, b, i, subtract);
    } else if (order == 1) {
        for (size_t i = 0; i < dims; i++)
            sum += term(a, b, i, subtract);
    } else {
        for (size_t i = dims; i-- > 0;)
            sum = subtract ? fmaf(a[i] - b[i], a[i] - b[i], sum) : fmaf(a[i], b[i], sum);
    }
    return sum;
}

double operator_distance(const Table *table, uint32_t row, uint32_t query, int order)
{
    size_t dims = table->dims;
    const float *a = table->values + row * dims;
    const float *b = table->values + ((size_t)table->n_rows + query) * dims;

    if (table->metric == ANN_METRIC_L2)
        return sqrt((double)sum_terms(a, b, dims, true, order));

    if (table->metric == ANN_METRIC_L1) {
        float sum = 0;

        for (size_t i = 0; i < dims; i++) {
            size_t at = order == 2 ? dims - 1 - i : i;

            sum += fabsf(a[at] - b[at]);
        }
        return sum;
    }

    double dot = sum_terms(a, b, dims, false, order);

    if (table->metric == ANN_METRIC_INNER_PRODUCT)
        return -dot;

    double cosine = dot / sqrt((double)sum_terms(a, a, dims, false, order) *
                               sum_terms(b, b, dims, false, order));

    return 1 - ANN_MIN(ANN_MAX(cosine, -1), 1);
}
