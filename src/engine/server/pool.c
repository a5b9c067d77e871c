#include "engine/server/pool.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/gpu.h"
#include "protocol/clock.h"

#define MB ((size_t)1 << 20)

/* Automatic limits. The rest is for scratch, and on the host for PostgreSQL. */
#define GPU_SHARE 0.8
#define HOST_SHARE 0.4

/* The supervisor's checks take this lock from the start. */
static AnnPool gpu_pool = {.queue_lock = PTHREAD_MUTEX_INITIALIZER};
static AnnPool host_pool = {.queue_lock = PTHREAD_MUTEX_INITIALIZER};

/* A container's limit, where that is lower than the machine's memory. */
static size_t host_memory_bytes(const AnnDevice *cpu)
{
    FILE *file = fopen("/sys/fs/cgroup/memory.max", "re");
    char text[32] = "";

    if (file) {
        if (!fgets(text, sizeof(text), file))
            text[0] = '\0';
        (void)fclose(file);
    }

    size_t limit = strtoull(text, nullptr, 10);

    return limit > 0 ? ANN_MIN(limit, cpu->memory_bytes) : cpu->memory_bytes;
}

/* A pool starts with one queue, so that borrowing may wait but never fails. */
static bool open_pool(AnnPool *pool, const AnnDevice *device, uint32_t limit_mb,
                      double automatic_bytes, AnnError *error)
{
    if (!(pool->idle_queues[0] = device->queue_open(device, error)))
        return false;
    pool->n_idle_queues = pool->n_queues = 1;
    pool->device = device;
    pool->limit_bytes = limit_mb ? limit_mb * MB : (size_t)automatic_bytes;
    pthread_cond_init(&pool->queue_returned, nullptr);
    return true;
}

AnnStatus ann_pools_open(const AnnEngineStart *start, AnnError *error)
{
    const AnnEngineSettings *settings = &start->settings;
    const AnnDevice *cpu = ann_cpu_open(ann_cpu_best_simd());
    AnnError gpu_error = {};

    if (!open_pool(&host_pool, cpu, settings->host_limit_mb,
                   HOST_SHARE * (double)host_memory_bytes(cpu), error))
        return error->status;
    if (settings->device == ANN_DEVICE_CPU || start->gpu_is_broken)
        return ANN_OK;

    const AnnDevice *gpu = ann_gpu_open(start->cuda_library, &gpu_error);

    if (gpu && open_pool(&gpu_pool, gpu, settings->gpu_limit_mb,
                         GPU_SHARE * (double)gpu->memory_bytes, &gpu_error))
        return ANN_OK;
    if (settings->device == ANN_DEVICE_GPU)
        return ann_fail(error, ANN_NO_DEVICE, "%s", gpu_error.message);
    (void)fprintf(stderr, "ann-engine: no GPU, so using the CPU: %s\n", gpu_error.message);
    return ANN_OK;
}

AnnPool *ann_pool_primary(void)
{
    return gpu_pool.device ? &gpu_pool : &host_pool;
}

AnnPool *ann_pool_host(void)
{
    return &host_pool;
}

bool ann_pool_try_charge(AnnPool *pool, size_t bytes)
{
    size_t used = atomic_load(&pool->used_bytes);

    while (bytes <= pool->limit_bytes - used)
        if (atomic_compare_exchange_weak(&pool->used_bytes, &used, used + bytes))
            return true;
    return false;
}

void ann_pool_refund(AnnPool *pool, size_t bytes)
{
    atomic_fetch_sub(&pool->used_bytes, bytes);
}

AnnStatus ann_pool_refuse(const AnnPool *pool, size_t bytes, AnnError *error)
{
    return ann_fail(error, ANN_NO_MEMORY, "%zu MB more would exceed %s, which allows %zu MB",
                    ANN_DIV_CEIL(bytes, MB),
                    pool->device->is_gpu ? "ann.gpu_memory_limit" : "ann.host_memory_limit",
                    pool->limit_bytes / MB);
}

static AnnQueue *borrow(AnnPool *pool, bool is_short)
{
    AnnError ignored = {};
    AnnQueue *queue = nullptr;

    pthread_mutex_lock(&pool->queue_lock);
    if (pool->n_idle_queues == 0 && pool->n_queues < ANN_POOL_QUEUES)
        queue = pool->device->queue_open(pool->device, &ignored);
    if (queue) {
        pool->n_queues++;
    } else {
        while (pool->n_idle_queues == 0)
            pthread_cond_wait(&pool->queue_returned, &pool->queue_lock);
        queue = pool->idle_queues[--pool->n_idle_queues];
    }
    if (is_short)
        pool->loans[pool->n_loans++] = (AnnLoan){queue, ann_clock_ns()};
    pthread_mutex_unlock(&pool->queue_lock);
    return queue;
}

AnnQueue *ann_pool_borrow_queue(AnnPool *pool)
{
    return borrow(pool, true);
}

AnnQueue *ann_pool_borrow_queue_for_long(AnnPool *pool)
{
    return borrow(pool, false);
}

int64_t ann_pools_longest_wait_ns(void)
{
    int64_t now_ns = ann_clock_ns();
    int64_t oldest_ns = now_ns;

    pthread_mutex_lock(&gpu_pool.queue_lock);
    for (uint32_t i = 0; i < gpu_pool.n_loans; i++)
        oldest_ns = ANN_MIN(oldest_ns, gpu_pool.loans[i].since_ns);
    pthread_mutex_unlock(&gpu_pool.queue_lock);
    return now_ns - oldest_ns;
}

AnnStatus ann_pool_return_queue(AnnPool *pool, AnnQueue *queue, AnnError *error)
{
    pool->device->finish(queue);

    AnnStatus status = ann_queue_collect(queue, error);

    pthread_mutex_lock(&pool->queue_lock);
    for (uint32_t i = 0; i < pool->n_loans; i++)
        if (pool->loans[i].queue == queue)
            pool->loans[i] = pool->loans[--pool->n_loans];
    pool->idle_queues[pool->n_idle_queues++] = queue;
    pthread_cond_signal(&pool->queue_returned);
    pthread_mutex_unlock(&pool->queue_lock);
    return status;
}

void ann_pool_release(AnnPool *pool, void *block)
{
    AnnQueue *queue = ann_pool_borrow_queue(pool);
    AnnError ignored = {};

    pool->device->release(queue, block);
    ann_pool_return_queue(pool, queue, &ignored);
}

AnnStatus ann_queue_collect(AnnQueue *queue, AnnError *error)
{
    if (queue->error.status == ANN_DEVICE_FAULT) {
        (void)fprintf(stderr, "ann-engine: device fault: %s\n", queue->error.message);
        _exit(ANN_ENGINE_EXIT_DEVICE_FAULT);
    }
    if (queue->error.status != ANN_OK) {
        ann_fail(error, queue->error.status, "%s", queue->error.message);
        queue->error.status = ANN_OK;
    }
    return error->status;
}
