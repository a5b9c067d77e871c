/* Decides how wide each round of a scan is, and runs it. */
#include "postgres.h"

#include <math.h>

#include "pg/scan/ahead.h"
#include "pg/scan/prices.h"
#include "pg/scan/scan.h"
#include "pg/settings.h"

#define UNGUIDED_ROWS 32
#define MIN_GROWTH 4
#define MAX_GROWTH 32
/* How many more rows a round is sized for than should do. */
#define ROUND_SLACK 1.5
/* A round's spare candidates cover a filter that passes this share. */
#define LOOSE_SHARE 0.85
/* A round has about this many candidates for each row that it is meant to hand out. */
#define CANDIDATES_PER_ROW 1.5
/* Beyond so many rows the table costs more than an exact search does. */
#define MAX_APPROXIMATE_ROWS 16384
#define MAX_ROWS ((uint32)1 << 30)
/* What a later round is needed for lies among its farthest rows, which it misses most often. */
#define LATER_MISS_SHARE 0.4F

void ann_rounds_start(AnnScan *scan)
{
    const AnnGuide *guide = scan->guide;
    AnnSearchParams *params = &scan->search.params;
    bool has_count = guide->limit && !guide->limit->noCount;

    *params = ann_search_params(scan->descriptor->indexRelation);
    /* OFFSET has no say, so that every page of a query is cut from the same list. */
    params->k = has_count ? (uint32)Max(Min(guide->limit->count, MAX_ROWS), 1) : UNGUIDED_ROWS;
    if (!has_count || !guide->may_approximate)
        params->target_recall = 1;
}

uint32 ann_rounds_goal(const AnnScanQuery *search)
{
    uint64 goal = search->params.k;

    while (goal <= search->n_returned + search->n_dropped)
        goal *= MIN_GROWTH;
    return (uint32)Min(goal, MAX_ROWS);
}

/* A filter that is expected to drop many candidates is not worth a second round to prove it. */
static uint32 first_k(const AnnScan *scan)
{
    const AnnGuide *guide = scan->guide;
    /* Without an index on it, the estimate is often a guess, and too low. */
    double most = guide->bitmap.node ? MAX_GROWTH : MIN_GROWTH;
    double k = scan->search.params.k;

    if (scan->conditions->filter && guide->filter_share > 0 && guide->filter_share < LOOSE_SHARE)
        k *= Min(ROUND_SLACK / guide->filter_share, most);
    return (uint32)Min(k, MAX_ROWS);
}

/* A filter that passed few of this round's candidates will pass few of the next one's. */
static uint32 grow(const AnnScanQuery *search)
{
    const AnnRound *round = &search->round;
    double wanted = ann_rounds_goal(search);
    double found = (double)search->n_returned;

    if (!round->answer.result.exact)
        found = (double)round->n_passed * search->params.k / Max(search->first_window, 1);

    double growth = found >= round->k ? MIN_GROWTH : ROUND_SLACK * wanted / Max(found, 0.1);

    return (uint32)Min(round->k * Min(Max(growth, MIN_GROWTH), MAX_GROWTH), MAX_ROWS);
}

/* What going on without a tighter mask is expected to cost, beyond what a masked search does. */
static double widening_ns(const AnnScan *scan, uint32 k)
{
    const AnnGuideBitmap *bitmap = &scan->guide->bitmap;
    const AnnRound *round = &scan->search.round;
    const double row_ns = CANDIDATES_PER_ROW * ANN_CANDIDATE_NS;

    if (round->k > 0)
        return k * row_ns + round->answer.result.engine_ns;
    return bitmap->node ? scan->search.params.k * (1 / bitmap->share - 1) * row_ns : 0;
}

static AnnSearchParams make_params(const AnnScanQuery *search, uint32 k)
{
    AnnSearchParams params = search->params;

    if (params.target_recall >= 1 || search->round.answer.result.exact || k > MAX_APPROXIMATE_ROWS)
        return (AnnSearchParams){.k = k, .target_recall = 1};
    if (k > params.k) {
        params.n_probes = (uint32)Min(ceil((double)params.n_probes * k / params.k), ANN_MAX_LISTS);
        params.target_recall = 1 - (1 - params.target_recall) * LATER_MISS_SHARE;
        params.k = k;
    }
    return params;
}

static void count_round(AnnScan *scan, const AnnSearchResult *result)
{
    AnnScanStats *stats = &scan->guide->stats;

    stats->n_rounds++;
    stats->n_exact_rounds += result->exact;
    stats->n_masked_rounds += scan->search.is_masked;
    stats->n_persistent_rounds += result->by_errands;
    stats->breadth += result->breadth;
    stats->n_candidates += result->n_candidates;
    stats->engine_ns += result->engine_ns;
    stats->used_gpu |= result->on_gpu;
    stats->used_cpu |= !result->on_gpu;
    ann_prices_note_device(result->on_gpu);
}

static bool ask(AnnScan *scan, AnnRound *round)
{
    const AnnScanQuery *search = &scan->search;
    Relation index = scan->descriptor->indexRelation;
    AnnQuestion question = {make_params(search, round->k), search->prepared_query, 1,
                            .left_out = scan->guide->left_out};

    if (search->is_masked) {
        question.mask = scan->mask.tids;
        question.n_mask_tids = scan->mask.n_tids;
    }
    round->was_read_ahead =
        search->round.k == 0 && scan->guide->ahead &&
        ann_ahead_take(scan->guide->ahead, &question, search->header.dims, &round->answer);
    return round->was_read_ahead || ann_ask(index, &search->header, &question, &round->answer);
}

bool ann_rounds_next(AnnScan *scan)
{
    AnnScanQuery *search = &scan->search;
    AnnRound round = {.k = search->round.k > 0 ? grow(search) : first_k(scan)};

    if (ann_mask_narrow(scan, widening_ns(scan, round.k))) {
        if (ann_mask_is_few(scan)) {
            search->remainder = ANN_REMAINDER_MASK;
            return false;
        }
        round.k = (uint32)Min((uint64)ann_rounds_goal(search) * MIN_GROWTH, MAX_ROWS);
    }
    if (!ask(scan, &round))
        return false;
    if (search->round.k == 0)
        search->first_window = (double)round.answer.result.window * search->params.k / round.k;
    else
        pfree(search->round.answer.candidates);
    search->round = round;
    count_round(scan, &round.answer.result);
    return true;
}
