/* pq_encode and pq_search. */
#include <stdlib.h>
#include <string.h>

#include "pq_index.h"

#define SUBSPACE ANN_CODEBOOK_SUBSPACE
#define CLUSTER ANN_CODEBOOK_CLUSTER

typedef struct PqCase {
    const char *name;
    PqShape shape; /* rows, dims, lists, pq_dim, pq_bits, rot_block, codebook kind, data */
    uint32_t n_queries;
    uint32_t k;
    uint32_t n_probes;
    uint32_t dead_percent;
    float margin;
} PqCase;

static const PqCase cases[] = {
    {"no rows", {0, 8, 2, 4, 8, 8, SUBSPACE, DATA_NORMAL}, 2, 3, 1, 0, 0},
    {"no queries", {50, 8, 2, 4, 4, 8, SUBSPACE, DATA_NORMAL}, 0, 3, 1, 0, 0},
    {"no probes", {50, 8, 2, 4, 4, 8, SUBSPACE, DATA_NORMAL}, 2, 3, 0, 0, 0},
    {"one row", {1, 1, 1, 1, 4, 0, SUBSPACE, DATA_NORMAL}, 1, 5, 1, 0, 0},
    {"usual shape", {300, 768, 12, 96, 8, 768, SUBSPACE, DATA_NORMAL}, 1, 20, 5, 0, 0},
    {"sliced float32 table", {200, 768, 5, 192, 8, 128, SUBSPACE, DATA_NORMAL}, 3, 20, 3, 10, 0},
    {"4 bits", {3000, 70, 40, 35, 4, 70, SUBSPACE, DATA_NORMAL}, 9, 10, 9, 20, 0},
    {"5 bits", {2000, 100, 30, 37, 5, 25, SUBSPACE, DATA_NORMAL}, 5, 10, 7, 0, 0},
    {"6 bits", {2000, 45, 30, 45, 6, 0, SUBSPACE, DATA_NORMAL}, 2, 10, 7, 0, 0},
    {"7 bits", {500, 257, 10, 67, 7, 66, SUBSPACE, DATA_NORMAL}, 3, 10, 4, 0, 0},
    {"padded, no rotation", {1000, 31, 10, 3, 8, 0, SUBSPACE, DATA_NORMAL}, 3, 10, 4, 0, 0},
    {"mostly padding", {500, 9, 10, 8, 5, 4, SUBSPACE, DATA_NORMAL}, 3, 10, 4, 0, 0},
    {"list codebooks", {1500, 64, 20, 4, 8, 64, CLUSTER, DATA_NORMAL}, 5, 10, 6, 20, 0},
    {"list codebooks, 5 bits", {1500, 77, 20, 39, 5, 0, CLUSTER, DATA_NORMAL}, 1, 40, 20, 0, 0},
    {"list codebooks, sliced", {100, 900, 4, 450, 8, 50, CLUSTER, DATA_NORMAL}, 2, 10, 3, 0, 0},
    {"most subspaces", {35, 16000, 2, 16000, 7, 16, SUBSPACE, DATA_NORMAL}, 2, 5, 2, 0, 0},
    {"longest subspace", {70, 16000, 3, 1, 4, 0, SUBSPACE, DATA_NORMAL}, 3, 5, 2, 0, 0},
    {"most lists", {20000, 6, ANN_MAX_LISTS, 3, 4, 6, SUBSPACE, DATA_NORMAL}, 2, 30, 3000, 0, 0},
    {"one long list", {70000, 8, 1, 8, 4, 8, SUBSPACE, DATA_NORMAL}, 1, 25, 1, 10, 0},
    {"several passes", {100, 4, 4, 2, 4, 4, SUBSPACE, DATA_NORMAL}, 2100, 3, 2, 0, 0},
    {"k of 1", {5000, 8, 20, 4, 4, 8, SUBSPACE, DATA_NORMAL}, 5, 1, 12, 10, 0},
    {"large batch of 8", {400, 4, 9, 2, 4, 4, SUBSPACE, DATA_NORMAL}, 1000, 8, 8, 50, 0},
    {"k of 500", {20000, 8, 50, 8, 4, 8, SUBSPACE, DATA_NORMAL}, 2, 500, 45, 5, 0},
    {"k of 2049", {70000, 6, 50, 6, 4, 0, SUBSPACE, DATA_NORMAL}, 2, 2049, 50, 5, 0},
    {"k beyond all rows", {6000, 8, 20, 4, 4, 8, CLUSTER, DATA_NORMAL}, 2, 7000, 12, 5, 0},
    {"nearly all dead", {6000, 8, 20, 4, 4, 8, SUBSPACE, DATA_NORMAL}, 3, 40, 12, 99, 0},
    {"sparse bytes", {9000, 18, 20, 9, 8, 18, SUBSPACE, DATA_NORMAL}, 3, 40, 12, 80, 0},
    {"sparse list codebooks", {9000, 18, 7, 9, 8, 18, CLUSTER, DATA_NORMAL}, 3, 40, 5, 80, 0},
    {"near ties", {4000, 4, 1, 2, 8, 0, SUBSPACE, DATA_NEAR_TIES}, 30, 3, 1, 0, 0},
    {"batch with a rotation", {300, 50, 9, 13, 8, 20, SUBSPACE, DATA_NORMAL}, 37, 5, 4, 0, 0},
    {"huge bytes", {600, 24, 10, 12, 8, 24, SUBSPACE, DATA_HUGE}, 4, 10, 4, 0, 0},
    {"vanishing bytes", {600, 8, 10, 4, 8, 8, SUBSPACE, DATA_VANISHING}, 4, 10, 10, 0, 0},
    {"tied bytes", {5000, 8, 3, 4, 8, 0, SUBSPACE, DATA_TIES}, 3, 50, 3, 70, 0},
    {"long scan", {9000, 22, 40, 11, 8, 22, SUBSPACE, DATA_NORMAL}, 19, 10, 35, 10, 0},
    {"long scan, long codes", {5000, 530, 3, 530, 8, 0, SUBSPACE, DATA_NORMAL}, 2, 3, 3, 0, 0},
    {"long scan, list codebooks", {15000, 16, 2, 8, 8, 16, CLUSTER, DATA_NORMAL}, 3, 10, 2, 0, 0},
    {"long scan, huge", {6000, 8, 4, 4, 8, 8, SUBSPACE, DATA_HUGE}, 3, 5, 4, 0, 0},
    {"long scan, vanishing", {6000, 8, 4, 4, 8, 8, SUBSPACE, DATA_VANISHING}, 3, 5, 4, 0, 0},
    {"long scan, near ties", {9000, 4, 1, 2, 8, 0, SUBSPACE, DATA_NEAR_TIES}, 9, 3, 1, 0, 0},
    {"long scan, fading", {6000, 90, 2, 45, 8, 0, SUBSPACE, DATA_FADING}, 9, 10, 2, 10, 0},
    {"all dead", {6000, 8, 20, 4, 4, 8, SUBSPACE, DATA_NORMAL}, 3, 40, 12, 100, 0},
    {"tiny", {600, 24, 10, 12, 6, 24, SUBSPACE, DATA_TINY}, 4, 600, 4, 0, 0},
    {"vanishing", {200, 8, 10, 4, 4, 8, SUBSPACE, DATA_VANISHING}, 4, 200, 10, 0, 0},
    {"huge", {600, 24, 10, 12, 6, 24, SUBSPACE, DATA_HUGE}, 4, 600, 4, 0, 0},
    {"huge list codebooks", {600, 24, 10, 12, 6, 24, CLUSTER, DATA_HUGE}, 4, 10, 4, 0, 0},
    {"uneven", {600, 24, 10, 12, 6, 24, SUBSPACE, DATA_UNEVEN}, 12, 600, 4, 0, 0},
    {"far from the origin", {600, 8, 10, 8, 8, 8, SUBSPACE, DATA_OFFSET}, 4, 600, 4, 0, 0},
    {"tied long codes", {3000, 150, 3, 75, 8, 0, SUBSPACE, DATA_TIES}, 3, 50, 3, 70, 0},
    {"ties", {20000, 8, 3, 4, 4, 0, SUBSPACE, DATA_TIES}, 3, 50, 3, 10, 0},
    {"stretched", {900, 8, 60, 4, 4, 8, SUBSPACE, DATA_NORMAL}, 40, 900, 3, 10, 1.5F},
    {"stretched list codebooks", {900, 8, 60, 4, 4, 8, CLUSTER, DATA_NORMAL}, 40, 900, 9, 0, 4},
    /* Batches that a GPU screens. */
    {"screened pairs", {5000, 70, 20, 35, 8, 70, SUBSPACE, DATA_NORMAL}, 90, 5, 16, 10, 0},
    {"screened fours", {4500, 150, 5, 38, 8, 0, SUBSPACE, DATA_NORMAL}, 32, 10, 4, 0, 0},
    {"screened eights", {4000, 135, 30, 17, 8, 40, SUBSPACE, DATA_NORMAL}, 33, 1, 22, 90, 0},
    {"screened long list", {20000, 8, 1, 4, 8, 0, SUBSPACE, DATA_NORMAL}, 32, 100, 1, 10, 0},
    {"screened, stretched", {9000, 8, 60, 4, 8, 8, SUBSPACE, DATA_NORMAL}, 40, 5, 20, 10, 3},
    {"screened passes", {3000, 4, 200, 2, 8, 0, SUBSPACE, DATA_NORMAL}, 2049, 1, 190, 10, 0},
    {"screened ties", {9000, 8, 3, 4, 8, 0, SUBSPACE, DATA_TIES}, 32, 20, 3, 70, 0},
    {"screened, huge", {6000, 8, 4, 4, 8, 8, SUBSPACE, DATA_HUGE}, 32, 5, 4, 0, 0},
    {"screened, tiny", {6000, 8, 4, 4, 8, 8, SUBSPACE, DATA_TINY}, 32, 5, 4, 0, 0},
    {"screened, vanishing", {6000, 8, 4, 4, 8, 8, SUBSPACE, DATA_VANISHING}, 32, 5, 4, 0, 0},
    {"screened, uneven", {6000, 8, 4, 4, 8, 8, SUBSPACE, DATA_UNEVEN}, 32, 5, 4, 0, 0},
};

static const AnnProbe precisions[] = {
    {.exact = true},
    {.lut_dtype = ANN_DTYPE_AUTO, .distance_dtype = ANN_DTYPE_AUTO},
    {.lut_dtype = ANN_DTYPE_FP32, .distance_dtype = ANN_DTYPE_FP32},
    {.lut_dtype = ANN_DTYPE_FP32, .distance_dtype = ANN_DTYPE_FP16},
    {.lut_dtype = ANN_DTYPE_FP16, .distance_dtype = ANN_DTYPE_FP32},
    {.lut_dtype = ANN_DTYPE_FP16, .distance_dtype = ANN_DTYPE_FP16},
    {.lut_dtype = ANN_DTYPE_FP8, .distance_dtype = ANN_DTYPE_FP32},
    {.lut_dtype = ANN_DTYPE_FP8, .distance_dtype = ANN_DTYPE_FP16},
};

/* Returns the rows' decoded residuals. */
static float *decode(const PqIndex *index)
{
    const AnnIvfPq *host = &index->host;
    float *decoded = host_array((size_t)host->n_rows * index->rot_dim, sizeof(float));
    float *next = decoded;

    for (size_t row = 0; row < host->n_rows; row++)
        for (uint32_t s = 0; s < host->pq_dim; s++) {
            const float *codeword = pq_index_codeword(index, row, s, pq_index_code(index, row, s));

            for (uint32_t i = 0; i < host->pq_len; i++)
                *next++ = codeword[i];
        }
    return decoded;
}

/* The reference is held to the true nearest codeword, and other devices to the reference. */
static bool check_code(const PqIndex *index, const PqIndex *plain, size_t row, uint32_t subspace)
{
    size_t len = index->host.pq_len;
    const float *point = index->residuals + row * index->rot_dim + subspace * len;
    uint32_t code = pq_index_code(index, row, subspace);
    const float *chosen = pq_index_codeword(index, row, subspace, code);
    double distance = exact_score(ANN_SCORE_L2, point, chosen, len);
    bool tries_all = tested.device == reference.device;
    uint32_t first = tries_all ? 0 : pq_index_code(plain, row, subspace);

    for (uint32_t rival = first; rival < (tries_all ? 1U << index->host.pq_bits : first + 1);
         rival++) {
        const float *other = pq_index_codeword(index, row, subspace, rival);
        double gain = distance - exact_score(ANN_SCORE_L2, point, other, len);

        if (gain <= 0)
            continue;

        double span =
            exact_norm(point, len) + fmax(exact_norm(chosen, len), exact_norm(other, len));

        if (gain > ann_sum_error(len) * span * span + ANN_UNDERFLOW)
            return fail("row %zu has code %u in subspace %u, but %u is nearer", row, code, subspace,
                        rival);
    }
    return true;
}

static bool check_terms(const PqIndex *index, size_t row, const float *decoded)
{
    size_t rot_dim = index->rot_dim;
    const float *centroid = index->rotated_centroids + index->lists[row] * rot_dim;
    const float *residual = index->residuals + row * rot_dim;
    AnnPqTerms terms = index->host.terms[row];
    double norm = exact_norm(decoded, rot_dim);
    double bias = norm * norm + 2 * exact_dot(centroid, decoded, rot_dim);
    double rounding = ann_sum_error(rot_dim) * norm * (norm + 2 * exact_norm(centroid, rot_dim));
    double error = sqrt(exact_score(ANN_SCORE_L2, residual, decoded, rot_dim));

    return EXPECT(fabs(terms.bias - bias) <= rounding + ANN_UNDERFLOW,
                  "row %zu has bias %.9g, not %.9g", row, terms.bias, bias) &&
           EXPECT(terms.error >= error && terms.error <= error * 1.01 + sqrtf(ANN_UNDERFLOW),
                  "row %zu has error %.9g, but lost %.9g", row, terms.error, error);
}

static void encode_case(const void *input)
{
    const PqShape *shape = &((const PqCase *)input)->shape;
    PqIndex index = pq_index_make(shape);
    PqIndex plain = index;

    pq_index_encode(&index, tested);
    pq_index_encode(&plain, reference);

    const float *decoded = decode(&index);

    for (size_t row = 0; row < shape->n_rows; row++) {
        for (uint32_t s = 0; s < shape->pq_dim; s++)
            if (!check_code(&index, &plain, row, s))
                return;
        for (uint32_t s = shape->pq_dim; s < shape->pq_dim + 32 / shape->pq_bits + 1; s++)
            EXPECT(pq_index_code(&index, row, s) == 0, "row %zu is not padded with zeros", row);
        if (!check_terms(&index, row, decoded + row * index.rot_dim))
            return;
    }
}

/* One query's view of one row, in float64. */
typedef struct Estimate {
    Presence presence;
    double score;
    double estimate;
    double rounding;  /* what float32 may lose of it */
    double magnitude; /* of the table entries that it adds up */
} Estimate;

typedef struct PqRun {
    const PqCase *input;
    PqIndex index;
    float *decoded;
    float *queries;
    uint32_t *dead;
    uint32_t *twins;
    double longest_codeword;
    AnnScore score;
    /* For the query being checked: */
    float *rotated;
    double query_norm;
    Estimate *estimates;
    Expected *expected;
} PqRun;

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Counts from zero, and is infinite beyond either end. */
static double nth_lowest(const double *values, size_t count, long n)
{
    if (n < 0 || (size_t)n >= count)
        return n < 0 ? -INFINITY : INFINITY;

    double *sorted = memcpy(host_array(count, sizeof(double)), values, count * sizeof(double));

    qsort(sorted, count, sizeof(double), compare_doubles);
    return sorted[n];
}

static double stretch_limit(const PqRun *run, const double *scores)
{
    double lowest = nth_lowest(scores, run->index.host.n_lists, 0);

    return lowest +
           run->input->margin * (run->score == ANN_SCORE_DOT ? run->query_norm : fmax(lowest, 0));
}

/* Lists whose scores are within rounding of the last probed one may go either way. */
static Presence *probed_lists(const PqRun *run, const float *query, double *scores)
{
    const AnnIvfPq *host = &run->index.host;
    Presence *presence = host_array(host->n_lists, sizeof(Presence));
    double *lows = host_array(host->n_lists, sizeof(double));
    double *highs = host_array(host->n_lists, sizeof(double));

    for (size_t list = 0; list < host->n_lists; list++) {
        const float *centroid = host->centroids + list * host->dims;
        double norm = exact_norm(centroid, host->dims), span = run->query_norm + norm;
        double size = run->score == ANN_SCORE_L2 ? span * span : run->query_norm * norm;

        scores[list] = exact_score(run->score, query, centroid, host->dims);
        lows[list] = scores[list] - ann_sum_error(host->dims) * size - ANN_UNDERFLOW;
        highs[list] = 2 * scores[list] - lows[list];
    }

    long least = run->input->n_probes;
    long most = ann_stretch_most(run->input->n_probes, run->input->margin, host->n_lists);
    double stretches_to = fmin(stretch_limit(run, lows), nth_lowest(lows, host->n_lists, most));
    double may_stretch_to =
        fmin(stretch_limit(run, highs), nth_lowest(highs, host->n_lists, most - 1));
    double last_high = fmax(nth_lowest(highs, host->n_lists, least - 1), may_stretch_to);
    double next_low = fmax(nth_lowest(lows, host->n_lists, least), stretches_to);

    for (size_t list = 0; list < host->n_lists; list++)
        presence[list] = lows[list] > last_high   ? ROW_EXCLUDED
                         : highs[list] < next_low ? ROW_ELIGIBLE
                                                  : ROW_OPTIONAL;
    return presence;
}

static void estimate_rows(PqRun *run, const float *query)
{
    const PqIndex *index = &run->index;
    const AnnIvfPq *host = &index->host;
    double *list_scores = host_array(host->n_lists, sizeof(double));
    bool is_l2 = run->score == ANN_SCORE_L2;

    run->query_norm = exact_norm(query, host->dims);
    pq_index_rotate(index, run->rotated, query);

    const Presence *presence = probed_lists(run, query, list_scores);

    for (size_t row = 0; row < host->n_rows; row++) {
        uint32_t list = index->lists[row];
        const float *decoded = run->decoded + row * index->rot_dim;
        double product = exact_dot(run->rotated, decoded, index->rot_dim), magnitude = 0;
        double reach = host->list_reach[list], span = run->query_norm + reach;

        for (size_t i = 0; i < index->rot_dim; i += host->pq_len)
            magnitude += fabs(exact_dot(run->rotated + i, decoded + i, host->pq_len));
        run->estimates[row] = (Estimate){
            presence[list],
            exact_score(run->score, query, index->rows + row * host->dims, host->dims),
            list_scores[list] + (is_l2 ? host->terms[row].bias - 2 * product : -product),
            ann_sum_error(index->rot_dim) * (is_l2 ? span * span : run->query_norm * reach) +
                ANN_UNDERFLOW,
            magnitude};
    }
}

/* What narrow tables and sums may lose: rounding of each entry, and underflow far below the peak.
 */
static double narrowing(const PqRun *run, AnnProbe probe, double magnitude)
{
    double pq_dim = run->index.host.pq_dim;
    double peak = run->query_norm * run->longest_codeword;
    double lost = 0;

    if (probe.lut_dtype == ANN_DTYPE_FP8)
        lost = magnitude * 0x1p-4 + pq_dim * peak * 0x1p-17;
    else if (probe.lut_dtype != ANN_DTYPE_FP32)
        lost = magnitude * 0x1p-11 + pq_dim * peak * 0x1p-24;
    if (probe.distance_dtype == ANN_DTYPE_FP16)
        lost += pq_dim * (magnitude + lost) * 0x1p-11;
    return run->score == ANN_SCORE_L2 ? 2 * lost : lost;
}

static double lower_bound(const PqRun *run, size_t row, double estimate)
{
    const PqIndex *index = &run->index;

    return ann_pq_lower_bound(run->score, index->rot_dim, (float)run->query_norm,
                              index->host.list_reach[index->lists[row]], (float)estimate,
                              index->host.terms[row].error);
}

static Expected expect_row(const PqRun *run, AnnProbe probe, size_t row)
{
    Estimate own = run->estimates[row];
    Expected expected = {.presence = probe.exact ? ROW_ELIGIBLE : own.presence, .twin = ANN_NO_ROW};

    if (probe.exact) {
        expected.lowest_key = lower_bound(run, row, own.estimate - own.rounding) - own.rounding;
        expected.highest_key =
            fmin(own.score, lower_bound(run, row, own.estimate + own.rounding) + own.rounding);
    } else {
        double tolerance = own.rounding + narrowing(run, probe, own.magnitude);

        expected.lowest_key = own.estimate - tolerance;
        expected.highest_key = own.estimate + tolerance;
    }
    if (bit_is_set(run->dead, row))
        expected.presence = ROW_EXCLUDED;
    if (run->twins && run->twins[row] != ANN_NO_ROW &&
        run->index.lists[run->twins[row]] == run->index.lists[row])
        expected.twin = run->twins[row];
    return expected;
}

static bool check_query(const PqRun *run, AnnProbe probe, const AnnHit *hits, const AnnHit *plain)
{
    uint32_t n_rows = run->index.host.n_rows, k = run->input->k;

    for (size_t row = 0; row < n_rows; row++)
        run->expected[row] = expect_row(run, probe, row);
    for (uint32_t i = 0; i < k; i++)
        if (hits[i].row != ANN_NO_ROW && hits[i].slack != INFINITY)
            return fail("hit %u has slack %g", i, hits[i].slack);
    return check_hits(hits, plain, k, run->expected, n_rows);
}

/* Returns the hits at each precision in turn. */
static AnnHit *search_on(Rig rig, const PqRun *run)
{
    const PqCase *input = run->input;
    size_t n_hits = (size_t)input->n_queries * input->k;
    AnnHit *hits = host_array(LENGTH(precisions) * n_hits, sizeof(AnnHit));
    AnnIvfPq index = pq_index_upload(&run->index, rig);
    AnnBatch batch = {run->score,
                      run->queries,
                      input->n_queries,
                      input->k,
                      to_device(rig, run->dead, ANN_DIV_CEIL(index.n_rows, 32), sizeof(uint32_t)),
                      hits,
                      false};

    for (size_t i = 0; i < LENGTH(precisions); i++, batch.hits += n_hits) {
        AnnProbe probe = precisions[i];

        probe.n_probes = input->n_probes;
        probe.margin = input->margin;
        EXPECT(rig.device->pq_search(rig.queue, &index, &probe, &batch) == ANN_OK, "%s",
               rig.queue->error.message);
    }
    return hits;
}

static void check_searches(PqRun *run)
{
    const PqCase *input = run->input;
    const AnnHit *hits = search_on(tested, run);
    const AnnHit *plain = search_on(reference, run);

    for (size_t query = 0; query < input->n_queries; query++) {
        estimate_rows(run, run->queries + query * input->shape.dims);
        for (size_t i = 0; i < LENGTH(precisions); i++) {
            size_t first = (i * input->n_queries + query) * input->k;

            if (!check_query(run, precisions[i], hits + first, plain + first))
                return;
        }
    }
}

/* A CPU screens rows with narrow tables unless most are wanted, which must not change a hit. */
static void check_screen(const PqRun *run, bool exact)
{
    const PqCase *input = run->input;
    AnnIvfPq index = pq_index_upload(&run->index, tested);
    AnnProbe probe = {.exact = exact, .n_probes = input->n_probes};
    AnnBatch few = {run->score, run->queries, 1, ANN_MIN(input->k, index.n_rows),
                    .hits = host_array(input->k, sizeof(AnnHit))};
    AnnBatch all = {run->score, run->queries, 1, index.n_rows,
                    .hits = host_array(index.n_rows, sizeof(AnnHit))};

    for (size_t query = 0; query < input->n_queries; query++) {
        few.queries = all.queries = run->queries + query * index.dims;
        tested.device->pq_search(tested.queue, &index, &probe, &few);
        tested.device->pq_search(tested.queue, &index, &probe, &all);
        for (uint32_t i = 0; i < few.k; i++)
            if (!EXPECT(few.hits[i].row == all.hits[i].row, "hit %u is row %u, and not %u", i,
                        few.hits[i].row, all.hits[i].row))
                return;
    }
}

static void search_case(const void *untyped)
{
    const PqCase *input = untyped;
    const PqShape *shape = &input->shape;
    PqRun run = {.input = input, .index = pq_index_make(shape)};
    size_t pq_len = run.index.host.pq_len;

    pq_index_encode(&run.index, tested);
    run.decoded = decode(&run.index);
    run.queries = random_matrix(shape->data, input->n_queries, shape->dims);
    run.dead = random_bitmap(shape->n_rows, input->dead_percent);
    run.rotated = host_array(run.index.rot_dim, sizeof(float));
    run.estimates = host_array(shape->n_rows, sizeof(Estimate));
    run.expected = host_array(shape->n_rows, sizeof(Expected));
    if (shape->data == DATA_TIES)
        run.twins = find_twins(run.index.rows, shape->n_rows, shape->dims);
    /* A query that equals a row leaves no room under its lower bound. */
    if (shape->n_rows > 0 && input->n_queries > 1)
        memcpy(run.queries, run.index.rows, shape->dims * sizeof(float));
    for (size_t i = 0; i < pq_index_codewords(&run.index); i++)
        run.longest_codeword =
            fmax(run.longest_codeword, exact_norm(run.index.host.codebooks + i * pq_len, pq_len));
    for (run.score = ANN_SCORE_L2; run.score <= ANN_SCORE_DOT; run.score++) {
        check_searches(&run);
        if (!tested.device->is_gpu && shape->pq_bits == 8) {
            check_screen(&run, true);
            check_screen(&run, false);
        }
    }
}

void test_pq(void)
{
    RUN_CASES("pq_encode", encode_case, cases);
    RUN_CASES("pq_search", search_case, cases);
}
