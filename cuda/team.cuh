/*
 * How the blocks that share one walk tell each other what they found. Each writes to its outbox and
 * reads all the others. Every word carries the round's tag, so it needs no fence and no flag, and a
 * round costs one trip through the second-level cache.
 */
#ifndef ANN_CUDA_TEAM_CUH
#define ANN_CUDA_TEAM_CUH

#include "beam.cuh"

constexpr uint32_t ANN_MAX_TEAM = ANN_WALK_THREADS / ANN_WARP; /* a warp reads each outbox */

/* Two halves are enough: nobody starts a round before all have written the one before. */
struct AnnOutbox {
    ulonglong2 letters[2][ANN_STEP_ROWS + ANN_WARP];
};

struct AnnTeam {
    uint32_t size; /* a power of two */
    uint32_t first_tag;
    uint16_t members[ANN_MAX_TEAM]; /* their outboxes */
    uint32_t rank;
    AnnOutbox *outboxes;
    uint64_t deadline_ns; /* after which nobody waits, and the walk's result is void */
};

static inline __device__ uint64_t ann_gpu_clock_ns()
{
    uint64_t now;

    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Letters go a warp's worth at a time, and the last of those has at least one that is blank. */
static inline __device__ void ann_team_write(const AnnTeam &team, uint32_t tag,
                                             const uint64_t *found, uint32_t n)
{
    ulonglong2 *letters = team.outboxes[team.members[team.rank]].letters[tag % 2];

    for (uint32_t i = threadIdx.x; i < ANN_ROUND_UP(n + 1, ANN_WARP); i += ANN_WALK_THREADS) {
        uint64_t place = i < n ? found[i] : UINT64_MAX;

        asm volatile("st.relaxed.gpu.v2.u64 [%0], {%1, %2};"
                     :
                     : "l"(letters + i), "l"(ann_candidate(tag, ann_candidate_key(place))),
                       "l"(ann_candidate(tag, ann_candidate_id(place)))
                     : "memory");
    }
}

static inline __device__ uint64_t ann_team_await(const AnnTeam &team, const ulonglong2 *letter,
                                                 uint32_t tag)
{
    for (uint32_t tries = 1;; tries++) {
        uint64_t key, id;

        asm volatile("ld.relaxed.gpu.v2.u64 {%0, %1}, [%2];"
                     : "=l"(key), "=l"(id)
                     : "l"(letter)
                     : "memory");
        if (ann_candidate_key(key) == tag && ann_candidate_key(id) == tag)
            return ann_candidate((uint32_t)key, (uint32_t)id);
        if (tries % 64 == 0 && ann_gpu_clock_ns() > team.deadline_ns)
            return UINT64_MAX;
    }
}

/* Appends the other members' places to found, which has `room` left, and counts them. */
static inline __device__ void ann_team_read(const AnnTeam &team, uint32_t tag, uint64_t *found,
                                            uint32_t room, uint32_t *count)
{
    if (ann_warp() >= team.size || ann_warp() == team.rank)
        return;

    const ulonglong2 *letter =
        team.outboxes[team.members[ann_warp()]].letters[tag % 2] + ann_lane();

    for (bool is_last = false; !is_last; letter += ANN_WARP) {
        uint64_t place = ann_team_await(team, letter, tag);

        is_last = __any_sync(ANN_ALL_LANES, place == UINT64_MAX);
        if (place != UINT64_MAX) {
            uint32_t position = atomicAdd(count, 1);

            if (position < room)
                found[position] = place;
        }
    }
}

#endif
