/* Runs cases, and frees what they allocate. */
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "suite.h"

Rig tested;
Rig reference;
Tally tally;
const char *case_filter = "*";

typedef struct Owned {
    struct Owned *next;
    Rig rig; /* empty for host memory */
    void *block;
} Owned;

static char case_name[160];
static bool case_failed;
static Owned *owned;

bool fail(const char *format, ...)
{
    if (!case_failed) {
        va_list arguments;

        printf("  FAILED %s: ", case_name);
        va_start(arguments, format);
        vprintf(format, arguments);
        va_end(arguments);
        printf("\n");
    }
    case_failed = true;
    return false;
}

[[noreturn]] static void give_up(const char *reason)
{
    printf("  FAILED %s: %s\n", case_name, reason);
    printf("%u passed, %u failed, %u skipped\n", tally.passed, tally.failed + 1, tally.skipped);
    exit(1);
}

static void *own(Rig rig, void *block)
{
    Owned *entry = malloc(sizeof(*entry));

    if (!block || !entry)
        give_up(rig.queue ? rig.queue->error.message : "out of memory");
    *entry = (Owned){owned, rig, block};
    owned = entry;
    return block;
}

static void release_owned(void)
{
    while (owned) {
        Owned *entry = owned;

        if (entry->rig.device)
            entry->rig.device->release(entry->rig.queue, entry->block);
        else
            free(entry->block);
        owned = entry->next;
        free(entry);
    }
}

void *host_array(size_t count, size_t size)
{
    return own((Rig){}, calloc(ANN_MAX(count, 1), size));
}

void *to_device(Rig rig, const void *host, size_t count, size_t size)
{
    if (!host)
        return nullptr;

    void *block = own(rig, rig.device->alloc(rig.queue, count * size));

    rig.device->upload(rig.queue, block, host, count * size);
    return block;
}

void *device_array(Rig rig, size_t count, size_t size)
{
    return to_device(rig, memset(host_array(count, size), POISON_BYTE, count * size), count, size);
}

void *to_host(Rig rig, const void *block, size_t count, size_t size)
{
    void *host = host_array(count, size);

    if (rig.device->download(rig.queue, host, block, count * size) != ANN_OK)
        give_up(rig.queue->error.message);
    return host;
}

static void open_rig(Rig *rig)
{
    AnnError error = {};

    rig->queue = rig->device->queue_open(rig->device, &error);
    if (!rig->queue)
        give_up(error.message);
}

static void close_rig(Rig *rig)
{
    if (rig->device->finish(rig->queue) != ANN_OK)
        fail("%s", rig->queue->error.message);
    rig->device->queue_close(rig->queue);
    rig->queue = nullptr;
}

void run_case(const char *family, const char *name, void (*body)(const void *), const void *input)
{
    (void)snprintf(case_name, sizeof(case_name), "%s: %s", family, name);
    if (fnmatch(case_filter, case_name, FNM_EXTMATCH) != 0)
        return;
    case_failed = false;
    seed_random(case_name);
    open_rig(&tested);
    open_rig(&reference);
    body(input);
    release_owned();
    close_rig(&tested);
    close_rig(&reference);
    if (case_failed)
        tally.failed++;
    else
        tally.passed++;
}
