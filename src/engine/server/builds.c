#include "engine/server/builds.h"

#include <stdlib.h>
#include <string.h>

#include "engine/server/residency.h"
#include "protocol/clock.h"

/* A build leaves half of the device to searches and other builds. */
#define BUILD_SHARE 2
#define MAX_SEGMENT_ENTRIES ((size_t)1 << 27)

typedef struct TidList {
    AnnTid *tids;
    size_t count;
    size_t capacity;
} TidList;

struct AnnBuild {
    uint64_t id;
    AnnBuild *next;
    uint32_t n_users;

    pthread_mutex_t lock;
    AnnBuildInput input;
    TidList tids[ANN_ROW_BLANK + 1];
    size_t capacity_rows;
    size_t expected_rows;
    size_t charged_bytes;

    /* Shared by uploads, which take it under the lock and then run side by side without that. */
    pthread_rwlock_t uploads;
};

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static AnnBuild *builds;
static uint64_t last_id;

AnnBuild *ann_build_create(AnnPartKind kind, AnnMetric metric, const AnnBuildOptions *options,
                           size_t expected_rows, AnnError *error)
{
    AnnBuild *build = calloc(1, sizeof(*build));

    if (!build) {
        ann_fail(error, ANN_NO_MEMORY, "out of host memory");
        return nullptr;
    }
    build->input = (AnnBuildInput){.kind = kind, .metric = metric, .options = *options};
    build->n_users = 1;
    build->expected_rows = expected_rows;
    pthread_mutex_init(&build->lock, nullptr);
    pthread_rwlock_init(&build->uploads, nullptr);
    pthread_mutex_lock(&list_lock);
    /* The clock keeps a later engine from reusing the id. */
    build->id = last_id = ANN_MAX(last_id + 1, (uint64_t)ann_clock_ns());
    build->next = builds;
    builds = build;
    pthread_mutex_unlock(&list_lock);
    return build;
}

static AnnBuild **find_link(uint64_t id)
{
    AnnBuild **link = &builds;

    while (*link && (*link)->id != id)
        link = &(*link)->next;
    return link;
}

AnnBuild *ann_build_find(uint64_t id, AnnError *error)
{
    pthread_mutex_lock(&list_lock);

    AnnBuild *build = *find_link(id);

    if (build)
        build->n_users++;
    else
        ann_fail(error, ANN_GONE, "the build has ended");
    pthread_mutex_unlock(&list_lock);
    return build;
}

void ann_build_put(AnnBuild *build)
{
    pthread_mutex_lock(&list_lock);

    bool is_last = --build->n_users == 0;

    if (is_last)
        *find_link(build->id) = build->next;
    pthread_mutex_unlock(&list_lock);
    if (!is_last)
        return;
    if (build->input.rows)
        ann_pool_release(ann_pool_primary(), build->input.rows);
    ann_built_refund(&build->charged_bytes);
    for (int row_class = 0; row_class <= ANN_ROW_BLANK; row_class++)
        free(build->tids[row_class].tids);
    pthread_mutex_destroy(&build->lock);
    pthread_rwlock_destroy(&build->uploads);
    free(build);
}

uint64_t ann_build_id(const AnnBuild *build)
{
    return build->id;
}

static bool append_tids(TidList *list, const AnnTid *tids, size_t count)
{
    if (count == 0)
        return true;
    if (list->count + count > list->capacity) {
        size_t capacity = 2 * (list->count + count);
        AnnTid *grown = realloc(list->tids, capacity * sizeof(AnnTid));

        if (!grown)
            return false;
        list->tids = grown;
        list->capacity = capacity;
    }
    memcpy(list->tids + list->count, tids, count * sizeof(AnnTid));
    list->count += count;
    return true;
}

static size_t count_entries(const AnnBuild *build)
{
    return build->tids[ANN_ROW_RANKED].count + build->tids[ANN_ROW_WILD].count +
           build->tids[ANN_ROW_BLANK].count;
}

static void await_uploads(AnnBuild *build)
{
    pthread_rwlock_wrlock(&build->uploads);
    pthread_rwlock_unlock(&build->uploads);
}

static AnnStatus seal(AnnBuild *build, const atomic_bool *cancelled, AnnBuilt *built,
                      AnnError *error)
{
    AnnPool *pool = ann_pool_primary();
    AnnBuildInput *input = &build->input;
    TidList *all = &build->tids[ANN_ROW_RANKED];

    if (count_entries(build) == 0)
        return ANN_OK;
    input->n_ranked = (uint32_t)all->count;
    input->n_wild = (uint32_t)build->tids[ANN_ROW_WILD].count;
    input->n_blank = (uint32_t)build->tids[ANN_ROW_BLANK].count;
    if (!append_tids(all, build->tids[ANN_ROW_WILD].tids, input->n_wild) ||
        !append_tids(all, build->tids[ANN_ROW_BLANK].tids, input->n_blank))
        return ann_fail(error, ANN_NO_MEMORY, "out of host memory");
    input->tids = all->tids;
    input->cancelled = cancelled;
    build->expected_rows -= ANN_MIN(build->expected_rows, input->n_ranked);
    await_uploads(build);

    AnnQueue *queue = ann_pool_borrow_queue_for_long(pool);

    ann_segment_build(queue, input, &built->segment);
    if (input->rows)
        pool->device->release(queue, input->rows);
    input->rows = nullptr;
    build->capacity_rows = 0;
    for (int row_class = 0; row_class <= ANN_ROW_BLANK; row_class++)
        build->tids[row_class].count = 0;

    /* The segment takes over as much of the rows' charge as it needs. */
    built->charged_bytes = ANN_MIN(built->segment.size, build->charged_bytes);
    build->charged_bytes -= built->charged_bytes;
    ann_built_refund(&build->charged_bytes);
    return ann_pool_return_queue(pool, queue, error);
}

static AnnStatus grow(AnnBuild *build, size_t capacity_rows, AnnError *error)
{
    AnnPool *pool = ann_pool_primary();
    size_t row_bytes = build->input.dims * sizeof(float);
    size_t extra_bytes =
        capacity_rows * ann_segment_build_row_bytes(&build->input) - build->charged_bytes;

    if (ann_residency_charge(pool, extra_bytes, error) != ANN_OK)
        return ANN_NO_MEMORY;
    await_uploads(build);

    AnnQueue *queue = ann_pool_borrow_queue(pool);
    float *rows = pool->device->resize(queue, build->input.rows,
                                       build->tids[ANN_ROW_RANKED].count * row_bytes,
                                       capacity_rows * row_bytes);

    if (rows) {
        build->input.rows = rows;
        build->capacity_rows = capacity_rows;
        build->charged_bytes += extra_bytes;
        atomic_fetch_add(&pool->building_bytes, extra_bytes);
    } else {
        ann_pool_refund(pool, extra_bytes);
    }
    return ann_pool_return_queue(pool, queue, error);
}

/* A good estimate saves both the copies of doubling and the room that it leaves unused. */
static bool try_to_grow(AnnBuild *build, size_t n_rows)
{
    size_t row_bytes = ann_segment_build_row_bytes(&build->input);
    size_t most_rows = ann_pool_primary()->limit_bytes / BUILD_SHARE / row_bytes;
    AnnError ignored[2] = {};

    if (n_rows > most_rows)
        return false;
    return (n_rows <= build->expected_rows &&
            grow(build, ANN_MIN(build->expected_rows, most_rows), &ignored[0]) == ANN_OK) ||
           grow(build, ANN_MIN(2 * n_rows, most_rows), &ignored[1]) == ANN_OK;
}

/* Grows the rows if the build's share and the device allow, and otherwise seals them. */
static AnnStatus make_room(AnnBuild *build, size_t n_more, const atomic_bool *cancelled,
                           AnnBuilt *built, AnnError *error)
{
    size_t n_rows = build->tids[ANN_ROW_RANKED].count + n_more;

    if (count_entries(build) < MAX_SEGMENT_ENTRIES &&
        (n_rows <= build->capacity_rows || try_to_grow(build, n_rows)))
        return ANN_OK;
    if (seal(build, cancelled, built, error) != ANN_OK || n_more == 0)
        return error->status;
    return grow(build, n_more, error);
}

/* Returns where the batch's vectors go, or NULL if it has none or fails. */
static float *add_entries(AnnBuild *build, const AnnRowBatch *batch, const atomic_bool *cancelled,
                          AnnBuilt *built, AnnError *error)
{
    if (batch->dims == 0 || batch->dims > ANN_MAX_DIMS ||
        (build->input.dims != 0 && build->input.dims != batch->dims)) {
        ann_fail(error, ANN_INVALID, "rows of the wrong width");
        return nullptr;
    }
    build->input.dims = batch->dims;
    if (make_room(build, batch->n_ranked, cancelled, built, error) != ANN_OK)
        return nullptr;

    size_t first_row = build->tids[ANN_ROW_RANKED].count;

    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const AnnEntry *entry = &batch->entries[i];

        if (!append_tids(&build->tids[ANN_MIN(entry->row_class, ANN_ROW_BLANK)], &entry->tid, 1)) {
            ann_fail(error, ANN_NO_MEMORY, "out of host memory");
            return nullptr;
        }
    }
    return batch->n_ranked > 0 ? build->input.rows + first_row * batch->dims : nullptr;
}

AnnStatus ann_build_add(AnnBuild *build, const AnnRowBatch *batch, const atomic_bool *cancelled,
                        AnnBuilt *built, AnnError *error)
{
    AnnPool *pool = ann_pool_primary();

    pthread_mutex_lock(&build->lock);

    float *rows = add_entries(build, batch, cancelled, built, error);

    pthread_rwlock_rdlock(&build->uploads);
    pthread_mutex_unlock(&build->lock);
    if (rows) {
        AnnQueue *queue = ann_pool_borrow_queue(pool);

        pool->device->upload(queue, rows, batch->vectors,
                             (size_t)batch->n_ranked * batch->dims * sizeof(float));
        ann_pool_return_queue(pool, queue, error);
    }
    pthread_rwlock_unlock(&build->uploads);
    return error->status;
}

AnnStatus ann_build_flush(AnnBuild *build, const atomic_bool *cancelled, AnnBuilt *built,
                          AnnError *error)
{
    pthread_mutex_lock(&build->lock);
    seal(build, cancelled, built, error);
    pthread_mutex_unlock(&build->lock);
    return error->status;
}
