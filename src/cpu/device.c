/* The CPU device's table, queues and memory. Every operation is complete when it returns. */
#include <cblas.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/cpu.h"

#define ALIGNMENT 256
#define HUGE_PAGE_BYTES ((size_t)2 << 20)

typedef struct CpuDevice {
    AnnDevice base;
    AnnKernels kernels;
} CpuDevice;

static const AnnKernels *const LEVELS[] = {
    [ANN_SIMD_PLAIN] = &ann_kernels_plain,
#ifdef __x86_64__
    [ANN_SIMD_AVX2] = &ann_kernels_avx2,
    [ANN_SIMD_AVX512] = &ann_kernels_avx512,
#endif
};

#define N_LEVELS (sizeof(LEVELS) / sizeof(LEVELS[0]))

static CpuDevice devices[N_LEVELS];

const AnnKernels *ann_cpu_kernels(const AnnQueue *queue)
{
    return &((const CpuDevice *)queue->device)->kernels;
}

static AnnQueue *queue_open(const AnnDevice *device, AnnError *error)
{
    AnnQueue *queue = calloc(1, sizeof(*queue));

    if (queue)
        queue->device = device;
    else
        ann_fail(error, ANN_NO_MEMORY, "out of memory for a queue");
    return queue;
}

static void queue_close(AnnQueue *queue)
{
    free(queue);
}

static AnnStatus finish(AnnQueue *queue)
{
    return queue->error.status;
}

static void *alloc(AnnQueue *queue, size_t bytes)
{
    bool large = bytes >= 4 * HUGE_PAGE_BYTES;
    void *block = nullptr;

    if (queue->error.status)
        return nullptr;
    /* A kernel that overcommits would grant more than it has, and kill the process later. */
    if (bytes > queue->device->memory_bytes ||
        posix_memalign(&block, large ? HUGE_PAGE_BYTES : ALIGNMENT, ANN_MAX(bytes, 1))) {
        ann_fail(&queue->error, ANN_NO_MEMORY, "out of memory for %zu bytes", bytes);
        /* cppcheck-suppress memleak ; nothing was allocated */
        return nullptr;
    }
    if (large)
        madvise(block, bytes, MADV_HUGEPAGE);
    return block;
}

static void release(AnnQueue *, void *block)
{
    free(block);
}

static void copy(AnnQueue *queue, void *to, const void *from, size_t bytes)
{
    if (!queue->error.status && bytes > 0)
        memcpy(to, from, bytes);
}

static void *resize(AnnQueue *queue, void *block, size_t kept_bytes, size_t bytes)
{
    void *moved = alloc(queue, bytes);

    if (moved) {
        copy(queue, moved, block, ANN_MIN(kept_bytes, bytes));
        free(block);
    }
    return moved;
}

static void zero(AnnQueue *queue, void *block, size_t bytes)
{
    if (!queue->error.status && bytes > 0)
        memset(block, 0, bytes);
}

static AnnStatus download(AnnQueue *queue, void *to, const void *from, size_t bytes)
{
    copy(queue, to, from, bytes);
    return queue->error.status;
}

/* All host memory is equally near. */
static void pin(AnnQueue *, void *, size_t)
{
}

static void unpin(AnnQueue *, void *)
{
}

size_t ann_cpu_threads(void)
{
    return (size_t)omp_get_max_threads();
}

size_t ann_cpu_query_share(size_t n_queries, size_t most)
{
    size_t n_threads = n_queries < ANN_CPU_PARALLEL_QUERIES ? 1 : ann_cpu_threads();
    size_t count = ANN_MAX(n_queries, 1);
    size_t n_turns = ANN_DIV_CEIL(count, n_threads * most);

    return ANN_DIV_CEIL(count, n_threads * n_turns);
}

AnnStatus ann_cpu_run(AnnQueue *queue, AnnLoop loop)
{
    size_t n_threads = loop.serial || loop.n_tasks <= 1 ? 1 : ann_cpu_threads();
    size_t stride = ANN_ROUND_UP(loop.scratch_bytes, ALIGNMENT);
    char *scratch = alloc(queue, n_threads * stride);

    if (!scratch)
        return queue->error.status;
    if (n_threads == 1) {
        for (size_t task = 0; task < loop.n_tasks; task++)
            loop.run(loop.job, task, scratch);
    } else {
#pragma omp parallel for schedule(dynamic) num_threads(n_threads)
        for (size_t task = 0; task < loop.n_tasks; task++)
            loop.run(loop.job, task, scratch + (size_t)omp_get_thread_num() * stride);
    }
    free(scratch);
    return ANN_OK;
}

static const AnnDevice OPERATIONS = {
    .queue_open = queue_open,
    .queue_close = queue_close,
    .finish = finish,
    .alloc = alloc,
    .resize = resize,
    .release = release,
    .zero = zero,
    .upload = copy,
    .download = download,
    .pin = pin,
    .unpin = unpin,
    .combine = ann_cpu_combine,
    .norms = ann_cpu_norms,
    .products = ann_cpu_products,
    .gram = ann_cpu_gram,
    .assign = ann_cpu_assign,
    .average = ann_cpu_average,
    .flat_pack = ann_cpu_flat_pack,
    .flat_search = ann_cpu_flat_search,
    .pq_encode = ann_cpu_pq_encode,
    .pq_search = ann_cpu_pq_search,
    .pair = ann_cpu_pair,
    .invert = ann_cpu_invert,
    .prune = ann_cpu_prune,
    .join = ann_cpu_join,
    .graph_search = ann_cpu_graph_search,
    .post = ann_cpu_post,
    .collect = ann_cpu_collect,
};

static void set_up_devices(void)
{
    /* Products run inside our own parallel loops, where more threads would only collide. */
    openblas_set_num_threads(1);
    for (size_t level = 0; level < N_LEVELS; level++) {
        AnnDevice *device = &devices[level].base;

        *device = OPERATIONS;
        (void)snprintf(device->name, sizeof(device->name), "CPU (%s)", LEVELS[level]->name);
        device->memory_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
        devices[level].kernels = *LEVELS[level];
    }
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx512vbmi"))
        devices[ANN_SIMD_AVX512].kernels.scan_bytes = nullptr;
#endif
}

AnnSimd ann_cpu_best_simd(void)
{
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA has F16C, which not every compiler can ask about. */
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        return ANN_SIMD_AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return ANN_SIMD_AVX2;
#endif
    return ANN_SIMD_PLAIN;
}

const AnnDevice *ann_cpu_open(AnnSimd simd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, set_up_devices);
    return &devices[simd].base;
}
