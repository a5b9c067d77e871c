/* flat_pack and flat_search. */
#include <pthread.h>
#include <string.h>

#include "suite.h"

enum {
    N_THREADS = 4,
    SEARCHES_PER_THREAD = 20
};

typedef struct FlatCase {
    const char *name;
    uint32_t n_rows;
    uint32_t dims;
    uint32_t n_queries;
    uint32_t k;
    uint32_t dead_percent;
    Data data;
} FlatCase;

static const FlatCase cases[] = {
    {"no rows", 0, 8, 2, 3, 0, DATA_NORMAL},
    {"no queries", 40, 8, 0, 3, 0, DATA_NORMAL},
    {"k of 0", 40, 8, 2, 0, 0, DATA_NORMAL},
    {"one row", 1, 3, 1, 10, 0, DATA_NORMAL},
    {"one dimension", 9001, 1, 3, 10, 0, DATA_NORMAL},
    {"short log", 700, 768, 1, 10, 10, DATA_NORMAL},
    {"lone query", 70001, 24, 1, 20, 0, DATA_NORMAL},
    {"few queries", 3001, 257, 13, 10, 30, DATA_NORMAL},
    {"some queries", 2050, 330, 37, 5, 0, DATA_NORMAL},
    {"many queries", 1100, 300, 131, 7, 10, DATA_NORMAL},
    {"several passes", 200, 5, 4200, 2, 0, DATA_NORMAL},
    {"large batch of 8", 1500, 4, 1000, 8, 10, DATA_NORMAL},
    {"large batch, nearly all dead", 400, 4, 1000, 8, 99, DATA_NORMAL},
    {"large batch of ties", 600, 4, 1000, 5, 10, DATA_TIES},
    {"widest", 150, ANN_MAX_DIMS, 3, 4, 0, DATA_NORMAL},
    {"k of 1", 5000, 16, 9, 1, 0, DATA_NORMAL},
    {"k of 300", 20000, 9, 2, 300, 5, DATA_NORMAL},
    {"k of 2016", 70000, 4, 2, 2016, 0, DATA_NORMAL},
    {"k of 2049", 70000, 4, 2, 2049, 20, DATA_NORMAL},
    {"k beyond all rows", 9000, 9, 2, 10000, 5, DATA_NORMAL},
    {"nearly all dead", 9000, 20, 3, 120, 99, DATA_NORMAL},
    {"all dead", 9000, 20, 3, 10, 100, DATA_NORMAL},
    {"tiny", 2000, 70, 6, 10, 0, DATA_TINY},
    {"vanishing", 300, 20, 12, 300, 0, DATA_VANISHING},
    {"huge", 2000, 70, 6, 10, 0, DATA_HUGE},
    {"uneven", 2000, 70, 20, 10, 0, DATA_UNEVEN},
    {"uneven, every bound", 500, 70, 20, 500, 0, DATA_UNEVEN},
    {"far from the origin", 2000, 70, 6, 10, 0, DATA_OFFSET},
    {"ties", 20000, 20, 4, 50, 10, DATA_TIES},
    {"ties, large k", 20000, 20, 2, 5000, 10, DATA_TIES},
};

static double half_value(uint16_t bits)
{
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude = exponent == 0 ? ldexp(fraction, -24) : ldexp(1024 + fraction, exponent - 25);

    return bits >> 15 ? -magnitude : magnitude;
}

/* Packs in two calls, as a growing log does. */
static AnnFlat pack_on(Rig rig, const float *host_rows, uint32_t n_rows, uint32_t dims)
{
    const float *rows = to_device(rig, host_rows, n_rows, dims * sizeof(float));
    AnnFlat flat = {dims, n_rows,
                    device_array(rig, n_rows, ann_flat_stride(dims) * sizeof(uint16_t)),
                    device_array(rig, n_rows, sizeof(AnnFlatTerms)), ANN_ENCODING_HALVES};
    uint32_t split = n_rows / 3;

    rig.device->flat_pack(rig.queue, &flat, 0, rows, split);
    rig.device->flat_pack(rig.queue, &flat, split, rows + (size_t)split * dims, n_rows - split);
    return flat;
}

static bool check_packed_row(const float *row, uint32_t dims, const uint16_t *halves,
                             AnnFlatTerms terms, AnnFlatTerms plain)
{
    double norm = exact_norm(row, dims), lost2 = 0;
    int exponent;

    for (uint32_t i = 0; i < ann_flat_stride(dims); i++) {
        double half = half_value(halves[i]);
        double lost = i < dims ? row[i] - terms.scale * half : 0;

        if (fabs(half) > (i < dims ? 1 : 0))
            return fail("half %u is %g", i, half);
        lost2 += lost * lost;
    }
    return EXPECT(frexpf(terms.scale, &exponent) == 0.5F, "the scale is %g", terms.scale) &&
           EXPECT(fabs(terms.norm2 - norm * norm) <= norm * norm * 0x1p-23 + 0x1p-149 &&
                      fabsf(terms.norm2 - plain.norm2) <= norm * norm * 0x1p-22 + 0x1p-149,
                  "norm2 is %.9g, not %.9g", terms.norm2, norm * norm) &&
           EXPECT(terms.error >= sqrt(lost2) && terms.error <= norm * 0x1p-10 + ANN_UNDERFLOW,
                  "error is %.9g, but a row of norm %g lost %.9g", terms.error, norm, sqrt(lost2));
}

static void pack_case(const void *input)
{
    const FlatCase *shape = input;
    size_t n = shape->n_rows, stride = ann_flat_stride(shape->dims);
    const float *rows = random_matrix(shape->data, n, shape->dims);
    AnnFlat flat = pack_on(tested, rows, n, shape->dims);
    AnnFlat plain = pack_on(reference, rows, n, shape->dims);
    const uint16_t *halves = to_host(tested, flat.codes, n * stride, sizeof(uint16_t));
    const AnnFlatTerms *terms = to_host(tested, flat.terms, n, sizeof(AnnFlatTerms));
    const AnnFlatTerms *plain_terms = to_host(reference, plain.terms, n, sizeof(AnnFlatTerms));

    for (size_t i = 0; i < n; i++)
        if (!check_packed_row(rows + i * shape->dims, shape->dims, halves + i * stride, terms[i],
                              plain_terms[i]))
            return;
}

typedef struct FlatInput {
    const FlatCase *shape;
    float *rows;
    float *queries;
    uint32_t *dead;
    uint32_t *twins;
    double *norms;
} FlatInput;

static FlatInput make_input(const FlatCase *shape)
{
    FlatInput made = {.shape = shape, .norms = host_array(shape->n_rows, sizeof(double))};

    made.rows = random_matrix(shape->data, shape->n_rows, shape->dims);
    made.queries = random_matrix(shape->data, shape->n_queries, shape->dims);
    made.dead = random_bitmap(shape->n_rows, shape->dead_percent);
    if (shape->data == DATA_TIES)
        made.twins = find_twins(made.rows, shape->n_rows, shape->dims);
    /* A query that equals a row cancels the most. */
    if (shape->n_rows > 0 && shape->n_queries > 1)
        memcpy(made.queries, made.rows, shape->dims * sizeof(float));
    for (size_t row = 0; row < shape->n_rows; row++)
        made.norms[row] = exact_norm(made.rows + row * shape->dims, shape->dims);
    return made;
}

static AnnBatch make_batch(Rig rig, const FlatInput *input, AnnScore score)
{
    const FlatCase *shape = input->shape;

    return (AnnBatch){
        score,
        input->queries,
        shape->n_queries,
        shape->k,
        to_device(rig, input->dead, ANN_DIV_CEIL(shape->n_rows, 32), sizeof(uint32_t)),
        host_array((size_t)shape->n_queries * shape->k, sizeof(AnnHit)),
        false};
}

static AnnHit *search_on(Rig rig, const AnnFlat *flat, const FlatInput *input, AnnScore score)
{
    AnnBatch batch = make_batch(rig, input, score);

    EXPECT(rig.device->flat_search(rig.queue, flat, &batch) == ANN_OK, "%s",
           rig.queue->error.message);
    return batch.hits;
}

/* What rounding both vectors to fp16 and summing in float32 can justify, so bounds stay useful. */
static double widest_slack(AnnScore score, uint32_t dims, double query_norm, double row_norm)
{
    double floor = sqrt((double)ANN_UNDERFLOW);
    double product = (query_norm + floor) * (row_norm + floor);
    double slack = 2 * (0x1.1p-10 + ann_sum_error(dims)) * product + 4 * ANN_UNDERFLOW;

    if (score == ANN_SCORE_DOT)
        return slack;
    return 2 * slack + (query_norm * query_norm + row_norm * row_norm) * 0x1p-18;
}

static bool check_query(const FlatInput *input, AnnScore score, const float *query,
                        const AnnHit *hits, const AnnHit *plain, Expected *rows)
{
    const FlatCase *shape = input->shape;
    double query_norm = exact_norm(query, shape->dims);

    for (size_t row = 0; row < shape->n_rows; row++) {
        double exact = exact_score(score, query, input->rows + row * shape->dims, shape->dims);

        rows[row] =
            (Expected){bit_is_set(input->dead, row) ? ROW_EXCLUDED : ROW_ELIGIBLE,
                       exact - widest_slack(score, shape->dims, query_norm, input->norms[row]),
                       exact, input->twins ? input->twins[row] : ANN_NO_ROW};
    }
    if (!check_hits(hits, plain, shape->k, rows, shape->n_rows))
        return false;
    for (const AnnHit *hit = hits; hit < hits + shape->k && hit->row != ANN_NO_ROW; hit++) {
        Expected row = rows[hit->row];

        if (!(hit->key + hit->slack >= row.highest_key &&
              hit->slack <= row.highest_key - row.lowest_key))
            return fail("row %u scores %.9g, but has key %.9g and slack %.9g", hit->row,
                        row.highest_key, hit->key, hit->slack);
    }
    return true;
}

static void search_case(const void *untyped)
{
    const FlatCase *shape = untyped;
    FlatInput input = make_input(shape);
    AnnFlat flat = pack_on(tested, input.rows, shape->n_rows, shape->dims);
    AnnFlat plain_flat = pack_on(reference, input.rows, shape->n_rows, shape->dims);
    Expected *rows = host_array(shape->n_rows, sizeof(Expected));

    for (AnnScore score = ANN_SCORE_L2; score <= ANN_SCORE_DOT; score++) {
        const AnnHit *hits = search_on(tested, &flat, &input, score);
        const AnnHit *plain = search_on(reference, &plain_flat, &input, score);

        for (size_t i = 0; i < shape->n_queries; i++)
            if (!check_query(&input, score, input.queries + i * shape->dims, hits + i * shape->k,
                             plain + i * shape->k, rows))
                return;
    }
}

typedef struct Searcher {
    pthread_t thread;
    const AnnFlat *flat;
    AnnBatch batch;
    const AnnHit *alone;
    bool agrees;
} Searcher;

static void *search_repeatedly(void *untyped)
{
    Searcher *searcher = untyped;
    const AnnBatch *batch = &searcher->batch;
    AnnError error = {};
    AnnQueue *queue = tested.device->queue_open(tested.device, &error);

    if (!queue)
        return nullptr;
    searcher->agrees = true;
    for (int i = 0; i < SEARCHES_PER_THREAD; i++) {
        searcher->agrees &= tested.device->flat_search(queue, searcher->flat, batch) == ANN_OK;
        for (uint32_t j = 0; j < batch->n_queries * batch->k; j++)
            searcher->agrees &= batch->hits[j].row == searcher->alone[j].row;
    }
    tested.device->queue_close(queue);
    return nullptr;
}

static void concurrent_case(const void *untyped)
{
    FlatInput input = make_input(untyped);
    AnnFlat flat = pack_on(tested, input.rows, input.shape->n_rows, input.shape->dims);
    Searcher searchers[N_THREADS];
    int n_started = 0;

    for (int i = 0; i < N_THREADS; i++) {
        input.queries = random_matrix(DATA_NORMAL, input.shape->n_queries, input.shape->dims);
        searchers[i] = (Searcher){.flat = &flat,
                                  .batch = make_batch(tested, &input, ANN_SCORE_L2),
                                  .alone = search_on(tested, &flat, &input, ANN_SCORE_L2)};
    }
    while (n_started < N_THREADS && pthread_create(&searchers[n_started].thread, nullptr,
                                                   search_repeatedly, &searchers[n_started]) == 0)
        n_started++;
    for (int i = 0; i < n_started; i++)
        pthread_join(searchers[i].thread, nullptr);
    for (int i = 0; i < N_THREADS; i++)
        EXPECT(searchers[i].agrees, "thread %d did not find what it finds alone", i);
}

void test_flat(void)
{
    static const FlatCase concurrent = {"concurrent queues", 5000, 32, 3, 10, 10, DATA_NORMAL};

    RUN_CASES("flat_pack", pack_case, cases);
    RUN_CASES("flat_search", search_case, cases);
    run_case("flat_search", concurrent.name, concurrent_case, &concurrent);
}
