#include "engine/server/servers.h"

#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "engine/server/flights.h"
#include "engine/server/region.h"
#include "engine/server/search.h"
#include "protocol/clock.h"
#include "protocol/slots.h"

#define MAX_SERVERS 64

/* One prepares a batch while the other's runs. More would only make the batches smaller. */
#define GPU_SERVERS 2
/* The longest that one index's batch holds up another's. */
#define MAX_TURN_NS (5 * ANN_NS_PER_MS)
/* They share cores with busy backends, so there are several, in case one is kept waiting. */
#define CORES_PER_ERRAND_SERVER 4
#define MAX_ERRAND_SERVERS 4
#define GPU_POLL_NS (2 * ANN_NS_PER_MS)
#define GPU_BACKEND_SPIN_NS (500 * ANN_NS_PER_US)
/* An errand is late only when cores are short, and waking sleepers would make them shorter. */
#define ERRAND_BACKEND_SPIN_NS (3 * ANN_NS_PER_MS)
/* A flight that has taken so long is waiting for a load, and polling would not speed that up. */
#define SLOW_FLIGHT_PAUSE_US 20

typedef struct Server {
    AnnQueue *queue;
    int64_t turn_end_ns;
    AnnFlights *flights;           /* in the errands' lane */
    _Atomic int64_t busy_since_ns; /* 0 while idle */
} Server;

static AnnRegion region;
static Server servers[ANN_N_LANES * MAX_SERVERS];
static atomic_uint n_servers;
static uint32_t n_sharing; /* threads that split a lane's waiting slots */
static struct {
    _Atomic int64_t free_ns;
    _Atomic int64_t length_ns;
} turn;

/*
 * Exact batches that overlap share a GPU's bandwidth, while one of twice the size reads the rows
 * only once. So after an exact batch, servers take turns, and each takes all that has come in.
 */
static void take_turn(Server *server)
{
    for (;; sched_yield()) {
        int64_t free_ns = atomic_load(&turn.free_ns);
        int64_t now_ns = ann_clock_ns();

        server->turn_end_ns = now_ns + atomic_load(&turn.length_ns);
        if (now_ns >= free_ns &&
            atomic_compare_exchange_strong(&turn.free_ns, &free_ns, server->turn_end_ns))
            return;
    }
}

static void end_turn(const Server *server)
{
    int64_t own_end_ns = server->turn_end_ns;

    atomic_compare_exchange_strong(&turn.free_ns, &own_end_ns, 0);
}

/* A little shorter than the batch, so that the next one is prepared when the GPU comes free. */
static void size_turns(const AnnSearchResult *result)
{
    atomic_store(&turn.length_ns,
                 result->exact ? ANN_MIN(result->engine_ns * 3LL / 4, MAX_TURN_NS) : 0);
}

static bool can_share_batch(const AnnSearchRequest *a, const AnnSearchRequest *b)
{
    AnnSearchRequest other = *b;

    other.version = a->version;
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): equal bits are what is meant */
    return memcmp(a, &other, sizeof(other)) == 0;
}

static void answer(const Server *server, AnnSlot **slots, uint32_t n_slots)
{
    AnnQueue *queue = server->queue;
    const float *queries[ANN_N_SLOTS];
    AnnSearchResult *results[ANN_N_SLOTS];
    AnnCandidate *candidates[ANN_N_SLOTS];
    AnnSearchBatch batch = {slots[0]->request, n_slots,    queries,
                            results,           candidates, .mask = nullptr};
    AnnResident *resident = ann_resident_get(&batch.request.index);
    AnnError error;

    error.status = resident ? ANN_OK : ANN_STALE;
    queue->stands_in = true;
    batch.request.capacity = ANN_SLOT_CANDIDATES;
    for (uint32_t i = 0; i < n_slots; i++) {
        queries[i] = slots[i]->query;
        queue->stands_in &= slots[i]->was_refused != 0;
        results[i] = &slots[i]->result;
        candidates[i] = slots[i]->candidates;
        batch.request.version = ANN_MAX(batch.request.version, slots[i]->request.version);
    }
    if (resident) {
        ann_search(queue, resident, &batch, &error);
        ann_resident_put(resident);
    }
    if (error.status == ANN_OK)
        size_turns(results[0]);
    end_turn(server);
    for (uint32_t i = 0; i < n_slots; i++) {
        slots[i]->status = error.status;
        ann_slot_finish(slots[i]);
    }
}

/* Moves the slots that can run with the first to the front, and counts them. */
static uint32_t gather_batch(AnnSlot **slots, uint32_t n_slots)
{
    uint32_t n_batch = 1;

    for (uint32_t i = 1; i < n_slots; i++) {
        AnnSlot *slot = slots[i];

        if (can_share_batch(&slots[0]->request, &slot->request)) {
            slots[i] = slots[n_batch];
            slots[n_batch++] = slot;
        }
    }
    return n_batch;
}

static void *serve_batches(void *argument)
{
    Server *server = argument;
    bool is_gpu = server->queue->device->is_gpu;
    AnnSlot *taken[ANN_N_SLOTS];

    for (;;) {
        if (is_gpu)
            take_turn(server);

        uint32_t n_taken = ann_slots_take(region.data, ANN_LANE_BATCHES, n_sharing, taken);

        if (n_taken == 0) {
            end_turn(server);
            ann_slots_await(region.data, ANN_LANE_BATCHES, is_gpu ? GPU_POLL_NS : 0);
            continue;
        }
        atomic_store_explicit(&server->busy_since_ns, ann_clock_ns(), memory_order_relaxed);
        for (uint32_t first = 0, n_batch; first < n_taken; first += n_batch) {
            n_batch = gather_batch(taken + first, n_taken - first);
            answer(server, taken + first, n_batch);
        }
        atomic_store_explicit(&server->busy_since_ns, 0, memory_order_relaxed);
    }
    return nullptr;
}

/* While errands are out, it polls for their answers and for more queries alike. */
static void *serve_errands(void *argument)
{
    Server *server = argument;
    bool is_gpu = server->queue->device->is_gpu;
    AnnSlot *taken[ANN_N_SLOTS];

    for (;;) {
        uint32_t n_taken = ann_slots_take(region.data, ANN_LANE_ERRANDS, n_sharing, taken);

        for (uint32_t i = 0; i < n_taken; i++)
            ann_flights_add(server->flights, taken[i]);

        int64_t since_ns = ann_flights_advance(server->flights);

        atomic_store_explicit(&server->busy_since_ns, since_ns, memory_order_relaxed);
        if (since_ns == 0)
            ann_slots_await(region.data, ANN_LANE_ERRANDS, is_gpu ? GPU_POLL_NS : 0);
        else if (!is_gpu || ann_clock_ns() - since_ns > GPU_POLL_NS)
            usleep(SLOW_FLIGHT_PAUSE_US);
        else
            sched_yield();
    }
    return nullptr;
}

static AnnStatus start_server(const AnnDevice *device, AnnLane lane, AnnError *error)
{
    Server *server = &servers[n_servers];
    pthread_t thread;

    if (!(server->queue = device->queue_open(device, error)))
        return error->status;
    if (lane == ANN_LANE_ERRANDS &&
        !(server->flights = ann_flights_open(region.data, server->queue)))
        return ann_fail(error, ANN_NO_MEMORY, "out of host memory");
    if (pthread_create(&thread, nullptr, server->flights ? serve_errands : serve_batches, server) !=
        0)
        return ann_fail(error, ANN_NO_MEMORY, "could not start a thread");
    n_servers++;
    return ANN_OK;
}

static uint32_t count_cores(void)
{
    cpu_set_t cores;

    return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? (uint32_t)CPU_COUNT(&cores) : 1;
}

AnnStatus ann_servers_start(AnnError *error)
{
    const AnnDevice *device = ann_pool_primary()->device;
    uint32_t n_cores = ANN_MIN(count_cores(), MAX_SERVERS);
    uint32_t counts[ANN_N_LANES] = {
        [ANN_LANE_BATCHES] = device->is_gpu ? GPU_SERVERS : n_cores,
        [ANN_LANE_ERRANDS] =
            device->is_gpu
                ? ANN_MIN(ANN_DIV_CEIL(n_cores, CORES_PER_ERRAND_SERVER), MAX_ERRAND_SERVERS)
                : n_cores};

    if (ann_region_create(&region, sizeof(AnnSlots), error) != ANN_OK)
        return error->status;
    if (device->is_gpu) {
        AnnLaneState *lanes = ((AnnSlots *)region.data)->lanes;

        lanes[ANN_LANE_BATCHES].backend_spin_ns = GPU_BACKEND_SPIN_NS;
        lanes[ANN_LANE_ERRANDS].backend_spin_ns = ERRAND_BACKEND_SPIN_NS;
    }
    /* A GPU is best fed all that waits; CPU threads split it. Neither waits for more. */
    n_sharing = device->is_gpu ? 1 : n_cores;
    for (AnnLane lane = 0; lane < ANN_N_LANES; lane++)
        for (uint32_t i = 0; i < counts[lane]; i++)
            if (start_server(device, lane, error) != ANN_OK)
                return error->status;
    return ANN_OK;
}

int ann_servers_descriptor(void)
{
    return region.descriptor;
}

void ann_servers_forget(uint32_t connection_id)
{
    AnnSlots *slots = region.data;

    for (uint32_t i = 0; i < ANN_N_SLOTS; i++)
        ann_slot_release(&slots->slots[i], connection_id);
}

int64_t ann_servers_longest_wait_ns(void)
{
    int64_t now_ns = ann_clock_ns();
    int64_t longest_ns = 0;

    for (uint32_t i = 0; i < n_servers; i++) {
        int64_t since_ns = atomic_load_explicit(&servers[i].busy_since_ns, memory_order_relaxed);

        if (since_ns > 0)
            longest_ns = ANN_MAX(longest_ns, now_ns - since_ns);
    }
    return longest_ns;
}
