/* The resident kernel, which runs errands for one shift. */
#include <cuda/atomic>

#include "resident.cuh"

/* The host ends a shift long before this. If it cannot, the kernel ends by itself. */
constexpr uint64_t STOP_NS = 2'000'000'000;
constexpr uint64_t DEADLINE_NS = 2 * STOP_NS;
constexpr uint64_t STOP = 1ULL << 32;

using HostWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;
using RelayWord = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

/*
 * Only this block polls across the bus, a warp's orders at a time. The stop is read first, so an
 * order that came before it is passed on too, and no team is left a member short.
 */
static __device__ void relay_orders(const AnnShift &shift, uint64_t start_ns)
{
    __shared__ uint32_t stops;
    uint32_t worker = threadIdx.x, relayed = 0;
    auto is_stopped = [] { return *(volatile uint32_t *)&stops != 0; };

    if (worker == 0)
        stops = 0;
    __syncthreads();
    if (worker == ANN_MAX_WORKERS - 1) {
        while (!HostWord(shift.board->stop).load(cuda::memory_order_relaxed) &&
               ann_gpu_clock_ns() < start_ns + STOP_NS) {
        }
        cuda::atomic_thread_fence(cuda::memory_order_acquire, cuda::thread_scope_system);
        atomicExch(&stops, 1);
    }
    /* A warp stays together, so that a lane with an order never waits on those that still poll. */
    for (bool is_last = worker - ann_lane() >= shift.n_workers; !is_last;) {
        if ((is_last = __any_sync(ANN_ALL_LANES, is_stopped())))
            __threadfence_system();

        uint32_t order = HostWord(shift.board->orders[worker]).load(cuda::memory_order_acquire);

        if ((order != relayed || is_last) && worker < shift.n_workers)
            RelayWord(shift.relays[worker].word)
                .store(order | (is_last ? STOP : 0), cuda::memory_order_release);
        relayed = order;
    }
}

/* Returns 0 at the end of the shift. */
static __device__ uint32_t await_order(AnnRelay *relay, uint32_t last, uint64_t deadline_ns)
{
    __shared__ uint32_t order;

    if (threadIdx.x == 0) {
        uint64_t word;

        while ((word = RelayWord(relay->word).load(cuda::memory_order_relaxed)) == last &&
               ann_gpu_clock_ns() < deadline_ns) {
        }
        __threadfence();
        order = (uint32_t)word == last ? 0 : (uint32_t)word;
    }
    __syncthreads();
    return order;
}

static __global__ void __launch_bounds__(ANN_WALK_THREADS, 1) resident_kernel(AnnShift shift)
{
    __shared__ AnnWalkJob job;
    __shared__ uint64_t deadline_ns;
    uint32_t worker = blockIdx.x - 1;

    if (blockIdx.x == 0) {
        relay_orders(shift, ann_gpu_clock_ns());
        return;
    }
    if (threadIdx.x == 0) {
        deadline_ns = ann_gpu_clock_ns() + DEADLINE_NS;
        HostWord(shift.board->ready[worker]).store(1, cuda::memory_order_relaxed);
    }
    __syncthreads();
    for (uint32_t order = 0; (order = await_order(&shift.relays[worker], order, deadline_ns));) {
        AnnDesk *desk = &shift.desks[(order & UINT16_MAX) / ANN_MAX_TEAM];

        if (threadIdx.x < sizeof(job) / sizeof(uint32_t))
            ((uint32_t *)&job)[threadIdx.x] = __ldcv((const uint32_t *)&desk->job + threadIdx.x);
        __syncthreads();
        if (threadIdx.x == 0) {
            job.team.rank = order % ANN_MAX_TEAM;
            job.team.deadline_ns = deadline_ns;
        }
        __syncthreads();
        ann_walk<true>(job);
        __syncthreads();
        if (threadIdx.x == 0 && ann_gpu_clock_ns() <= deadline_ns) {
            /* Only the first member has written hits. */
            if (job.team.rank == 0)
                __threadfence_system();
            HostWord(desk->done[job.team.rank]).store(1, cuda::memory_order_relaxed);
        }
    }
}

cudaError_t ann_shift_measure(uint32_t n_multiprocessors, uint32_t *n_workers)
{
    int blocks = 0;
    cudaError_t result = cudaFuncSetAttribute(
        resident_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, ANN_SHARED_BYTES);

    if (result == cudaSuccess)
        result = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, resident_kernel,
                                                               ANN_WALK_THREADS, ANN_SHARED_BYTES);
    /* The porter's last warp watches for the stop. */
    *n_workers = ANN_MIN(ANN_MAX(blocks * n_multiprocessors, 1) - 1, ANN_MAX_WORKERS - ANN_WARP);
    return result;
}

cudaError_t ann_shift_launch(AnnShift shift, cudaStream_t stream)
{
    cudaLaunchConfig_t config = {
        shift.n_workers + 1, ANN_WALK_THREADS, ANN_SHARED_BYTES, stream, nullptr, 0};
    cudaError_t result =
        cudaMemsetAsync(shift.relays, 0, shift.n_workers * sizeof(AnnRelay), stream);

    if (result == cudaSuccess)
        result = cudaMemsetAsync(shift.outboxes, 0, shift.n_workers * sizeof(AnnOutbox), stream);
    return result == cudaSuccess ? cudaLaunchKernelEx(&config, resident_kernel, shift) : result;
}
