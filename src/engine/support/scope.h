/*
 * Temporary memory that is released when the enclosing block is left. A failure stays in the
 * queue and makes every later request NULL, so one check serves a run of them.
 */
#ifndef ANN_SCOPE_H
#define ANN_SCOPE_H

#include <stdatomic.h>

#include "device/device.h"

/* From here on, a host loop that misses the cache for each row is worth sharing out. */
#define ANN_PARALLEL_ROWS 8192

typedef struct AnnScope {
    AnnQueue *queue;
    struct AnnScopeBlock *blocks;
} AnnScope;

#define ANN_SCOPED [[gnu::cleanup(ann_scope_close)]]

void *ann_scope_host(AnnScope *scope, size_t bytes);
/* Host memory that is copied to and from the device several times. */
void *ann_scope_pinned(AnnScope *scope, size_t bytes);
void *ann_scope_device(AnnScope *scope, size_t bytes);
/* Copies in the other kind of memory. */
void *ann_scope_upload(AnnScope *scope, const void *host_from, size_t bytes);
void *ann_scope_download(AnnScope *scope, const void *from, size_t bytes);
AnnFlat ann_scope_pack(AnnScope *scope, const float *rows, uint32_t dims, uint32_t n_rows,
                       AnnEncoding encoding);
void ann_scope_close(AnnScope *scope);

/* realloc() that reports through the queue. On failure the old block stays valid. */
void *ann_host_resize(AnnQueue *queue, void *block, size_t bytes);

/* The queue's status, after failing it if the flag is set. The flag may be NULL. */
AnnStatus ann_poll(AnnQueue *queue, const atomic_bool *cancelled);

/* Multiplications that take under a second. */
static inline size_t ann_work_per_poll(const AnnQueue *queue)
{
    return (size_t)1 << (queue->device->is_gpu ? 41 : 36);
}

static inline AnnRows ann_rows(const float *data, size_t stride, const uint32_t *index)
{
    return (AnnRows){.data = (float *)data, .stride = stride, .index = index};
}

static inline void ann_copy_rows(AnnQueue *queue, AnnRows to, AnnRows from, size_t n_rows,
                                 uint32_t width)
{
    queue->device->combine(queue, to, from, 1, ann_rows(nullptr, 0, nullptr), 0, n_rows, width);
}

#endif
