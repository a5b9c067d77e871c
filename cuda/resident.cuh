/* What the resident kernel and the host share. src/engine/graph/README.md explains the scheme. */
#ifndef ANN_CUDA_RESIDENT_CUH
#define ANN_CUDA_RESIDENT_CUH

#include "walk.cuh"

/* Block 0 is the porter, with a thread for each other block. Those are the workers. */
constexpr uint32_t ANN_MAX_WORKERS = ANN_WALK_THREADS;

/* One errand, in host memory. It has the number of its team's first member. */
struct alignas(128) AnnDesk {
    AnnWalkJob job;
    alignas(64) uint32_t done[ANN_MAX_TEAM];
    alignas(64) AnnHit hits[ANN_MAX_BEAM];
    alignas(128) float query[ANN_MAX_DIMS];
};

/* In host memory, and zero when a shift starts. */
struct AnnBoard {
    uint32_t orders[ANN_MAX_WORKERS];
    alignas(128) uint32_t stop;
    alignas(128) uint32_t ready[ANN_MAX_WORKERS];
};

/* An order is never zero, and never the one before it. */
static inline uint32_t ann_order(uint32_t serial, uint32_t desk, uint32_t rank)
{
    return serial << 16 | desk * ANN_MAX_TEAM | rank;
}

constexpr uint32_t ANN_LAST_SERIAL = UINT16_MAX;

/* In device memory, and zero when a shift starts. */
struct AnnRelay {
    alignas(128) uint64_t word; /* the order, with a bit above it for the stop */
};

struct AnnShift {
    AnnBoard *board;
    AnnDesk *desks;
    AnnRelay *relays;
    AnnOutbox *outboxes; /* zero too */
    uint32_t n_workers;
};

/* How many workers the card can hold at once. */
cudaError_t ann_shift_measure(uint32_t n_multiprocessors, uint32_t *n_workers);
cudaError_t ann_shift_launch(AnnShift shift, cudaStream_t stream);

#endif
