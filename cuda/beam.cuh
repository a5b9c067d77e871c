/* A walk's two sets, in shared memory: the rows that it has seen, and the best of them in order. */
#ifndef ANN_CUDA_BEAM_CUH
#define ANN_CUDA_BEAM_CUH

#include "candidate.cuh"
#include "device/device.h"

constexpr uint32_t ANN_WALK_THREADS = 512;
constexpr uint32_t ANN_OWN_STEP_ROWS = ANN_STEP_ROWS / ANN_WALK_THREADS;

/* Open addressing. It forgets everything when it gets crowded, which costs only repeated work. */
struct AnnSeen {
    uint32_t *slots;
    uint32_t n_slots; /* a multiple of 4, with room for more than a step's rows */
    uint32_t count;
    bool has_forgotten;
};

static inline __device__ void ann_seen_clear(AnnSeen *seen)
{
    for (uint32_t i = threadIdx.x; i < seen->n_slots / 4; i += ANN_WALK_THREADS)
        ((uint4 *)seen->slots)[i] = {ANN_NO_ROW, ANN_NO_ROW, ANN_NO_ROW, ANN_NO_ROW};
    seen->count = 0;
    __syncthreads();
}

static inline __device__ void ann_seen_make_room(AnnSeen *seen, uint32_t n_more)
{
    if (seen->count + n_more > seen->n_slots / 4 * 3) {
        ann_seen_clear(seen);
        seen->has_forgotten = true;
    }
}

/* Returns whether the row is new. */
static inline __device__ bool ann_seen_add(const AnnSeen &seen, uint32_t row)
{
    for (uint32_t slot = __umulhi(row * 0x9E3779B1U, seen.n_slots);;) {
        uint32_t before = atomicCAS(&seen.slots[slot], ANN_NO_ROW, row);

        if (before == ANN_NO_ROW || before == row)
            return before == ANN_NO_ROW;
        slot = slot + 1 < seen.n_slots ? slot + 1 : 0;
    }
}

/* A place is a candidate whose id is twice its row, plus this once a step has taken it. */
constexpr uint64_t ANN_TAKEN = 1;

struct AnnBeam {
    uint64_t *places;
    uint32_t count;
    uint32_t capacity;
    uint32_t limit; /* the highest key that it grows for */
};

static inline __device__ uint32_t ann_place_row(uint64_t place)
{
    return ann_candidate_id(place) / 2;
}

static inline __device__ uint32_t ann_count_below(const uint64_t *sorted, uint32_t n,
                                                  uint64_t value)
{
    uint32_t count = 0;

    for (uint32_t left = n + 1; left > 1; left -= left / 2)
        count += sorted[count + left / 2 - 1] < value ? left / 2 : 0;
    return count;
}

static inline __device__ bool ann_beam_wants(const AnnBeam &beam, uint64_t place, bool may_have_it)
{
    if ((beam.count == beam.capacity || ann_candidate_key(place) > beam.limit) &&
        place >= beam.places[beam.count - 1])
        return false;
    if (!may_have_it)
        return true;

    uint32_t position = ann_count_below(beam.places, beam.count, place);

    return position == beam.count || (beam.places[position] & ~ANN_TAKEN) != place;
}

/* Each warp puts runs of 32 in order. The last is padded, so searches can ignore its end. */
static inline __device__ void ann_sort_runs(uint64_t *found, uint32_t n)
{
    for (uint32_t first = ann_warp() * ANN_WARP; first < n; first += ANN_WALK_THREADS) {
        uint64_t *run = found + first;
        uint32_t length = min(n - first, ANN_WARP), rank = 0;
        uint64_t own = ann_lane() < length ? run[ann_lane()] : UINT64_MAX;

#pragma unroll 8
        for (uint32_t other = 0; other < length; other++)
            rank += run[other] < own;
        __syncwarp();
        run[ann_lane() < length ? rank : ann_lane()] = own;
    }
    __syncthreads();
}

/* The searches in different runs do not depend on each other, so they overlap. */
static inline __device__ uint32_t ann_rank_in_runs(const uint64_t *found, uint32_t n,
                                                   uint64_t value)
{
    uint32_t rank = 0;

#pragma unroll 4
    for (const uint64_t *run = found; run < found + n; run += ANN_WARP) {
        uint32_t below = 0;

#pragma unroll
        for (uint32_t step = ANN_WARP / 2; step > 0; step /= 2)
            below += run[below + step - 1] < value ? step : 0;
        rank += below + (run[below] < value);
    }
    return rank;
}

/*
 * Adds n new places. Each place, new or old, goes straight to where its two ranks put it. Old ones
 * only move up, so they go a block's worth at a time from the top. `positions` has room for n.
 */
static inline __device__ void ann_beam_merge(AnnBeam *beam, uint64_t *found, uint32_t *positions,
                                             uint32_t n)
{
    ann_sort_runs(found, n);
    /* From the other end of the block, where threads have no old place to move. */
    for (uint32_t i = ANN_WALK_THREADS - 1 - threadIdx.x; i < n; i += ANN_WALK_THREADS)
        positions[i] = ann_rank_in_runs(found, n, found[i]) +
                       ann_count_below(beam->places, beam->count, found[i]);
    for (uint32_t end = beam->count; end > 0; end -= min(end, ANN_WALK_THREADS)) {
        uint32_t i = end - min(end, ANN_WALK_THREADS) + threadIdx.x;
        uint64_t place = i < end ? beam->places[i] : 0;
        uint32_t position = i < end ? i + ann_rank_in_runs(found, n, place) : UINT32_MAX;

        __syncthreads();
        if (position < beam->capacity)
            beam->places[position] = place;
    }
    for (uint32_t i = ANN_WALK_THREADS - 1 - threadIdx.x; i < n; i += ANN_WALK_THREADS)
        if (positions[i] < beam->capacity)
            beam->places[positions[i]] = found[i];
    beam->count = min(beam->count + n, beam->capacity);
}

/* One warp takes the lowest places that are not yet taken, and returns how many. */
static inline __device__ uint32_t ann_beam_take(const AnnBeam &beam, uint32_t *rows, uint32_t most)
{
    uint32_t count = 0;

    for (uint32_t i = ann_lane(); i - ann_lane() < beam.count && count < most; i += ANN_WARP) {
        uint64_t place = i < beam.count ? beam.places[i] : ANN_TAKEN;
        uint32_t fresh = __ballot_sync(ANN_ALL_LANES, !(place & ANN_TAKEN));
        uint32_t number = count + __popc(fresh & ((1U << ann_lane()) - 1));

        if (!(place & ANN_TAKEN) && number < most) {
            rows[number] = ann_place_row(place);
            beam.places[i] = place | ANN_TAKEN;
        }
        count += __popc(fresh);
    }
    return min(count, most);
}

#endif
