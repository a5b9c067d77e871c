/*
 * Queues and memory. Device memory is allocated and freed in stream order, so that neither stalls
 * other queues. Only free_staging() and ann_cuda_unpin() wait for every kernel on the card.
 */
#include <stdlib.h>

#include "operations.cuh"
#include "queue.cuh"

constexpr size_t SMALLEST_BUFFER_BYTES = 64 << 10;

static bool record(AnnError *error, cudaError_t result, const char *action)
{
    if (result != cudaSuccess) {
        (void)cudaGetLastError();
        ann_fail(error, result == cudaErrorMemoryAllocation ? ANN_NO_MEMORY : ANN_DEVICE_FAULT,
                 "the GPU could not %s: %s", action, cudaGetErrorString(result));
    }
    return error->status == ANN_OK;
}

bool ann_cuda_check(AnnQueue *queue, cudaError_t result, const char *action)
{
    return record(&queue->error, result, action);
}

static void ignore(cudaError_t result)
{
    if (result != cudaSuccess)
        (void)cudaGetLastError();
}

static void free_staging(AnnBuffer *staging)
{
    if (staging->data)
        ignore(cudaFreeHost(staging->data));
    *staging = {};
}

AnnQueue *ann_cuda_queue_open(const AnnDevice *device, AnnError *error)
{
    AnnCudaQueue *queue = (AnnCudaQueue *)calloc(1, sizeof(*queue));

    if (!queue) {
        ann_fail(error, ANN_NO_MEMORY, "out of memory for a GPU queue");
        return nullptr;
    }

    cudaError_t result = cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking);

    if (result != cudaSuccess) {
        record(error, result, "open a stream");
        free(queue);
        return nullptr;
    }
    queue->base.device = device;
    return &queue->base;
}

void ann_cuda_queue_close(AnnQueue *base)
{
    AnnCudaQueue *queue = (AnnCudaQueue *)base;

    if (!queue)
        return;
    ann_cuda_release(base, queue->scratch.data);
    ann_cuda_claim(base);
    free_staging(&queue->staging);
    ann_cuda_finish(base);
    ignore(cudaStreamDestroy(queue->stream));
    free(queue);
}

/* Waits even after a failure, because earlier work may still be using the caller's memory. */
AnnStatus ann_cuda_finish(AnnQueue *queue)
{
    ann_cuda_check(queue, cudaStreamSynchronize(ann_cuda_stream(queue)), "finish its work");
    ann_cuda_unclaim(queue);
    return queue->error.status;
}

void *ann_cuda_alloc(AnnQueue *queue, size_t bytes)
{
    void *block = nullptr;

    if (ann_cuda_failed(queue))
        return nullptr;

    cudaError_t result = bytes > queue->device->memory_bytes
                             ? cudaErrorMemoryAllocation
                             : cudaMallocAsync(&block, ANN_MAX(bytes, 1), ann_cuda_stream(queue));

    if (result == cudaErrorMemoryAllocation)
        ann_fail(&queue->error, ANN_NO_MEMORY, "out of GPU memory for %zu bytes", bytes);
    return ann_cuda_check(queue, result, "allocate memory") ? block : nullptr;
}

void ann_cuda_release(AnnQueue *queue, void *block)
{
    if (block)
        ann_cuda_check(queue, cudaFreeAsync(block, ann_cuda_stream(queue)), "free memory");
}

static void copy(AnnQueue *queue, void *to, const void *from, size_t bytes, cudaMemcpyKind kind)
{
    if (ann_cuda_failed(queue) || bytes == 0)
        return;
    ann_cuda_claim(queue);
    ann_cuda_check(queue, cudaMemcpyAsync(to, from, bytes, kind, ann_cuda_stream(queue)),
                   "copy memory");
}

void *ann_cuda_resize(AnnQueue *queue, void *block, size_t kept_bytes, size_t bytes)
{
    void *resized = ann_cuda_alloc(queue, bytes);

    if (block)
        copy(queue, resized, block, ANN_MIN(kept_bytes, bytes), cudaMemcpyDeviceToDevice);
    if (ann_cuda_failed(queue)) {
        ann_cuda_release(queue, resized);
        return nullptr;
    }
    ann_cuda_release(queue, block);
    return resized;
}

void ann_cuda_zero(AnnQueue *queue, void *block, size_t bytes)
{
    if (ann_cuda_failed(queue) || bytes == 0)
        return;
    ann_cuda_claim(queue);
    ann_cuda_check(queue, cudaMemsetAsync(block, 0, bytes, ann_cuda_stream(queue)), "clear memory");
}

void ann_cuda_upload(AnnQueue *queue, void *to, const void *host_from, size_t bytes)
{
    copy(queue, to, host_from, bytes, cudaMemcpyHostToDevice);
    ann_cuda_finish(queue);
}

AnnStatus ann_cuda_download(AnnQueue *queue, void *host_to, const void *from, size_t bytes)
{
    copy(queue, host_to, from, bytes, cudaMemcpyDeviceToHost);
    return ann_cuda_finish(queue);
}

void ann_cuda_pin(AnnQueue *queue, void *host, size_t bytes)
{
    if (!ann_cuda_failed(queue) && bytes > 0)
        ignore(cudaHostRegister(host, bytes, cudaHostRegisterDefault));
}

void ann_cuda_unpin(AnnQueue *queue, void *host)
{
    cudaPointerAttributes attributes = {};

    ignore(cudaPointerGetAttributes(&attributes, host));
    if (attributes.type != cudaMemoryTypeHost)
        return;
    ann_cuda_claim(queue);
    ignore(cudaHostUnregister(host));
}

/* Doubling keeps regrowth rare as batches vary. */
static size_t grown_bytes(size_t bytes)
{
    size_t grown = SMALLEST_BUFFER_BYTES;

    while (grown < bytes && grown < ANN_SCRATCH_BYTES)
        grown *= 2;
    return ANN_MAX(grown, bytes);
}

char *ann_cuda_scratch(AnnQueue *queue, size_t bytes)
{
    AnnBuffer *scratch = &((AnnCudaQueue *)queue)->scratch;

    if (ann_cuda_failed(queue))
        return nullptr;
    if (!scratch->data || scratch->bytes < bytes) {
        ann_cuda_release(queue, scratch->data);
        scratch->bytes = grown_bytes(bytes);
        scratch->data = (char *)ann_cuda_alloc(queue, scratch->bytes);
    }
    return scratch->data;
}

char *ann_cuda_staging(AnnQueue *queue, size_t bytes)
{
    AnnBuffer *staging = &((AnnCudaQueue *)queue)->staging;

    if (ann_cuda_failed(queue))
        return nullptr;
    if (!staging->data || staging->bytes < bytes) {
        void *data = nullptr;

        ann_cuda_claim(queue);
        free_staging(staging);
        if (ann_cuda_check(queue, cudaHostAlloc(&data, grown_bytes(bytes), cudaHostAllocMapped),
                           "map host memory"))
            *staging = {(char *)data, grown_bytes(bytes)};
    }
    return staging->data;
}
