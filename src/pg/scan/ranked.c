/*
 * Turns rounds of candidates into rows in strict order, reading as few vectors as that allows.
 *
 * The horizon is the distance below which no further candidate is expected. In an exact round that
 * is certain. In an approximate one it is a bet, made once enough candidates have been weighed, and
 * a nearer row that turns up after a lost bet is dropped.
 */
#include "postgres.h"

#include <math.h>

#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/float.h"

#include "pg/scan/scan.h"

/* Each round starts again from the nearest row, on whatever parts the index has by then. */
typedef struct Seen {
    uint64 tid;
    char status;
    bool passes;
} Seen;

#define SH_PREFIX seen
#define SH_ELEMENT_TYPE Seen
#define SH_KEY_TYPE uint64
#define SH_KEY tid
#define SH_HASH_KEY(table, key) murmurhash32((uint32)((key) >> 16) * 0x9E3779B1u + (uint16)(key))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

#define FIRST_SEEN_ROWS 48

static uint64 tid_key(const ItemPointerData *tid)
{
    return (uint64)ItemPointerGetBlockNumberNoCheck(tid) << 16 | tid->ip_posid;
}

bool ann_ranked_has_seen(const AnnScan *scan, const ItemPointerData *tid)
{
    return scan->search.seen && seen_lookup(scan->search.seen, tid_key(tid));
}

/* The heap keeps its greatest element first. Ties go by address, as in a sequential scan. */
static int compare_rows(const pairingheap_node *a, const pairingheap_node *b, void *argument)
{
    const AnnRow *first = (const AnnRow *)a;
    const AnnRow *second = (const AnnRow *)b;

    if (float8_eq(first->lower, second->lower))
        return tid_key(&first->tid) < tid_key(&second->tid) ? 1 : -1;
    return float8_lt(first->lower, second->lower) ? 1 : -1;
}

void ann_ranked_start(AnnScan *scan)
{
    scan->search.seen = seen_create(scan->search_context, FIRST_SEEN_ROWS, nullptr);
    scan->search.waiting.ph_compare = compare_rows;
}

static AnnRow *nearest_waiting(AnnScanQuery *search)
{
    return pairingheap_is_empty(&search->waiting) ? nullptr
                                                  : (AnnRow *)pairingheap_first(&search->waiting);
}

/* By how much an estimate may exceed the truth, in all but the share of rows that may be missed. */
static double estimate_margin(const AnnScanQuery *search)
{
    const AnnErrors *errors = &search->errors;

    if (errors->count == 0)
        return 0;

    double mean = errors->sum / errors->count;
    double deviation = sqrt(Max(errors->squares / errors->count - mean * mean, 0));
    /* Close to the normal distribution's quantile. */
    double deviations = sqrt(-2 * log(1.0 - search->params.target_recall)) - 0.75;

    /* Candidates are picked for their low estimates, so a negative mean is not to be trusted. */
    return Max(mean, 0) + deviations * deviation;
}

static double find_horizon(const AnnScanQuery *search)
{
    const AnnRound *round = &search->round;
    const AnnSearchResult *result = &round->answer.result;

    if (result->complete && round->next == result->n_candidates)
        return INFINITY;
    if (result->n_candidates == 0)
        return -INFINITY;

    double next = round->answer.candidates[Min(round->next, result->n_candidates - 1)].lower;

    if (result->exact)
        return next;

    /* The farthest of a window's rows are missed most often, so it grows in steps, not by rows. */
    double needed =
        Max(search->first_window, (double)ann_rounds_goal(search) * result->window / round->k);

    if (round->n_passed < needed)
        return -INFINITY;
    /* Calibration saw only a query's nearest rows. Farther out, rows may be far denser. */
    return round->k == search->params.k ? INFINITY : next - estimate_margin(search);
}

static bool is_past_radius(const AnnScan *scan, const AnnRow *nearest, double horizon)
{
    double bound = nearest && nearest->lower < horizon ? nearest->lower : horizon;

    return scan->conditions->radius && isfinite(bound) && !ann_radius_admits(scan, bound);
}

static void note_error(AnnErrors *errors, double error)
{
    if (isfinite(error))
        *errors =
            (AnnErrors){errors->count + 1, errors->sum + error, errors->squares + error * error};
}

/* Returns whether the row counts as passing. An exact scan puts off finding out. */
static bool admit(AnnScan *scan, const AnnCandidate *candidate)
{
    AnnScanQuery *search = &scan->search;
    AnnRow row = {.tid = ann_tid_unpack(candidate->tid),
                  .lower = candidate->lower,
                  .upper = candidate->upper};

    if (!search->round.answer.result.exact || search->is_lossy) {
        bool settles = candidate->kind == ANN_CANDIDATE_ESTIMATED || scan->needs_distances ||
                       (search->is_lossy && row.lower < search->last.upper);

        /* The executor looks at the row in any case, so a wrong yes only shortens the window. */
        bool is_taken_to_pass = !settles && !scan->conditions->filter &&
                                ann_fetcher_seems_visible(ann_row_fetcher(scan), &row.tid);

        if (!is_taken_to_pass && !ann_row_check(scan, &row, settles))
            return false;
        if (candidate->kind == ANN_CANDIDATE_ESTIMATED)
            note_error(&search->errors, candidate->lower - row.lower);
        if (ann_row_drop_if_late(scan, &row))
            return true;
    }

    AnnRow *kept = palloc(sizeof(*kept));

    *kept = row;
    pairingheap_add(&search->waiting, &kept->node);
    return true;
}

static void take_candidate(AnnScan *scan)
{
    AnnRound *round = &scan->search.round;
    const AnnCandidate *candidate = &round->answer.candidates[round->next++];
    ItemPointerData tid = ann_tid_unpack(candidate->tid);
    bool was_seen;
    Seen *seen = seen_insert(scan->search.seen, tid_key(&tid), &was_seen);

    if (!was_seen)
        seen->passes = admit(scan, candidate);
    /* A wild row is a candidate whatever its distance, so it says nothing about the others. */
    round->n_passed += seen->passes && candidate->lower > -INFINITY;
}

/* The row has just left the heap. Returns whether it is the next one; if not, deals with it. */
static bool is_next(AnnScan *scan, AnnRow *row, double horizon)
{
    AnnScanQuery *search = &scan->search;
    const AnnRow *runner_up = nearest_waiting(search);

    /* Only an infinite distance can get here and fail. */
    if (row->is_settled)
        return ann_radius_admits(scan, row->lower);

    bool is_clear = !scan->needs_distances && row->upper <= horizon && row->upper < INFINITY &&
                    (!runner_up || float8_le(row->upper, runner_up->lower)) &&
                    ann_radius_admits(scan, row->upper);

    /* Visibility the executor can check by itself. */
    if (is_clear && !scan->conditions->filter)
        return true;
    if (!ann_row_check(scan, row, !is_clear))
        pfree(row);
    else if (is_clear)
        return true;
    else
        pairingheap_add(&search->waiting, &row->node);
    return false;
}

bool ann_ranked_next(AnnScan *scan, AnnRow *next)
{
    AnnScanQuery *search = &scan->search;

    for (;;) {
        CHECK_FOR_INTERRUPTS();

        const AnnSearchResult *result = &search->round.answer.result;
        double horizon = find_horizon(search);
        AnnRow *row = nearest_waiting(search);

        if (is_past_radius(scan, row, horizon)) {
            search->is_lossy |= !result->exact;
            break;
        }
        /* A NaN is never below the horizon, so it waits for the leftovers. */
        if (row && row->lower <= horizon) {
            pairingheap_remove_first(&search->waiting);
            if (is_next(scan, row, horizon)) {
                search->is_lossy |= !result->exact;
                *next = *row;
                pfree(row);
                return true;
            }
        } else if (search->round.next < result->n_candidates) {
            ann_prefetch_candidates(scan);
            take_candidate(scan);
        } else if (result->complete) {
            break;
        } else if (!ann_rounds_next(scan)) {
            return false;
        }
    }
    search->remainder = ANN_REMAINDER_UNRANKED;
    return false;
}
