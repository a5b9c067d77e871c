/* Decides how wide each round of a scan is, and runs it. */
#include "postgres.h"

#include <math.h>

#include "pg/scan/scan.h"
#include "pg/settings.h"

#define UNGUIDED_ROWS 32
#define MIN_GROWTH 4
#define MAX_GROWTH 32
/* Beyond so many rows the table costs more than an exact search does. */
#define MAX_APPROXIMATE_ROWS 16384
#define MAX_ROWS ((uint32)1 << 30)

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

/* A filter that passed few of this round's candidates will pass few of the next one's. */
static uint32 grow(const AnnSearch *search)
{
    const AnnRound *round = &search->round;
    double growth = 1.5 * search->first_window / Max(round->n_passed, 1);

    return (uint32)Min(round->k * Min(Max(growth, MIN_GROWTH), MAX_GROWTH), MAX_ROWS);
}

static AnnSearchParams next_params(const AnnSearch *search)
{
    AnnSearchParams params = search->params;

    if (search->round.k > 0) {
        params.k = grow(search);
        params.n_probes =
            (uint32)Min(ceil((double)params.n_probes * params.k / search->params.k), ANN_MAX_LISTS);
    }
    if (search->round.answer.result.exact || params.k > MAX_APPROXIMATE_ROWS)
        params.target_recall = 1;
    if (params.target_recall >= 1)
        return (AnnSearchParams){params.k, 1};
    return params;
}

static void count_round(AnnScanStats *stats, const AnnSearchResult *result)
{
    stats->n_rounds++;
    stats->n_exact_rounds += result->exact;
    stats->n_probes += result->n_probes;
    stats->n_candidates += result->n_candidates;
    stats->engine_ns += result->engine_ns;
    stats->used_gpu |= result->on_gpu;
    stats->used_cpu |= !result->on_gpu;
}

bool ann_rounds_next(AnnScan *scan)
{
    AnnSearch *search = &scan->search;
    Relation index = scan->descriptor->indexRelation;
    AnnMetaHeader header = ann_meta_read_header(index);
    AnnQuestion question = {next_params(search), search->prepared_query, 1};
    AnnRound round = {.k = question.params.k};

    /* With another width the operator raises its error, if and when a row gets that far. */
    if (header.dims != (uint32)search->query->dims ||
        !ann_ask(index, &header, &question, &round.answer))
        return false;
    if (search->round.k == 0)
        search->first_window = round.answer.result.window;
    else
        pfree(search->round.answer.candidates);
    search->round = round;
    count_round(&scan->guide->stats, &round.answer.result);
    return true;
}
