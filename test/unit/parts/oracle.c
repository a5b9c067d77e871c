/* Judges searches by the operator's distance to every row. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "suite.h"

typedef struct Answers {
    AnnCandidate *candidates;
    uint32_t *n_found;
} Answers;

static Answers search(AnnQueue *queue, const AnnPart *part, const Table *table,
                      const AnnEffort *effort, uint32_t n_wanted)
{
    const float **queries = allocate(table->n_queries, sizeof(*queries));
    Answers answers = {allocate((size_t)table->n_queries * n_wanted, sizeof(AnnCandidate)),
                       allocate(table->n_queries, sizeof(uint32_t))};

    for (size_t q = 0; q < table->n_queries; q++)
        queries[q] = table->prepared + (table->n_rows + q) * table->dims;
    ann_part_search(queue, part, effort, queries, table->n_queries, n_wanted, answers.candidates,
                    answers.n_found);
    EXPECT(queue, ANN_OK);
    free(queries);
    return answers;
}

static void free_answers(Answers answers)
{
    free(answers.candidates);
    free(answers.n_found);
}

static bool is_live(const Table *table, uint32_t row)
{
    return row < table->n_rows && !table->hidden[row] && table->classes[row] != ANN_ROW_BLANK;
}

/* Checks what holds at any effort, and marks the rows that were found. */
static bool check_listing(const Table *table, const AnnCandidate *candidates, uint32_t count,
                          bool *found)
{
    memset(found, 0, table->n_rows);
    for (size_t i = 0; i < count; i++) {
        uint32_t row = row_of(candidates[i].tid);

        if (!CHECK(is_live(table, row) && !found[row], "row %u is dead or repeated", row) ||
            !CHECK(candidates[i].lower >= (i ? candidates[i - 1].lower : -INFINITY),
                   "candidate %zu is out of order", i))
            return false;
        found[row] = true;
    }
    return true;
}

static void check_within(const Table *table, uint32_t row, uint32_t query, float lower, float upper)
{
    if (table->classes[row] == ANN_ROW_WILD) {
        CHECK(lower == -INFINITY && upper == INFINITY, "wild row %u has bounds", row);
        return;
    }
    for (int order = 0; order < N_ORDERS; order++) {
        double distance = operator_distance(table, row, query, order);

        CHECK(isnan(distance) ? upper == INFINITY : distance >= lower && distance <= upper,
              "row %u is at %.10g from query %u, outside [%.10g, %.10g]", row, distance, query,
              lower, upper);
    }
}

static void check_bounds(const Table *table, uint32_t query, const AnnCandidate *candidates,
                         uint32_t count, const bool *found)
{
    for (size_t i = 0; i < count; i++) {
        CHECK(candidates[i].kind == ANN_CANDIDATE_BOUNDED, "an exact search gave an estimate");
        check_within(table, row_of(candidates[i].tid), query, candidates[i].lower,
                     candidates[i].upper);
    }
    for (uint32_t row = 0; count > 0 && row < table->n_rows; row++)
        if (is_live(table, row) && !found[row])
            check_within(table, row, query, candidates[count - 1].lower, INFINITY);
}

double check_exact(AnnQueue *queue, const AnnPart *part, const Table *table, uint32_t n_wanted)
{
    AnnEffort effort =
        ann_part_plan(part, &(AnnSearchParams){.k = n_wanted, .target_recall = 1}, nullptr);
    Answers answers = search(queue, part, table, &effort, n_wanted);
    bool *found = allocate(table->n_rows, sizeof(bool));
    uint32_t n_live = 0;
    double n_overlaps = 0;

    for (uint32_t row = 0; row < table->n_rows; row++)
        n_live += is_live(table, row);
    CHECK(effort.exact && effort.window >= n_wanted, "the plan for recall 1 is wrong");
    CHECK(ann_part_live_rows(part) == n_live, "%u live rows, not %u", ann_part_live_rows(part),
          n_live);
    for (uint32_t q = 0; q < table->n_queries; q++) {
        const AnnCandidate *candidates = answers.candidates + (size_t)q * n_wanted;
        uint32_t count = answers.n_found[q];
        AnnRowClass query_class = table->classes[table->n_rows + q];

        CHECK(count == ANN_MIN(n_wanted, n_live), "%u candidates of %u live", count, n_live);
        /* Cosine has nothing to compare unless the query could be given unit length. */
        if (check_listing(table, candidates, count, found) &&
            (query_class == ANN_ROW_RANKED || table->metric != ANN_METRIC_COSINE))
            check_bounds(table, q, candidates, count, found);
        for (size_t i = 0; i < 10 && i + 1 < count; i++)
            n_overlaps += candidates[i].upper >= candidates[i + 1].lower;
    }
    free(found);
    free_answers(answers);
    return n_overlaps / table->n_queries;
}

/* The distance of the kth nearest live row. */
static double kth_distance(const Table *table, uint32_t query, uint32_t k)
{
    double *nearest = allocate(k, sizeof(double));

    for (size_t i = 0; i < k; i++)
        nearest[i] = INFINITY;
    for (uint32_t row = 0; row < table->n_rows; row++) {
        double distance = is_live(table, row) ? operator_distance(table, row, query, 0) : INFINITY;
        size_t hole = k - 1;

        if (distance >= nearest[hole])
            continue;
        for (; hole > 0 && nearest[hole - 1] > distance; hole--)
            nearest[hole] = nearest[hole - 1];
        nearest[hole] = distance;
    }

    double kth = nearest[k - 1];

    free(nearest);
    return kth;
}

static double query_recall(const Table *table, uint32_t query, uint32_t k,
                           const AnnCandidate *candidates, uint32_t count)
{
    double kth = kth_distance(table, query, k);
    uint32_t n_hits = 0;

    for (size_t i = 0; i < count; i++)
        n_hits += operator_distance(table, row_of(candidates[i].tid), query, 0) <= kth;
    return (double)ANN_MIN(n_hits, k) / k;
}

/* Fails if recall is below the target by more than chance in the choice of queries explains. */
static void check_mean_recall(const Table *table, const AnnSearchParams *params, AnnEffort effort,
                              Answers answers)
{
    double n = table->n_queries;
    double sum = 0;
    double squares = 0;

#pragma omp parallel for schedule(dynamic) reduction(+ : sum, squares)
    for (uint32_t q = 0; q < table->n_queries; q++) {
        double recall =
            query_recall(table, q, params->k, answers.candidates + (size_t)q * effort.window,
                         answers.n_found[q]);

        sum += recall;
        squares += recall * recall;
    }

    double mean = sum / n;
    double standard_error = sqrt(fmax(squares / n - mean * mean, 0) / n);

    CHECK(mean + 2 * standard_error >= params->target_recall,
          "recall@%u is %.4f, not %g, with %u probes, a beam of %u and a window of %u", params->k,
          mean, params->target_recall, effort.probe.n_probes, effort.walk.beam, effort.window);
}

/* What is not an estimate must be a true bound. */
static bool check_claims(const Table *table, uint32_t query, const AnnCandidate *candidates,
                         uint32_t count)
{
    for (size_t i = 0; i < count; i++)
        if (candidates[i].kind == ANN_CANDIDATE_BOUNDED)
            check_within(table, row_of(candidates[i].tid), query, candidates[i].lower,
                         candidates[i].upper);
        else if (!CHECK(candidates[i].upper == INFINITY, "an estimate has an upper bound"))
            return false;
    return true;
}

AnnEffort check_recall(AnnQueue *queue, const AnnPart *part, const Table *table,
                       AnnSearchParams params)
{
    AnnEffort effort = ann_part_plan(part, &params, nullptr);
    Answers answers = search(queue, part, table, &effort, effort.window);
    bool *found = allocate(table->n_rows, sizeof(bool));
    bool valid = CHECK(!effort.exact && effort.window >= params.k,
                       "no approximate plan for recall@%u of %g", params.k, params.target_recall);

    for (size_t q = 0; valid && q < table->n_queries; q++) {
        const AnnCandidate *candidates = answers.candidates + q * effort.window;

        valid = check_listing(table, candidates, answers.n_found[q], found) &&
                check_claims(table, q, candidates, answers.n_found[q]);
    }
    if (valid)
        check_mean_recall(table, &params, effort, answers);
    free(found);
    free_answers(answers);
    return effort;
}
