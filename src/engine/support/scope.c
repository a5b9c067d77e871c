#include "engine/support/scope.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "device/formulas.h"

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define PAGE_BYTES 4096
#define LARGE_BYTES (16 * HUGE_PAGE_BYTES)

typedef struct AnnScopeBlock {
    struct AnnScopeBlock *next;
    void *device;
    bool is_pinned;
    max_align_t host[];
} AnnScopeBlock;

void *ann_host_resize(AnnQueue *queue, void *block, size_t bytes)
{
    if (queue->error.status)
        return nullptr;

    void *moved = realloc(block, ANN_MAX(bytes, 1));

    if (!moved)
        ann_fail(&queue->error, ANN_NO_MEMORY, "out of host memory for %zu bytes", bytes);
    return moved;
}

/* Touching a large array for the first time otherwise takes longer than downloading it. */
static void ask_for_huge_pages(char *block, size_t bytes)
{
    size_t skipped = -(uintptr_t)block % HUGE_PAGE_BYTES;

    if (bytes >= LARGE_BYTES)
        madvise(block + skipped, bytes - skipped, MADV_HUGEPAGE);
}

void *ann_scope_host(AnnScope *scope, size_t bytes)
{
    AnnScopeBlock *block = ann_host_resize(scope->queue, nullptr, sizeof(AnnScopeBlock) + bytes);

    if (!block)
        return nullptr;
    ask_for_huge_pages((char *)block, bytes);
    block->next = scope->blocks;
    block->device = nullptr;
    block->is_pinned = false;
    scope->blocks = block;
    return block->host;
}

void *ann_scope_pinned(AnnScope *scope, size_t bytes)
{
    char *host = ann_scope_host(scope, bytes);

    if (!host || bytes < LARGE_BYTES)
        return host;
    /* Pinning would fault the pages in one by one. */
#pragma omp parallel for
    for (size_t at = 0; at < bytes; at += PAGE_BYTES)
        host[at] = 0;
    scope->queue->device->pin(scope->queue, host, bytes);
    scope->blocks->is_pinned = true;
    return host;
}

void *ann_scope_device(AnnScope *scope, size_t bytes)
{
    if (!ann_scope_host(scope, 0))
        return nullptr;
    scope->blocks->device = scope->queue->device->alloc(scope->queue, ANN_MAX(bytes, 1));
    return scope->blocks->device;
}

void *ann_scope_upload(AnnScope *scope, const void *host_from, size_t bytes)
{
    void *to = ann_scope_device(scope, bytes);

    scope->queue->device->upload(scope->queue, to, host_from, bytes);
    return scope->queue->error.status ? nullptr : to;
}

void *ann_scope_download(AnnScope *scope, const void *from, size_t bytes)
{
    void *to = ann_scope_host(scope, bytes);

    return scope->queue->device->download(scope->queue, to, from, bytes) ? nullptr : to;
}

AnnFlat ann_scope_pack(AnnScope *scope, const float *rows, uint32_t dims, uint32_t n_rows,
                       AnnEncoding encoding)
{
    AnnFlat flat = {.dims = dims, .n_rows = n_rows, .encoding = encoding};

    flat.codes = ann_scope_device(scope, (size_t)n_rows * ann_flat_row_bytes(&flat));
    flat.terms = ann_scope_device(scope, n_rows * sizeof(AnnFlatTerms));
    scope->queue->device->flat_pack(scope->queue, &flat, 0, rows, n_rows);
    return flat;
}

void ann_scope_close(AnnScope *scope)
{
    while (scope->blocks) {
        AnnScopeBlock *block = scope->blocks;

        scope->blocks = block->next;
        if (block->device)
            scope->queue->device->release(scope->queue, block->device);
        if (block->is_pinned)
            scope->queue->device->unpin(scope->queue, block->host);
        free(block);
    }
}

AnnStatus ann_poll(AnnQueue *queue, const atomic_bool *cancelled)
{
    if (cancelled && atomic_load(cancelled))
        ann_fail(&queue->error, ANN_CANCELLED, "the build was cancelled");
    return queue->error.status;
}
