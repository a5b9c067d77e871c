/*
 * Query slots: shared memory through which a backend asks for one search without a system call.
 *
 *     free -> claimed -> submitted -> running -> done -> free
 *             backend    backend      engine     engine  backend
 *
 * A slot's state word names its owner, so nobody reads another's answer. Releasing works in every
 * state, which is how a cancelled backend, or the engine for a dead one, gives a slot back.
 */
#ifndef ANN_SLOTS_H
#define ANN_SLOTS_H

#include <stdatomic.h>

#include "protocol/message.h"

#define ANN_N_SLOTS 256
#define ANN_SLOT_CANDIDATES 2048
#define ANN_MAX_CONNECTION_ID 0xFFFFFF

/* Each has threads of its own, so that a long batch never holds up a short errand. */
typedef enum AnnLane {
    ANN_LANE_BATCHES,
    ANN_LANE_ERRANDS, /* passes on what it cannot answer */
    ANN_N_LANES,
} AnnLane;

typedef struct AnnSlot {
    alignas(64) atomic_uint state;
    alignas(64) AnnSearchRequest request;
    uint32_t lifetime_ms; /* of the persistent kernel; 0 sends the query to the batches' lane */
    uint32_t was_refused; /* passed on because the device took no errands just then */
    AnnStatus status;     /* a backend repeats a failed search on the socket to learn why */
    AnnSearchResult result;
    AnnCandidate candidates[ANN_SLOT_CANDIDATES];
    alignas(64) float query[ANN_MAX_DIMS];
} AnnSlot;

typedef struct AnnLaneState {
    /* How long an answer is worth polling for, which depends on the device. */
    uint32_t backend_spin_ns;
    alignas(64) atomic_uint doorbell;
    atomic_uint n_polling;
    atomic_uint n_sleeping;
    /* A bit for each slot that may be submitted. The state word has the last say. */
    alignas(64) _Atomic uint64_t waiting[ANN_N_SLOTS / 64];
} AnnLaneState;

typedef struct AnnSlots {
    AnnLaneState lanes[ANN_N_LANES];
    AnnSlot slots[ANN_N_SLOTS];
} AnnSlots;

static inline AnnLane ann_slot_lane(const AnnSlot *slot)
{
    return slot->lifetime_ms > 0 ? ANN_LANE_ERRANDS : ANN_LANE_BATCHES;
}

/* For backends. Claiming gives NULL when all slots are busy. */
AnnSlot *ann_slot_claim(AnnSlots *slots, uint32_t owner);
void ann_slot_submit(AnnSlots *slots, AnnSlot *slot, uint32_t owner);
bool ann_slot_is_done(const AnnSlot *slot);
/* Returns when the slot is done, a signal arrives or the time is up. */
void ann_slot_sleep(AnnSlot *slot, int64_t timeout_ns);
/* Does nothing unless the slot is this owner's. */
void ann_slot_release(AnnSlot *slot, uint32_t owner);

/* For the engine. Takes a 1/n_servers share of the submitted slots; taken holds ANN_N_SLOTS. */
uint32_t ann_slots_take(AnnSlots *slots, AnnLane which, uint32_t n_servers, AnnSlot **taken);
/* Returns once there may be work. At most one thread at a time polls before it sleeps. */
void ann_slots_await(AnnSlots *slots, AnnLane which, int64_t poll_ns);
void ann_slot_finish(AnnSlot *slot);
/* Submits a running slot again, to the batches' lane. */
void ann_slot_pass_on(AnnSlots *slots, AnnSlot *slot);

#endif
