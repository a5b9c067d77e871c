#include "engine/server/report.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "engine/server/residency.h"

void ann_report_device(const AnnEngineStart *start, AnnDeviceStatus *status)
{
    AnnPool *pool = ann_pool_primary();

    *status = (AnnDeviceStatus){.used_bytes = atomic_load(&pool->used_bytes),
                                .limit_bytes = pool->limit_bytes,
                                .is_gpu = pool->device->is_gpu,
                                .gpu_is_broken = start->gpu_is_broken,
                                .engine_pid = (uint32_t)getpid(),
                                .restarts = start->restarts};
    (void)snprintf(status->name, sizeof(status->name), "%s", pool->device->name);
}

static void describe(const AnnResident *resident, AnnIndexStatus *status, char *text)
{
    const char *start = text;

    status->is_resident = resident->version > 0;
    status->on_gpu = status->is_resident && resident->pool->device->is_gpu;
    status->searches = atomic_load(&resident->n_searches);
    *text++ = '[';
    for (uint32_t i = 0; i < resident->n_parts; i++) {
        if (!resident->parts[i].part)
            continue;
        status->bytes += ann_part_device_bytes(resident->parts[i].part);
        if (text > start + 1)
            *text++ = ',';
        ann_part_describe(resident->parts[i].part, text, ANN_PART_REPORT_BYTES - 4);
        text += strlen(text);
    }
    memcpy(text, "]", 2);
}

void ann_report_index(const AnnIndexKey *key, AnnIndexStatus *status)
{
    AnnResident *resident = ann_resident_get(key);

    *status = (AnnIndexStatus){};
    if (!resident)
        return;
    pthread_rwlock_rdlock(&resident->lock);
    describe(resident, status, (char *)(status + 1));
    pthread_rwlock_unlock(&resident->lock);
    ann_resident_put(resident);
}
