/* Memory to share with backends. A memory file is not bound by a container's small /dev/shm. */
#ifndef ANN_REGION_H
#define ANN_REGION_H

#include <stddef.h>

#include "protocol/status.h"

typedef struct AnnRegion {
    void *data; /* NULL if there is no region */
    size_t bytes;
    int descriptor;
} AnnRegion;

AnnStatus ann_region_create(AnnRegion *region, size_t bytes, AnnError *error);
void ann_region_destroy(AnnRegion *region);

#endif
