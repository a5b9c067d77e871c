/*
 * The host's side of the resident kernel. Posting and collecting only touch memory. A thread of its
 * own, the warden, makes every CUDA call: it starts a shift, orders its stop, and waits for its
 * end.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "operations.cuh"
#include "protocol/clock.h"
#include "resident.cuh"

/* The longest that any CUDA call which waits for the whole card can be held up. */
constexpr int64_t SHIFT_NS = 50 * ANN_NS_PER_MS;
/* Queues' work comes in bursts, so after each piece errands are refused for this long. */
constexpr int64_t HOLD_OFF_NS = 500 * ANN_NS_PER_US;
/* How long to go without the kernel after it could not be set up. */
constexpr int64_t RETRY_NS = 10 * ANN_NS_PER_S;
/* After an errand found every worker busy, no teams are formed for this long. */
constexpr int64_t CROWDED_NS = 300 * ANN_NS_PER_US;
/* A member that reads less in a step would spend longer on telling the others. */
constexpr size_t MEMBER_BYTES = 12 << 10;

struct Ticket {
    uint64_t shift_number;
    uint32_t k;
    AnnTeam team;
};

static struct {
    pthread_mutex_t lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    pthread_cond_t changed;
    bool has_warden;
    bool is_leaving;
    uint32_t n_multiprocessors;
    cudaStream_t stream;
    AnnShift shift;

    uint32_t n_claims;         /* queues with work on the card */
    uint32_t n_foreign_claims; /* of which these do not stand in for errands */
    int64_t refusing_until_ns;
    int64_t wanted_until_ns;
    int64_t crowded_until_ns;

    bool is_open; /* a shift takes orders */
    uint64_t n_started;
    uint64_t n_ended;
    uint32_t serial;
    uint32_t n_errands;
    bool is_busy[ANN_MAX_WORKERS];
    Ticket tickets[ANN_MAX_WORKERS];
} resident;

struct Locked {
    Locked()
    {
        pthread_mutex_lock(&resident.lock);
    }
    ~Locked()
    {
        pthread_mutex_unlock(&resident.lock);
    }
};

static void wake_warden()
{
    if (resident.has_warden)
        pthread_cond_broadcast(&resident.changed);
}

static void close_shift()
{
    if (!resident.is_open)
        return;
    resident.is_open = false;
    __atomic_store_n(&resident.shift.board->stop, 1, __ATOMIC_RELEASE);
    wake_warden();
}

void ann_cuda_claim(AnnQueue *base)
{
    AnnCudaQueue *queue = (AnnCudaQueue *)base;

    if (queue->claim != ANN_CLAIM_NONE)
        return;

    Locked locked;

    queue->claim = base->stands_in ? ANN_CLAIM_STAND_IN : ANN_CLAIM_FOREIGN;
    resident.n_claims++;
    resident.n_foreign_claims += queue->claim == ANN_CLAIM_FOREIGN;
    /* It takes another errand to bring the kernel back. */
    resident.wanted_until_ns = 0;
    close_shift();
}

void ann_cuda_unclaim(AnnQueue *base)
{
    AnnCudaQueue *queue = (AnnCudaQueue *)base;

    if (queue->claim == ANN_CLAIM_NONE)
        return;

    Locked locked;

    if (queue->claim == ANN_CLAIM_FOREIGN) {
        resident.n_foreign_claims--;
        resident.refusing_until_ns =
            ANN_MAX(resident.refusing_until_ns, ann_clock_ns() + HOLD_OFF_NS);
    }
    queue->claim = ANN_CLAIM_NONE;
    if (--resident.n_claims == 0 && resident.wanted_until_ns > 0)
        wake_warden();
}

template <typename T> static cudaError_t allocate_once(T **block, size_t count, bool on_host)
{
    if (*block)
        return cudaSuccess;
    return on_host ? cudaHostAlloc(block, count * sizeof(T), cudaHostAllocMapped)
                   : cudaMalloc(block, count * sizeof(T));
}

/* Picks up where an earlier attempt failed. What it makes lasts as long as the process. */
static bool set_up(AnnShift *shift)
{
    return (resident.stream ||
            !cudaStreamCreateWithFlags(&resident.stream, cudaStreamNonBlocking)) &&
           (shift->board || !ann_shift_measure(resident.n_multiprocessors, &shift->n_workers)) &&
           shift->n_workers > 0 && !allocate_once(&shift->board, 1, true) &&
           !allocate_once(&shift->desks, shift->n_workers, true) &&
           !allocate_once(&shift->relays, shift->n_workers, false) &&
           !allocate_once(&shift->outboxes, shift->n_workers, false);
}

/* The lock is let go for the call, which must never keep a claim from ordering the stop. */
template <typename Call> static bool call_unlocked(Call call)
{
    pthread_mutex_unlock(&resident.lock);

    bool succeeded = call();

    (void)cudaGetLastError();
    pthread_mutex_lock(&resident.lock);
    if (!succeeded) {
        /* Queues take over, and report the fault if there is one. */
        resident.refusing_until_ns = ann_clock_ns() + RETRY_NS;
        resident.wanted_until_ns = 0;
    }
    return succeeded;
}

static void await_stop(int64_t end_ns)
{
    for (int64_t until_ns;
         resident.is_open &&
         (until_ns = ANN_MIN(end_ns, resident.wanted_until_ns)) > ann_clock_ns();) {
        struct timespec until = {until_ns / ANN_NS_PER_S, until_ns % ANN_NS_PER_S};

        pthread_cond_timedwait(&resident.changed, &resident.lock, &until);
    }
}

static void run_shift()
{
    memset(resident.shift.board, 0, sizeof(AnnBoard));
    resident.serial = 0;
    resident.n_started++;
    resident.is_open = true;
    if (call_unlocked([] { return !ann_shift_launch(resident.shift, resident.stream); }))
        await_stop(ann_clock_ns() + SHIFT_NS);
    close_shift();
    call_unlocked([] { return !cudaStreamSynchronize(resident.stream); });
    __atomic_store_n(&resident.n_ended, resident.n_started, __ATOMIC_RELEASE);
    wake_warden();
}

static void *keep_watch(void *)
{
    Locked locked;

    while (!resident.is_leaving) {
        if (resident.n_claims > 0 || resident.wanted_until_ns <= ann_clock_ns())
            pthread_cond_wait(&resident.changed, &resident.lock);
        else if (!resident.shift.outboxes)
            call_unlocked([] { return set_up(&resident.shift); });
        else
            run_shift();
    }
    return nullptr;
}

static pthread_t warden;

/* The CUDA runtime must not be taken down under the warden. */
static void dismiss_warden()
{
    {
        Locked locked;

        resident.is_leaving = true;
        close_shift();
        wake_warden();
    }
    pthread_join(warden, nullptr);
}

static bool start_warden(const AnnQueue *queue)
{
    pthread_condattr_t attributes;

    if (resident.has_warden)
        return true;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&resident.changed, &attributes);
    pthread_condattr_destroy(&attributes);
    resident.n_multiprocessors = ann_cuda_device(queue)->n_multiprocessors;
    resident.has_warden = pthread_create(&warden, nullptr, keep_watch, nullptr) == 0;
    if (resident.has_warden)
        (void)atexit(dismiss_warden);
    return resident.has_warden;
}

/* A lone query gets many blocks, and each query on a busy card gets one. */
static uint32_t choose_team_size(const AnnErrand *errand)
{
    const AnnGraph &graph = errand->graph;
    size_t step_rows = graph.degree > 0 ? errand->walk.width * graph.degree
                                        : ANN_MIN(graph.flat.n_rows, ANN_STEP_ROWS);
    /* Codes shorter than halves take as long to multiply. */
    size_t step_bytes = step_rows * ANN_MAX(ann_flat_row_bytes(&graph.flat), 2 * graph.flat.dims);
    uint32_t size = ANN_MAX_TEAM;

    while (size > 1 && (size * MEMBER_BYTES > step_bytes ||
                        size * (resident.n_errands + 1) > resident.n_multiprocessors))
        size /= 2;
    return size;
}

/* Low numbers first, which are spread over the multiprocessors. Has no size if all are busy. */
static AnnTeam gather_team(uint32_t wanted)
{
    AnnTeam team = {};
    uint32_t count = 0;

    for (uint32_t worker = 0; worker < resident.shift.n_workers && count < wanted; worker++)
        if (!resident.is_busy[worker] &&
            __atomic_load_n(&resident.shift.board->ready[worker], __ATOMIC_ACQUIRE))
            team.members[count++] = worker;
    team.size = count > 0 ? 1U << (31 - __builtin_clz(count)) : 0;
    return team;
}

static Ticket *send_errand(const AnnErrand *errand, AnnTeam team)
{
    uint32_t number = team.members[0];
    AnnDesk *desk = &resident.shift.desks[number];

    team.first_tag = ++resident.serial << 16;
    team.outboxes = resident.shift.outboxes;
    desk->job = ann_walk_job(&errand->graph, &errand->walk, &errand->batch);
    desk->job.avoided = errand->walk.avoided ? errand->walk.avoided[0] : ANN_NO_ROW;
    desk->job.query = desk->query;
    desk->job.hits = desk->hits;
    desk->job.team = team;
    memset(desk->done, 0, sizeof(desk->done));
    memcpy(desk->query, errand->batch.queries, errand->graph.flat.dims * sizeof(float));
    for (uint32_t rank = 0; rank < team.size; rank++) {
        resident.is_busy[team.members[rank]] = true;
        __atomic_store_n(&resident.shift.board->orders[team.members[rank]],
                         ann_order(resident.serial, number, rank), __ATOMIC_RELEASE);
    }
    resident.n_errands++;
    resident.tickets[number] = {resident.n_started, errand->batch.k, team};
    if (resident.serial == ANN_LAST_SERIAL)
        close_shift();
    return &resident.tickets[number];
}

AnnProgress ann_cuda_post(AnnQueue *queue, const AnnErrand *errand, void **ticket)
{
    int64_t now_ns = ann_clock_ns();
    Locked locked;

    if (resident.n_foreign_claims > 0 || now_ns < resident.refusing_until_ns ||
        !start_warden(queue))
        return ANN_PROGRESS_REFUSED;

    bool was_wanted = resident.wanted_until_ns > now_ns;

    resident.wanted_until_ns = now_ns + ANN_MAX(errand->lifetime_ms, 1) * ANN_NS_PER_MS;
    if (!was_wanted)
        wake_warden();

    uint32_t size = now_ns < resident.crowded_until_ns ? 1 : choose_team_size(errand);
    AnnTeam team = resident.is_open ? gather_team(size) : AnnTeam{};

    if (team.size == 0) {
        if (resident.is_open && resident.n_errands >= resident.shift.n_workers / ANN_MAX_TEAM)
            resident.crowded_until_ns = now_ns + CROWDED_NS;
        return ANN_PROGRESS_LATER;
    }
    *ticket = send_errand(errand, team);
    return ANN_PROGRESS_MADE;
}

/* Every member must be done, or one might still be reading the outbox of another that moved on. */
AnnProgress ann_cuda_collect(AnnQueue *, void *opaque, AnnHit *hits)
{
    const Ticket *ticket = (const Ticket *)opaque;
    const AnnDesk *desk = &resident.shift.desks[ticket->team.members[0]];
    bool has_ended = __atomic_load_n(&resident.n_ended, __ATOMIC_ACQUIRE) >= ticket->shift_number;
    bool is_done = true;

    for (uint32_t rank = 0; rank < ticket->team.size && is_done; rank++)
        is_done = __atomic_load_n(&desk->done[rank], __ATOMIC_ACQUIRE);
    if (!is_done && !has_ended)
        return ANN_PROGRESS_LATER;
    if (is_done)
        memcpy(hits, desk->hits, ticket->k * sizeof(AnnHit));

    Locked locked;

    for (uint32_t rank = 0; rank < ticket->team.size; rank++)
        resident.is_busy[ticket->team.members[rank]] = false;
    resident.n_errands--;
    return is_done ? ANN_PROGRESS_MADE : ANN_PROGRESS_REFUSED;
}
