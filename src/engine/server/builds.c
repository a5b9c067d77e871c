#include "engine/server/builds.h"

#include <stdlib.h>
#include <string.h>

#include "engine/server/residency.h"
#include "protocol/clock.h"

/* Rows are held once, and growing or training needs as much again. */
#define BUILD_FOOTPRINT 2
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
    size_t charged_bytes;
};

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static AnnBuild *builds;
static uint64_t last_id;

static void refund(size_t *charged_bytes)
{
    atomic_fetch_sub(&ann_pool_primary()->building_bytes, *charged_bytes);
    ann_pool_refund(ann_pool_primary(), *charged_bytes);
    *charged_bytes = 0;
}

AnnBuild *ann_build_create(AnnPartKind kind, AnnMetric metric, const AnnBuildOptions *options,
                           AnnError *error)
{
    AnnBuild *build = calloc(1, sizeof(*build));

    if (!build) {
        ann_fail(error, ANN_NO_MEMORY, "out of host memory");
        return NULL;
    }
    build->input = (AnnBuildInput){.kind = kind, .metric = metric, .options = *options};
    build->n_users = 1;
    pthread_mutex_init(&build->lock, NULL);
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
    refund(&build->charged_bytes);
    for (int row_class = 0; row_class <= ANN_ROW_BLANK; row_class++)
        free(build->tids[row_class].tids);
    pthread_mutex_destroy(&build->lock);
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

    AnnQueue *queue = ann_pool_borrow_queue(pool);

    ann_segment_build(queue, input, &built->segment);
    if (input->rows)
        pool->device->release(queue, input->rows);
    input->rows = NULL;
    build->capacity_rows = 0;
    for (int row_class = 0; row_class <= ANN_ROW_BLANK; row_class++)
        build->tids[row_class].count = 0;

    /* The segment takes over as much of the rows' charge as it needs. */
    built->charged_bytes = ANN_MIN(built->segment.size, build->charged_bytes);
    build->charged_bytes -= built->charged_bytes;
    refund(&build->charged_bytes);
    return ann_pool_return_queue(pool, queue, error);
}

static AnnStatus grow(AnnBuild *build, size_t capacity_rows, AnnError *error)
{
    AnnPool *pool = ann_pool_primary();
    size_t row_bytes = build->input.dims * sizeof(float);
    size_t extra_bytes = BUILD_FOOTPRINT * capacity_rows * row_bytes - build->charged_bytes;

    if (ann_residency_charge(pool, extra_bytes, error) != ANN_OK)
        return ANN_NO_MEMORY;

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

/* Grows the rows if the build's share and the device allow, and otherwise seals them. */
static AnnStatus make_room(AnnBuild *build, size_t n_more, const atomic_bool *cancelled,
                           AnnBuilt *built, AnnError *error)
{
    size_t n_rows = build->tids[ANN_ROW_RANKED].count + n_more;
    size_t row_bytes = build->input.dims * sizeof(float);
    size_t most_rows = ann_pool_primary()->limit_bytes / BUILD_SHARE / BUILD_FOOTPRINT / row_bytes;
    AnnError first = {0};

    if (count_entries(build) < MAX_SEGMENT_ENTRIES &&
        (n_rows <= build->capacity_rows ||
         (n_rows <= most_rows && grow(build, ANN_MIN(2 * n_rows, most_rows), &first) == ANN_OK)))
        return ANN_OK;
    if (seal(build, cancelled, built, error) != ANN_OK || n_more == 0)
        return (AnnStatus)error->status;
    return grow(build, n_more, error);
}

static AnnStatus add_locked(AnnBuild *build, const AnnRowBatch *batch, const atomic_bool *cancelled,
                            AnnBuilt *built, AnnError *error)
{
    AnnPool *pool = ann_pool_primary();
    size_t n_ranked = 0;

    if (batch->dims == 0 || batch->dims > ANN_MAX_DIMS ||
        (build->input.dims != 0 && build->input.dims != batch->dims))
        return ann_fail(error, ANN_INVALID, "rows of the wrong width");
    build->input.dims = batch->dims;
    for (uint32_t i = 0; i < batch->n_entries; i++)
        n_ranked += batch->entries[i].row_class == ANN_ROW_RANKED;
    if (make_room(build, n_ranked, cancelled, built, error) != ANN_OK)
        return (AnnStatus)error->status;

    size_t first_row = build->tids[ANN_ROW_RANKED].count;

    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const AnnEntry *entry = &batch->entries[i];

        if (!append_tids(&build->tids[ANN_MIN(entry->row_class, ANN_ROW_BLANK)], &entry->tid, 1))
            return ann_fail(error, ANN_NO_MEMORY, "out of host memory");
    }
    if (n_ranked == 0)
        return ANN_OK;

    AnnQueue *queue = ann_pool_borrow_queue(pool);

    pool->device->upload(queue, build->input.rows + first_row * batch->dims, batch->vectors,
                         n_ranked * batch->dims * sizeof(float));
    return ann_pool_return_queue(pool, queue, error);
}

AnnStatus ann_build_add(AnnBuild *build, const AnnRowBatch *batch, const atomic_bool *cancelled,
                        AnnBuilt *built, AnnError *error)
{
    pthread_mutex_lock(&build->lock);
    add_locked(build, batch, cancelled, built, error);
    pthread_mutex_unlock(&build->lock);
    return (AnnStatus)error->status;
}

AnnStatus ann_build_flush(AnnBuild *build, const atomic_bool *cancelled, AnnBuilt *built,
                          AnnError *error)
{
    pthread_mutex_lock(&build->lock);
    seal(build, cancelled, built, error);
    pthread_mutex_unlock(&build->lock);
    return (AnnStatus)error->status;
}

void ann_built_free(AnnBuilt *built)
{
    if (built->segment.data)
        ann_pool_release(ann_pool_primary(), built->segment.data);
    refund(&built->charged_bytes);
    built->segment = (AnnSegmentBytes){0};
}
