#include "protocol/slots.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "protocol/clock.h"

enum {
    FREE = 0,
    CLAIMED = 1,
    SUBMITTED = 2,
    RUNNING = 3,
    DONE = 4,
    ABANDONED = 5, /* running, with no owner; the engine frees it */
    PHASE_MASK = 7,
    SLEEPER = 8,
    OWNER_SHIFT = 8,
};

#define N_WORDS (ANN_N_SLOTS / 64)

static void futex_wait(atomic_uint *word, uint32_t expected, const struct timespec *timeout)
{
    syscall(SYS_futex, word, FUTEX_WAIT, expected, timeout, nullptr, 0);
}

static void futex_wake_one(atomic_uint *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

static uint32_t with_phase(uint32_t state, uint32_t phase)
{
    return (state & ~(uint32_t)PHASE_MASK) | phase;
}

static uint32_t count_waiting(AnnLaneState *lane)
{
    uint32_t count = 0;

    for (int word = 0; word < N_WORDS; word++)
        count += (uint32_t)__builtin_popcountll(atomic_load(&lane->waiting[word]));
    return count;
}

/* A server counts itself asleep before its last look for work, so one of us sees the other. */
static void call_server(AnnLaneState *lane)
{
    if (atomic_load(&lane->n_polling) == 0 && atomic_load(&lane->n_sleeping) > 0) {
        atomic_fetch_add(&lane->doorbell, 1);
        futex_wake_one(&lane->doorbell);
    }
}

AnnSlot *ann_slot_claim(AnnSlots *slots, uint32_t owner)
{
    /* Starting from the owner's number gives it the same slot, still in cache, each time. */
    for (uint32_t i = 0; i < ANN_N_SLOTS; i++) {
        AnnSlot *slot = &slots->slots[(owner + i) % ANN_N_SLOTS];
        uint32_t state = atomic_load_explicit(&slot->state, memory_order_relaxed);

        if (state == FREE &&
            atomic_compare_exchange_strong(&slot->state, &state, owner << OWNER_SHIFT | CLAIMED))
            return slot;
    }
    return nullptr;
}

static void join_lane(AnnSlots *slots, const AnnSlot *slot, AnnLane which)
{
    AnnLaneState *lane = &slots->lanes[which];
    size_t number = (size_t)(slot - slots->slots);

    atomic_fetch_or(&lane->waiting[number / 64], UINT64_C(1) << number % 64);
    call_server(lane);
}

void ann_slot_submit(AnnSlots *slots, AnnSlot *slot, uint32_t owner)
{
    slot->was_refused = false;
    atomic_store_explicit(&slot->state, owner << OWNER_SHIFT | SUBMITTED, memory_order_release);
    join_lane(slots, slot, ann_slot_lane(slot));
}

bool ann_slot_is_done(const AnnSlot *slot)
{
    return (atomic_load_explicit(&slot->state, memory_order_acquire) & PHASE_MASK) == DONE;
}

void ann_slot_sleep(AnnSlot *slot, int64_t timeout_ns)
{
    struct timespec timeout = {timeout_ns / ANN_NS_PER_S, timeout_ns % ANN_NS_PER_S};
    uint32_t state = atomic_fetch_or(&slot->state, SLEEPER) | SLEEPER;

    if ((state & PHASE_MASK) != DONE)
        futex_wait(&slot->state, state, &timeout);
}

void ann_slot_release(AnnSlot *slot, uint32_t owner)
{
    uint32_t state = atomic_load(&slot->state);

    while (state >> OWNER_SHIFT == owner &&
           !atomic_compare_exchange_weak(&slot->state, &state,
                                         (state & PHASE_MASK) == RUNNING ? ABANDONED : FREE)) {
    }
}

static bool start_running(AnnSlot *slot)
{
    uint32_t state = atomic_load(&slot->state);

    while ((state & PHASE_MASK) == SUBMITTED)
        if (atomic_compare_exchange_weak(&slot->state, &state, with_phase(state, RUNNING)))
            return true;
    return false;
}

uint32_t ann_slots_take(AnnSlots *slots, AnnLane which, uint32_t n_servers, AnnSlot **taken)
{
    /* Going round from where this thread stopped keeps any slot from starving. */
    static thread_local uint32_t cursor;
    AnnLaneState *lane = &slots->lanes[which];
    uint32_t share = ANN_DIV_CEIL(count_waiting(lane), n_servers);
    uint32_t n_taken = 0;

    for (uint32_t i = 0; i < ANN_N_SLOTS && n_taken < share; i++) {
        uint32_t number = cursor++ % ANN_N_SLOTS;
        _Atomic uint64_t *word = &lane->waiting[number / 64];
        uint64_t bit = UINT64_C(1) << number % 64;

        if ((atomic_load_explicit(word, memory_order_relaxed) & bit) &&
            (atomic_fetch_and(word, ~bit) & bit) && start_running(&slots->slots[number]))
            taken[n_taken++] = &slots->slots[number];
    }
    if (n_taken > 0 && count_waiting(lane) > 0)
        call_server(lane);
    return n_taken;
}

static bool poll_for_work(AnnLaneState *lane, int64_t poll_ns)
{
    uint32_t nobody = 0;
    int64_t deadline_ns = ann_clock_ns() + poll_ns;
    bool found;

    if (!atomic_compare_exchange_strong(&lane->n_polling, &nobody, 1))
        return false;
    while (!(found = count_waiting(lane) > 0) && ann_clock_ns() < deadline_ns)
        sched_yield();
    atomic_store(&lane->n_polling, 0);
    return found;
}

void ann_slots_await(AnnSlots *slots, AnnLane which, int64_t poll_ns)
{
    AnnLaneState *lane = &slots->lanes[which];

    if (poll_ns > 0 && poll_for_work(lane, poll_ns))
        return;

    uint32_t rings = atomic_load(&lane->doorbell);

    atomic_fetch_add(&lane->n_sleeping, 1);
    if (count_waiting(lane) == 0)
        futex_wait(&lane->doorbell, rings, nullptr);
    atomic_fetch_sub(&lane->n_sleeping, 1);
}

/* Returns the state before. */
static uint32_t stop_running(AnnSlot *slot, uint32_t phase)
{
    uint32_t state = atomic_load(&slot->state);

    while (!atomic_compare_exchange_weak(&slot->state, &state,
                                         state == ABANDONED ? FREE : with_phase(state, phase))) {
    }
    return state;
}

void ann_slot_finish(AnnSlot *slot)
{
    if (stop_running(slot, DONE) & SLEEPER)
        futex_wake_one(&slot->state);
}

void ann_slot_pass_on(AnnSlots *slots, AnnSlot *slot)
{
    if (stop_running(slot, SUBMITTED) != ABANDONED)
        join_lane(slots, slot, ANN_LANE_BATCHES);
}
