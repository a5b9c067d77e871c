/*
 * The slot protocol, with threads for backends and servers. Backends also give up at every stage,
 * as cancelled and killed ones do. `make test-threads` runs this under ThreadSanitizer.
 */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "protocol/clock.h"
#include "protocol/slots.h"

#define N_SERVERS 3
#define N_BACKENDS 8
#define N_SEARCHES 4000
/* Far longer than any answer takes, so only a lost wake-up sleeps it out. */
#define SLEEP_NS (20 * ANN_NS_PER_S)
/* A server leaves after it has answered a search of this version. */
#define LAST_VERSION UINT64_MAX

typedef struct Backend {
    pthread_t thread;
    uint32_t owner;
    unsigned seed;
} Backend;

static AnnSlots *slots;
static int64_t poll_ns;
static atomic_int n_serving[ANN_N_LANES];

static void require(bool holds, const char *fault)
{
    if (!holds) {
        printf("FAILED: %s\n", fault);
        exit(1);
    }
}

static void *serve(void *count)
{
    AnnLane lane = (AnnLane)((atomic_int *)count - n_serving);
    AnnSlot *taken[ANN_N_SLOTS];

    for (bool is_last = false; !is_last;) {
        uint32_t n_taken = ann_slots_take(slots, lane, N_SERVERS, taken);

        if (n_taken == 0)
            ann_slots_await(slots, lane, poll_ns);
        for (uint32_t i = 0; i < n_taken; i++) {
            AnnSlot *slot = taken[i];

            if (slot->request.version == LAST_VERSION) {
                is_last = true;
                n_serving[lane]--;
            }
            slot->status = (uint32_t)slot->request.version;
            /* Lets the owner give up while the search is running. */
            if (slot->status % 4 == 0)
                sched_yield();
            slot->candidates[0].lower = slot->query[0];
            if (lane == ANN_LANE_ERRANDS && slot->status % 3 == 1)
                ann_slot_pass_on(slots, slot);
            else
                ann_slot_finish(slot);
        }
    }
    return nullptr;
}

static AnnSlot *submit(uint32_t owner, uint64_t version, AnnLane lane)
{
    AnnSlot *slot;

    while (!(slot = ann_slot_claim(slots, owner)))
        sched_yield();
    slot->request.version = version;
    slot->query[0] = (float)owner;
    slot->lifetime_ms = lane == ANN_LANE_ERRANDS;
    ann_slot_submit(slots, slot, owner);
    return slot;
}

static void await_answer(AnnSlot *slot, uint32_t owner, uint64_t version)
{
    int64_t start_ns = ann_clock_ns();

    while (!ann_slot_is_done(slot)) {
        ann_slot_sleep(slot, SLEEP_NS);
        require(ann_clock_ns() - start_ns < SLEEP_NS, "a wake-up was lost");
    }
    require(slot->status == (uint32_t)version && slot->candidates[0].lower == (float)owner,
            "a backend got the answer to another search");
}

/* What the engine does for a connection that has closed. */
static void release_all(uint32_t owner)
{
    for (int i = 0; i < ANN_N_SLOTS; i++)
        ann_slot_release(&slots->slots[i], owner);
}

static void *search(void *argument)
{
    Backend *backend = argument;

    for (uint64_t version = 1; version <= N_SEARCHES; version++) {
        AnnSlot *slot = submit(backend->owner, version, rand_r(&backend->seed) % ANN_N_LANES);
        int fate = rand_r(&backend->seed) % 8;

        if (fate % 2 == 1)
            sched_yield();
        if (fate >= 4)
            await_answer(slot, backend->owner, version);
        if (fate < 2)
            release_all(backend->owner);
        else
            ann_slot_release(slot, backend->owner);
    }
    return nullptr;
}

static void stop_servers(const pthread_t *servers)
{
    for (AnnLane lane = 0; lane < ANN_N_LANES; lane++) {
        while (n_serving[lane] > 0) {
            AnnSlot *slot = submit(1, LAST_VERSION, lane);

            await_answer(slot, 1, LAST_VERSION);
            ann_slot_release(slot, 1);
        }
    }
    for (int i = 0; i < ANN_N_LANES * N_SERVERS; i++)
        pthread_join(servers[i], nullptr);
}

static void run(void)
{
    pthread_t servers[ANN_N_LANES * N_SERVERS];
    Backend backends[N_BACKENDS];

    for (int i = 0; i < ANN_N_LANES * N_SERVERS; i++) {
        atomic_int *count = &n_serving[i % ANN_N_LANES];

        ++*count;
        require(pthread_create(&servers[i], nullptr, serve, count) == 0, "no thread");
    }
    for (uint32_t i = 0; i < N_BACKENDS; i++) {
        /* These owners all prefer one slot. */
        backends[i] = (Backend){.owner = 1 + i * ANN_N_SLOTS, .seed = i};
        require(pthread_create(&backends[i].thread, nullptr, search, &backends[i]) == 0,
                "no thread");
    }
    for (int i = 0; i < N_BACKENDS; i++)
        pthread_join(backends[i].thread, nullptr);
    stop_servers(servers);
    for (int i = 0; i < ANN_N_SLOTS; i++)
        require(ann_slot_claim(slots, 1) != nullptr, "a slot was leaked");
    require(ann_slot_claim(slots, 2) == nullptr, "a slot was claimed twice");
    release_all(1);
}

int main(void)
{
    static AnnSlots memory;

    slots = &memory;
    run();
    poll_ns = 20 * ANN_NS_PER_US;
    run();
    printf("slots: 2 passed, with sleeping and with polling servers\n");
    return 0;
}
