#include "engine/server/residency.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define N_BUCKETS 1024

/* An index in use cannot be evicted, but its searches are short, so look again for a while. */
#define EVICTION_TRIES 200
#define EVICTION_PAUSE_US 5000

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static AnnResident *buckets[N_BUCKETS];
static uint64_t use_count;

static AnnResident **find_link(const AnnIndexKey *key)
{
    AnnResident **link = &buckets[key->uid % N_BUCKETS];

    while (*link && memcmp(&(*link)->key, key, sizeof(*key)) != 0)
        link = &(*link)->next;
    return link;
}

static AnnResident *create(const AnnManifest *manifest)
{
    AnnResident *resident = calloc(1, sizeof(*resident));
    pthread_rwlockattr_t attributes;

    if (!resident)
        return nullptr;
    resident->key = manifest->index;
    (void)snprintf(resident->path, sizeof(resident->path), "%.*s", ANN_PATH_BYTES - 1,
                   manifest->path);
    pthread_mutex_init(&resident->load_lock, nullptr);

    /* Otherwise a steady stream of searches would keep new rows out for ever. */
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&resident->lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
    return resident;
}

static AnnResident *get(const AnnIndexKey *key, const AnnManifest *manifest_to_add)
{
    pthread_mutex_lock(&table_lock);

    AnnResident **link = find_link(key);

    if (!*link && manifest_to_add)
        *link = create(manifest_to_add);

    AnnResident *resident = *link;

    if (resident) {
        resident->n_users++;
        resident->last_use = ++use_count;
    }
    pthread_mutex_unlock(&table_lock);
    return resident;
}

AnnResident *ann_resident_get(const AnnIndexKey *key)
{
    return get(key, nullptr);
}

AnnResident *ann_resident_get_or_add(const AnnManifest *manifest)
{
    return get(&manifest->index, manifest);
}

void ann_resident_put(AnnResident *resident)
{
    pthread_mutex_lock(&table_lock);
    resident->n_users--;
    pthread_mutex_unlock(&table_lock);
}

void ann_resident_part_drop(AnnPool *pool, AnnResidentPart *part)
{
    if (part->part) {
        AnnQueue *queue = ann_pool_borrow_queue(pool);
        AnnError ignored = {};

        ann_part_close(queue, part->part);
        ann_pool_return_queue(pool, queue, &ignored);
    }
    ann_pool_refund(pool, part->charged_bytes);
    *part = (AnnResidentPart){};
}

void ann_resident_unload(AnnResident *resident)
{
    pthread_rwlock_wrlock(&resident->lock);

    uint32_t n_parts = resident->n_parts;

    resident->version = 0;
    resident->n_parts = 0;
    pthread_rwlock_unlock(&resident->lock);
    for (uint32_t i = 0; i < n_parts; i++)
        ann_resident_part_drop(resident->pool, &resident->parts[i]);
}

/* It has left the table and has no users. */
static void destroy(AnnResident *resident)
{
    ann_resident_unload(resident);
    pthread_rwlock_destroy(&resident->lock);
    pthread_mutex_destroy(&resident->load_lock);
    free(resident);
}

static bool evict_oldest(const AnnPool *pool)
{
    AnnResident *oldest = nullptr;

    pthread_mutex_lock(&table_lock);
    for (size_t i = 0; i < N_BUCKETS; i++)
        for (AnnResident *resident = buckets[i]; resident; resident = resident->next)
            if (resident->n_users == 0 && resident->pool == pool &&
                (!oldest || resident->last_use < oldest->last_use))
                oldest = resident;
    if (oldest)
        *find_link(&oldest->key) = oldest->next;
    pthread_mutex_unlock(&table_lock);
    if (oldest)
        destroy(oldest);
    return oldest != nullptr;
}

AnnStatus ann_residency_charge(AnnPool *pool, size_t bytes, AnnError *error)
{
    int tries = 0;

    while (!ann_pool_try_charge(pool, bytes)) {
        if (bytes + atomic_load(&pool->building_bytes) > pool->limit_bytes ||
            tries == EVICTION_TRIES)
            return ann_pool_refuse(pool, bytes, error);
        if (!evict_oldest(pool)) {
            tries++;
            usleep(EVICTION_PAUSE_US);
        }
    }
    return ANN_OK;
}

/* PostgreSQL empties a dropped relation's file at once, and removes it at a checkpoint. */
static bool is_dropped(const AnnResident *resident)
{
    struct stat status;

    return stat(resident->path, &status) != 0 || status.st_size == 0;
}

static AnnResident *unlink_dropped(size_t bucket)
{
    pthread_mutex_lock(&table_lock);

    AnnResident **link = &buckets[bucket];

    while (*link && ((*link)->n_users > 0 || !is_dropped(*link)))
        link = &(*link)->next;

    AnnResident *dropped = *link;

    if (dropped)
        *link = dropped->next;
    pthread_mutex_unlock(&table_lock);
    return dropped;
}

void ann_residency_sweep(void)
{
    AnnResident *dropped;

    for (size_t bucket = 0; bucket < N_BUCKETS; bucket++)
        while ((dropped = unlink_dropped(bucket)))
            destroy(dropped);
}
