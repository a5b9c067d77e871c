#include "engine/server/built.h"

#include "engine/server/pool.h"

/* Readers share this for as long as their copy takes. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static AnnBuilt *offered;

static AnnBuilt *find(uint64_t part_id)
{
    AnnBuilt *built = offered;

    while (built && built->part_id != part_id)
        built = built->next;
    return built;
}

void ann_built_refund(size_t *charged_bytes)
{
    atomic_fetch_sub(&ann_pool_primary()->building_bytes, *charged_bytes);
    ann_pool_refund(ann_pool_primary(), *charged_bytes);
    *charged_bytes = 0;
}

void ann_built_offer(AnnBuilt *built, uint64_t part_id)
{
    pthread_rwlock_wrlock(&lock);
    built->part_id = part_id;
    built->next = offered;
    offered = built;
    pthread_rwlock_unlock(&lock);
}

void ann_built_free(AnnBuilt *built)
{
    if (built->part_id != 0) {
        AnnBuilt **link = &offered;

        pthread_rwlock_wrlock(&lock);
        while (*link != built)
            link = &(*link)->next;
        *link = built->next;
        pthread_rwlock_unlock(&lock);
    }
    if (built->segment.data)
        ann_pool_release(ann_pool_primary(), built->segment.data);
    ann_built_refund(&built->charged_bytes);
    *built = (AnnBuilt){};
}

AnnStatus ann_built_read(uint64_t part_id, uint64_t offset, void *to, size_t bytes, AnnError *error)
{
    AnnPool *pool = ann_pool_primary();
    AnnQueue *queue = ann_pool_borrow_queue(pool);

    pthread_rwlock_rdlock(&lock);

    const AnnBuilt *built = find(part_id);

    if (!built || !built->segment.data)
        ann_fail(error, ANN_GONE, "the segment has gone");
    else if (offset > built->segment.size || bytes > built->segment.size - offset)
        ann_fail(error, ANN_INVALID, "a read beyond the end of a segment");
    else
        pool->device->download(queue, to, (const char *)built->segment.data + offset, bytes);
    pthread_rwlock_unlock(&lock);
    return ann_pool_return_queue(pool, queue, error);
}

void *ann_built_take(uint64_t part_id, size_t size)
{
    void *data = nullptr;

    pthread_rwlock_wrlock(&lock);

    AnnBuilt *built = find(part_id);

    if (built && built->segment.size == size) {
        data = built->segment.data;
        built->segment.data = nullptr;
        ann_built_refund(&built->charged_bytes);
    }
    pthread_rwlock_unlock(&lock);
    return data;
}
