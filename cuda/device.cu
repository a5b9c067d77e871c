/* Finds the GPU and fills in its table. CUDA_VISIBLE_DEVICES chooses among several cards. */
#include <pthread.h>
#include <stdio.h>

#include "operations.cuh"
#include "queue.cuh"

static AnnCudaDevice gpu;
static AnnError open_error;

/* Its attributes show whether this library has code for the card, and which code was picked. */
static __global__ void empty_kernel()
{
}

static void fill_operations(AnnDevice *device)
{
    device->queue_open = ann_cuda_queue_open;
    device->queue_close = ann_cuda_queue_close;
    device->finish = ann_cuda_finish;
    device->alloc = ann_cuda_alloc;
    device->resize = ann_cuda_resize;
    device->release = ann_cuda_release;
    device->zero = ann_cuda_zero;
    device->upload = ann_cuda_upload;
    device->download = ann_cuda_download;
    device->pin = ann_cuda_pin;
    device->unpin = ann_cuda_unpin;
    device->combine = ann_cuda_combine;
    device->norms = ann_cuda_norms;
    device->products = ann_cuda_products;
    device->gram = ann_cuda_gram;
    device->assign = ann_cuda_assign;
    device->average = ann_cuda_average;
    device->flat_pack = ann_cuda_flat_pack;
    device->flat_search = ann_cuda_flat_search;
    device->pq_encode = ann_cuda_pq_encode;
    device->pq_search = ann_cuda_pq_search;
    device->pair = ann_cuda_pair;
    device->invert = ann_cuda_invert;
    device->prune = ann_cuda_prune;
    device->join = ann_cuda_join;
    device->graph_search = ann_cuda_graph_search;
    device->post = ann_cuda_post;
    device->collect = ann_cuda_collect;
}

static bool usable(cudaError_t result)
{
    if (result != cudaSuccess)
        ann_fail(&open_error, ANN_NO_DEVICE, "no usable GPU: %s", cudaGetErrorString(result));
    return result == cudaSuccess;
}

static void open_gpu()
{
    cudaDeviceProp card;
    cudaFuncAttributes code;

    if (!usable(cudaGetDeviceProperties(&card, 0)))
        return;
    if (card.major < 8 || !card.memoryPoolsSupported) {
        ann_fail(&open_error, ANN_NO_DEVICE,
                 "%s is not usable: ann needs compute capability 8.0 and memory pools", card.name);
        return;
    }
    if (!usable(cudaSetDevice(0)) || !usable(cudaFuncGetAttributes(&code, empty_kernel)))
        return;

    (void)snprintf(gpu.base.name, sizeof(gpu.base.name), "%.95s", card.name);
    gpu.base.is_gpu = true;
    gpu.base.memory_bytes = card.totalGlobalMem;
    gpu.n_multiprocessors = card.multiProcessorCount;
    gpu.overlaps_launches = code.ptxVersion >= 90;
    fill_operations(&gpu.base);
}

extern "C" __attribute__((visibility("default"))) const AnnDevice *ann_cuda_open(AnnError *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, open_gpu);
    if (open_error.status == ANN_OK)
        return &gpu.base;
    ann_fail(error, ANN_NO_DEVICE, "%s", open_error.message);
    return nullptr;
}
