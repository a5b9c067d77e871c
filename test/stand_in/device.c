/*
 * Takes the place of ann-cuda.so: a second CPU device that calls itself a GPU, and that fails or
 * hangs when a test puts a file in the data directory.
 */
#include <unistd.h>

#include "device/device.h"

AnnCudaOpen ann_cuda_open;

static AnnDevice cpu;

/* Whichever operation removes a file is the one that it strikes. */
static void misbehave(AnnQueue *queue)
{
    if (unlink("gpu_hangs_once") == 0)
        for (;;)
            pause();
    if (unlink("gpu_fails_once") == 0 || access("gpu_is_broken", F_OK) == 0)
        ann_fail(&queue->error, ANN_DEVICE_FAULT, "the stand-in was told to fail");
}

static void upload(AnnQueue *queue, void *to, const void *from, size_t bytes)
{
    misbehave(queue);
    cpu.upload(queue, to, from, bytes);
}

static AnnStatus flat_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch)
{
    misbehave(queue);
    return cpu.flat_search(queue, flat, batch);
}

const AnnDevice *ann_cuda_open(AnnError *)
{
    /* This library has its own copy of the CPU device, so the engine's is unchanged. */
    AnnDevice *device = (AnnDevice *)ann_cpu_open(ann_cpu_best_simd());

    cpu = *device;
    device->is_gpu = true;
    device->upload = upload;
    device->flat_search = flat_search;
    return device;
}
