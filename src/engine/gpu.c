#include "engine/gpu.h"

#include <dlfcn.h>

const AnnDevice *ann_gpu_open(const char *library_path, AnnError *error)
{
    /* It stays open until the process ends. */
    static void *library;

    library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);

    AnnCudaOpen *open_cuda =
        library ? (AnnCudaOpen *)dlsym(library, ANN_CUDA_OPEN_SYMBOL) : nullptr;

    if (!open_cuda) {
        ann_fail(error, ANN_NO_DEVICE, "%s", dlerror());
        return nullptr;
    }
    return open_cuda(error);
}
