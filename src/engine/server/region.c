#include "engine/server/region.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

AnnStatus ann_region_create(AnnRegion *region, size_t bytes, AnnError *error)
{
    /* glibc has a wrapper only from 2.27 on. */
    int descriptor = (int)syscall(SYS_memfd_create, "ann", 0);
    void *data = descriptor >= 0 && ftruncate(descriptor, (off_t)bytes) == 0
                     ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
                     : MAP_FAILED;

    if (data == MAP_FAILED) {
        ann_fail(error, ANN_NO_MEMORY, "could not make %zu bytes of shared memory: %m", bytes);
        if (descriptor >= 0)
            close(descriptor);
        return error->status;
    }
    *region = (AnnRegion){data, bytes, descriptor};
    return ANN_OK;
}

void ann_region_destroy(AnnRegion *region)
{
    if (region->data) {
        munmap(region->data, region->bytes);
        close(region->descriptor);
    }
    *region = (AnnRegion){};
}
