/* The one owner of streams, scratch and allocations, and the one way to launch a kernel. */
#ifndef ANN_CUDA_QUEUE_CUH
#define ANN_CUDA_QUEUE_CUH

#include <cuda_runtime.h>

#include "device/device.h"

/* Operations split their work to stay within this, unless a single query needs more. */
constexpr size_t ANN_SCRATCH_BYTES = size_t{256} << 20;

/* The most dynamic shared memory that a kernel asks for. Every supported card has this much. */
constexpr uint32_t ANN_SHARED_BYTES = 96 << 10;

struct AnnCudaDevice {
    AnnDevice base;
    uint32_t n_multiprocessors;
    bool overlaps_launches;
};

struct AnnBuffer {
    char *data;
    size_t bytes;
};

enum AnnClaim {
    ANN_CLAIM_NONE,
    ANN_CLAIM_FOREIGN,
    ANN_CLAIM_STAND_IN,
};

struct AnnCudaQueue {
    AnnQueue base;
    cudaStream_t stream;
    AnnBuffer scratch;
    AnnBuffer staging;
    AnnClaim claim;
};

/* Lays arrays out one after another. With a null base it only measures them. */
struct AnnArena {
    char *base;
    size_t bytes;
};

struct AnnGrid {
    dim3 blocks;
    uint32_t threads;
    uint32_t shared_bytes = 0;
};

/* Records a failure in the queue. Returns whether the queue is still free of failures. */
bool ann_cuda_check(AnnQueue *queue, cudaError_t result, const char *action);

/* Device memory that holds its contents until the queue's next operation. NULL on failure. */
char *ann_cuda_scratch(AnnQueue *queue, size_t bytes);

/* Host memory that kernels can read and write. Its user finishes the queue before returning. */
char *ann_cuda_staging(AnnQueue *queue, size_t bytes);

/*
 * Parks the resident kernel, which holds the whole card, until the queue is next finished. It does
 * not wait. It must come before every launch, copy, and call that waits for the card.
 */
void ann_cuda_claim(AnnQueue *queue);
void ann_cuda_unclaim(AnnQueue *queue);

static inline bool ann_cuda_failed(const AnnQueue *queue)
{
    return queue->error.status != ANN_OK;
}

static inline const AnnCudaDevice *ann_cuda_device(const AnnQueue *queue)
{
    return (const AnnCudaDevice *)queue->device;
}

static inline cudaStream_t ann_cuda_stream(const AnnQueue *queue)
{
    return ((const AnnCudaQueue *)queue)->stream;
}

template <typename T> static inline T *ann_arena_take(AnnArena *arena, size_t count)
{
    T *array = arena->base ? (T *)(arena->base + arena->bytes) : nullptr;

    arena->bytes += ANN_ROUND_UP(count * sizeof(T), 256);
    return array;
}

template <typename... Parameters, typename... Arguments>
static void ann_launch_kernel(AnnQueue *queue, bool early, void (*kernel)(Parameters...),
                              AnnGrid grid, Arguments... arguments)
{
    cudaLaunchAttribute overlap = {};
    cudaLaunchConfig_t config = {grid.blocks,       grid.threads,
                                 grid.shared_bytes, ann_cuda_stream(queue),
                                 &overlap,          early ? 1U : 0U};

    if (ann_cuda_failed(queue) || grid.blocks.x == 0 || grid.blocks.y == 0)
        return;
    ann_cuda_claim(queue);
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    /* The limit belongs to the kernel, not the launch, so every thread sets the same one. */
    if (grid.shared_bytes > (32 << 10))
        ann_cuda_check(queue,
                       cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            ANN_SHARED_BYTES),
                       "reserve shared memory");
    ann_cuda_check(queue, cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

/* Does nothing if the queue has failed or the grid is empty. */
template <typename Kernel, typename... Arguments>
static void ann_launch(AnnQueue *queue, Kernel kernel, AnnGrid grid, Arguments... arguments)
{
    ann_launch_kernel(queue, false, kernel, grid, arguments...);
}

/*
 * Lets the kernel start before the previous one ends, which hides the gap between launches. The
 * kernel must begin with ann_await_previous_kernel().
 */
template <typename Kernel, typename... Arguments>
static void ann_launch_early(AnnQueue *queue, Kernel kernel, AnnGrid grid, Arguments... arguments)
{
    ann_launch_kernel(queue, ann_cuda_device(queue)->overlaps_launches, kernel, grid, arguments...);
}

static inline __device__ void ann_await_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
}

#endif
