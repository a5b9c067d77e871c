/* From cells to edges: nearest neighbours, pruned of those with detours, and then reversed. */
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

static AnnStatus add_reverse_edges(AnnGraphBuild *build, uint32_t *edges)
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
                          &(AnnLabels){edges, n_rows, degree, degree, n_rows});
    queue->device->join(queue, edges, degree, reverse, counts, (uint32_t)room, n_rows);
    return ann_poll(queue, build->sample.cancelled);
}

AnnStatus ann_graph_make_edges(AnnGraphBuild *build)
{
    uint32_t *edges = ann_segment_graph(build->segment).edges;

    if (find_forward_edges(build, edges))
        return build->queue->error.status;
    return add_reverse_edges(build, edges);
}

AnnStatus ann_graph_copy_edges(const AnnGraphBuild *build)
{
    AnnGraph graph = ann_segment_graph(build->segment);

    return build->queue->device->download(build->queue, build->edges, graph.edges,
                                          sizeof(uint32_t) * graph.flat.n_rows * graph.degree);
}
