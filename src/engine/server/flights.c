#include "engine/server/flights.h"

#include <stdlib.h>
#include <string.h>

#include "engine/server/search.h"
#include "protocol/clock.h"

/* An index of more parts is between merges, and goes in batches until then. */
#define MAX_ERRANDS 8

static_assert(ANN_SLOT_CANDIDATES <= ANN_MAX_BEAM, "an errand can fill a slot");

typedef struct Flight {
    AnnSlot *slot;
    AnnResident *resident;
    int64_t start_ns;
    bool is_locked;
    bool was_refused;
    uint32_t n_errands;
    uint32_t n_posted;
    uint32_t n_collected;
    uint32_t most_candidates;
    uint64_t n_live;
    AnnPartErrand errands[MAX_ERRANDS];
} Flight;

struct AnnFlights {
    AnnSlots *slots;
    AnnQueue *queue;
    uint32_t count;
    Flight *active[ANN_N_SLOTS]; /* oldest first */
    Flight of_slot[ANN_N_SLOTS];
};

typedef enum Outcome {
    OUTCOME_PENDING,
    OUTCOME_FINISHED, /* the slot has its status */
    OUTCOME_PASSED_ON,
} Outcome;

AnnFlights *ann_flights_open(AnnSlots *slots, AnnQueue *queue)
{
    AnnFlights *flights = calloc(1, sizeof(*flights));

    if (flights) {
        flights->slots = slots;
        flights->queue = queue;
    }
    return flights;
}

void ann_flights_add(AnnFlights *flights, AnnSlot *slot)
{
    Flight *flight = &flights->of_slot[slot - flights->slots->slots];

    memset(flight, 0, offsetof(Flight, errands));
    flight->slot = slot;
    flight->resident = ann_resident_get(&slot->request.index);
    flight->start_ns = ann_clock_ns();
    flights->active[flights->count++] = flight;
}

/* False unless every part can be searched by an errand. */
static bool plan_errands(AnnQueue *queue, Flight *flight)
{
    const AnnResident *resident = flight->resident;
    AnnSlot *slot = flight->slot;
    AnnSearchPlan plan;

    if (resident->pool->device != queue->device || slot->lifetime_ms == 0)
        return false;
    ann_search_plan(nullptr, resident, &(AnnSearchBatch){.request = slot->request}, &plan);
    if (plan.result.n_candidates > ANN_SLOT_CANDIDATES)
        return false;
    for (uint32_t i = 0; i < resident->n_parts; i++) {
        const AnnPart *part = resident->parts[i].part;

        if (plan.n_wanted[i] == 0)
            continue;
        if (flight->n_errands == MAX_ERRANDS || !ann_part_suits_errands(part, &plan.efforts[i]))
            return false;
        flight->errands[flight->n_errands++] =
            (AnnPartErrand){.part = part, .effort = plan.efforts[i], .n_wanted = plan.n_wanted[i]};
    }
    flight->most_candidates = plan.result.n_candidates;
    flight->n_live = plan.n_live;
    slot->result = plan.result;
    slot->result.n_candidates = 0;
    return true;
}

/* Waiting for the lock could wait for ever: a writer may be waiting for this thread's flights. */
static Outcome take_off(AnnQueue *queue, Flight *flight)
{
    AnnError error;

    error.status = flight->resident ? ANN_OK : ANN_STALE;
    if (flight->resident) {
        if (pthread_rwlock_tryrdlock(&flight->resident->lock) != 0)
            return OUTCOME_PENDING;
        flight->is_locked = true;
        ann_search_check(flight->resident, &flight->slot->request, &error);
    }
    flight->slot->status = error.status;
    if (error.status != ANN_OK)
        return OUTCOME_FINISHED;
    return plan_errands(queue, flight) ? OUTCOME_PENDING : OUTCOME_PASSED_ON;
}

/* Returns false if the device has no room for now. */
static bool post_errands(AnnQueue *queue, Flight *flight)
{
    const AnnSlot *slot = flight->slot;

    while (flight->n_posted < flight->n_errands && !flight->was_refused) {
        AnnProgress progress = ann_part_post(queue, &flight->errands[flight->n_posted], slot->query,
                                             slot->lifetime_ms);

        if (progress == ANN_PROGRESS_LATER)
            return false;
        flight->was_refused = progress == ANN_PROGRESS_REFUSED;
        flight->n_posted += !flight->was_refused;
    }
    return true;
}

static Outcome collect_errands(AnnQueue *queue, Flight *flight)
{
    AnnSlot *slot = flight->slot;
    AnnSearchResult *result = &slot->result;

    for (; flight->n_collected < flight->n_posted; flight->n_collected++) {
        AnnCandidate found[ANN_SLOT_CANDIDATES];
        uint32_t n_found = 0;
        AnnProgress progress =
            ann_part_collect(queue, &flight->errands[flight->n_collected], found, &n_found);

        if (progress == ANN_PROGRESS_LATER)
            return OUTCOME_PENDING;
        flight->was_refused |= progress == ANN_PROGRESS_REFUSED;
        result->n_candidates = ann_search_merge(slot->candidates, result->n_candidates, found,
                                                n_found, flight->most_candidates);
    }
    if (flight->was_refused)
        return OUTCOME_PASSED_ON;
    if (flight->n_posted < flight->n_errands)
        return OUTCOME_PENDING;
    ann_search_conclude(result, flight->n_live, ann_clock_ns() - flight->start_ns);
    result->by_errands = true;
    atomic_fetch_add_explicit(&flight->resident->n_searches, 1, memory_order_relaxed);
    return OUTCOME_FINISHED;
}

static void land(const AnnFlights *flights, const Flight *flight, Outcome outcome)
{
    flight->slot->was_refused = flight->was_refused;
    if (outcome == OUTCOME_FINISHED)
        ann_slot_finish(flight->slot);
    else
        ann_slot_pass_on(flights->slots, flight->slot);
    if (flight->is_locked)
        pthread_rwlock_unlock(&flight->resident->lock);
    if (flight->resident)
        ann_resident_put(flight->resident);
}

int64_t ann_flights_advance(AnnFlights *flights)
{
    uint32_t n_left = 0;
    bool has_room = true;

    for (uint32_t i = 0; i < flights->count; i++) {
        Flight *flight = flights->active[i];
        Outcome outcome = flight->is_locked ? OUTCOME_PENDING : take_off(flights->queue, flight);

        if (outcome == OUTCOME_PENDING && flight->is_locked) {
            has_room = has_room && post_errands(flights->queue, flight);
            outcome = collect_errands(flights->queue, flight);
        }
        if (outcome == OUTCOME_PENDING)
            flights->active[n_left++] = flight;
        else
            land(flights, flight, outcome);
    }
    flights->count = n_left;
    return n_left > 0 ? flights->active[0]->start_ns : 0;
}
