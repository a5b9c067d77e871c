/* From cells to edges: nearest neighbours, pruned of those with detours, and then reversed. */
#include <string.h>

#include "engine/graph/build.h"

static AnnStatus find_forward_edges(AnnGraphBuild *build, uint32_t *edges)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t n_rows = build->space.n_rows;
    uint32_t k = build->shape->intermediate_degree;
    AnnCells cells;

    if (ann_graph_make_cells(&scope, build, &cells))
        return queue->error.status;

    uint32_t *nearest = ann_scope_device(&scope, sizeof(uint32_t) * n_rows * k);

    ann_graph_pair(build, nearest,
                   (AnnPairing){.points = build->space,
                                .targets = build->space,
                                .point_rows = cells.targets,
                                .target_rows = cells.targets,
                                .groups = cells.groups,
                                .n_groups = cells.n_groups,
                                .k = k});
    queue->device->prune(queue, edges, build->shape->degree, nearest, k, n_rows);
    return ann_poll(queue, build->sample.cancelled);
}

static bool contains(const uint32_t *rows, size_t count, uint32_t row)
{
    uint32_t matches = 0;

    for (size_t i = 0; i < count; i++)
        matches += rows[i] == row;
    return matches > 0;
}

/* The better half of the forward edges stay. Reverse edges come next, and then the other half. */
static void join(uint32_t *edges, size_t degree, const uint32_t *reverse, size_t n_reverse)
{
    uint32_t rest[ANN_MAX_DEGREE];
    size_t count = 0;

    while (count < degree / 2 && edges[count] != ANN_NO_ROW)
        count++;

    size_t n_kept = count;

    memcpy(rest, edges, degree * sizeof(uint32_t));
    for (size_t i = 0; i < n_reverse && count < degree; i++)
        if (!contains(edges, n_kept, reverse[i]))
            edges[count++] = reverse[i];
    for (size_t i = n_kept; i < degree && count < degree; i++)
        if (!contains(reverse, n_reverse, rest[i]))
            edges[count++] = rest[i];
}

static AnnStatus add_reverse_edges(AnnGraphBuild *build, const uint32_t *forward)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t n_rows = build->space.n_rows;
    uint32_t degree = build->shape->degree;
    size_t room = ANN_MIN(degree * 3 / 4, UINT32_MAX / n_rows);
    size_t column_bytes = sizeof(uint32_t) * n_rows;
    uint32_t *starts = ann_scope_host(&scope, column_bytes + sizeof(uint32_t));
    uint32_t *counts = ann_scope_device(&scope, column_bytes);
    uint32_t *reverse = ann_scope_device(&scope, column_bytes * room);

    for (size_t row = 0; starts && row <= n_rows; row++)
        starts[row] = (uint32_t)(row * room);
    queue->device->invert(queue, counts, reverse,
                          ann_scope_upload(&scope, starts, column_bytes + sizeof(uint32_t)),
                          &(AnnLabels){forward, n_rows, degree, degree, n_rows});
    counts = ann_scope_download(&scope, counts, column_bytes);
    reverse = ann_scope_download(&scope, reverse, column_bytes * room);
    if (queue->device->download(queue, build->edges, forward, column_bytes * degree))
        return queue->error.status;

#pragma omp parallel for schedule(dynamic, 4096)
    for (size_t row = 0; row < n_rows; row++)
        join(build->edges + row * degree, degree, reverse + row * room, ANN_MIN(counts[row], room));
    return ann_poll(queue, build->sample.cancelled);
}

AnnStatus ann_graph_make_edges(AnnGraphBuild *build)
{
    uint32_t *forward = ann_segment_graph(build->segment).edges;

    if (find_forward_edges(build, forward))
        return build->queue->error.status;
    return add_reverse_edges(build, forward);
}
