/* Stands between the engine and a device, to count blocks and to fail or cancel on cue. */
#include "suite.h"

static const AnnDevice *real;
static AnnDevice stand_in;
static Faults faults;

/* A device finds its own state through the queue, so the queue is handed back for each call. */
static const AnnDevice *enter(AnnQueue *queue)
{
    faults.n_operations++;
    if (faults.operations_left-- == 0)
        atomic_store(&faults.cancelled, true);
    return queue->device = real;
}

#define FORWARD(name, parameters, arguments)                                                       \
    static void name parameters                                                                    \
    {                                                                                              \
        const AnnDevice *device = enter(queue);                                                    \
                                                                                                   \
        device->name arguments;                                                                    \
        queue->device = &stand_in;                                                                 \
    }

#define FORWARD_STATUS(name, parameters, arguments)                                                \
    static AnnStatus name parameters                                                               \
    {                                                                                              \
        const AnnDevice *device = enter(queue);                                                    \
        AnnStatus status = device->name arguments;                                                 \
                                                                                                   \
        queue->device = &stand_in;                                                                 \
        return status;                                                                             \
    }

/* clang-format off */
FORWARD_STATUS(finish, (AnnQueue *queue), (queue))
FORWARD(zero, (AnnQueue *queue, void *block, size_t bytes), (queue, block, bytes))
FORWARD(upload, (AnnQueue *queue, void *to, const void *from, size_t bytes),
        (queue, to, from, bytes))
FORWARD_STATUS(download, (AnnQueue *queue, void *to, const void *from, size_t bytes),
               (queue, to, from, bytes))
FORWARD(combine, (AnnQueue *queue, AnnRows to, AnnRows a, float a_weight, AnnRows b,
                  float b_weight, size_t n_rows, uint32_t width),
        (queue, to, a, a_weight, b, b_weight, n_rows, width))
FORWARD(norms, (AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width),
        (queue, to, rows, n_rows, width))
FORWARD(products, (AnnQueue *queue, AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b,
                   uint32_t width),
        (queue, to, a, n_a, b, n_b, width))
FORWARD(gram, (AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width),
        (queue, to, rows, n_rows, width))
FORWARD(assign, (AnnQueue *queue, uint32_t *labels, const float *points, const float *centroids,
                 uint32_t width, const AnnGroup *groups, uint32_t n_groups),
        (queue, labels, points, centroids, width, groups, n_groups))
FORWARD(average, (AnnQueue *queue, float *centroids, uint32_t *counts, uint32_t *members,
                  uint32_t n_centroids, const float *points, const uint32_t *labels,
                  size_t n_points, uint32_t width),
        (queue, centroids, counts, members, n_centroids, points, labels, n_points, width))
FORWARD(flat_pack, (AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                    uint32_t n_rows),
        (queue, flat, first_row, rows, n_rows))
FORWARD_STATUS(flat_search, (AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch),
               (queue, flat, batch))
FORWARD(pq_encode, (AnnQueue *queue, const AnnIvfPq *index, uint32_t first_row,
                    const float *residuals, const uint32_t *lists, uint32_t n_rows,
                    const float *centroids),
        (queue, index, first_row, residuals, lists, n_rows, centroids))
FORWARD_STATUS(pq_search, (AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                           const AnnBatch *batch),
               (queue, index, probe, batch))
FORWARD(pair, (AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing),
        (queue, nearest, pairing))
FORWARD(invert, (AnnQueue *queue, uint32_t *counts, uint32_t *rows, const uint32_t *starts,
                 const AnnLabels *labels),
        (queue, counts, rows, starts, labels))
FORWARD(prune, (AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *nearest,
                uint32_t k, uint32_t n_rows),
        (queue, edges, degree, nearest, k, n_rows))
FORWARD(join, (AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *reverse,
               const uint32_t *counts, uint32_t room, uint32_t n_rows),
        (queue, edges, degree, reverse, counts, room, n_rows))
FORWARD_STATUS(graph_search, (AnnQueue *queue, const AnnGraph *graph, const AnnWalk *walk,
                              const AnnBatch *batch),
               (queue, graph, walk, batch))
/* clang-format on */

static const AnnDevice *enter_allocation(AnnQueue *queue)
{
    if (faults.allocations_left-- == 0)
        ann_fail(&queue->error, ANN_NO_MEMORY, "an allocation was made to fail");
    return enter(queue);
}

static void *alloc(AnnQueue *queue, size_t bytes)
{
    void *block = enter_allocation(queue)->alloc(queue, bytes);

    faults.n_blocks += block != nullptr;
    queue->device = &stand_in;
    return block;
}

static void *resize(AnnQueue *queue, void *block, size_t kept_bytes, size_t bytes)
{
    void *moved = enter_allocation(queue)->resize(queue, block, kept_bytes, bytes);

    queue->device = &stand_in;
    return moved;
}

static void release(AnnQueue *queue, void *block)
{
    faults.n_blocks -= block != nullptr;
    enter(queue)->release(queue, block);
    queue->device = &stand_in;
}

Faults *start_faults(AnnQueue *queue)
{
    real = queue->device;
    stand_in = (AnnDevice){
        .is_gpu = real->is_gpu,
        .memory_bytes = real->memory_bytes,
        .finish = finish,
        .alloc = alloc,
        .resize = resize,
        .release = release,
        .zero = zero,
        .upload = upload,
        .download = download,
        .combine = combine,
        .norms = norms,
        .products = products,
        .gram = gram,
        .assign = assign,
        .average = average,
        .flat_pack = flat_pack,
        .flat_search = flat_search,
        .pq_encode = pq_encode,
        .pq_search = pq_search,
        .pair = pair,
        .invert = invert,
        .prune = prune,
        .join = join,
        .graph_search = graph_search,
    };
    faults = (Faults){.allocations_left = -1, .operations_left = -1};
    queue->device = &stand_in;
    return &faults;
}

void stop_faults(AnnQueue *queue)
{
    CHECK(faults.n_blocks == 0, "%ld device blocks leaked", faults.n_blocks);
    queue->device = real;
}
