/*
 * A walk can avoid only one row, and a twin's edges would give the answer away as its query's own
 * do. So calibration walks a copy of the graph in which twins are reached only through that row.
 */
#include <string.h>

#include "engine/graph/build.h"

static bool are_free(const uint32_t *gates, const AnnTwins *twins)
{
    for (size_t i = 0; i < twins->count; i++)
        if (gates[twins->rows[i]] != ANN_NO_ROW)
            return false;
    return true;
}

/* A row can be behind only one gate, and an entry behind none. Returns whether any row is. */
static bool choose_gates(const AnnGraphBuild *build, const AnnTruth *truth, uint32_t *gates)
{
    bool has_any = false;

    memset(gates, 0xFF, sizeof(uint32_t) * build->space.n_rows);
    for (size_t i = 0; i < build->n_entries; i++)
        gates[build->entries[i]] = build->entries[i];
    for (size_t q = 0; q < truth->n_queries; q++) {
        AnnTwins *twins = &truth->twins[q];

        if (twins->count == 1 || twins->is_unfit)
            continue;
        /* Within the blur, gates would spare other walks the rows that mislead them. */
        twins->is_unfit = twins->gap < truth->blurs[q].width || !are_free(gates, twins);
        for (size_t i = 0; i < twins->count && !twins->is_unfit; i++)
            gates[twins->rows[i]] = twins->rows[0];
        has_any |= !twins->is_unfit;
    }
    return has_any;
}

AnnGraph ann_graph_gate_twins(AnnScope *scope, const AnnGraphBuild *build, const AnnTruth *truth)
{
    ANN_SCOPED AnnScope inner = {.queue = build->queue};
    AnnGraph graph = ann_segment_graph(build->segment);
    size_t n_rows = graph.flat.n_rows;
    size_t degree = graph.degree;
    uint32_t *gates = ann_scope_host(&inner, sizeof(uint32_t) * n_rows);
    uint32_t *edges = build->edges;

    if (!gates || !choose_gates(build, truth, gates) || ann_graph_copy_edges(build))
        return graph;
#pragma omp parallel for schedule(dynamic, 4096)
    for (size_t row = 0; row < n_rows; row++) {
        for (size_t i = row * degree; i < (row + 1) * degree; i++) {
            uint32_t end = edges[i];

            if (end != ANN_NO_ROW && gates[end] != ANN_NO_ROW && gates[end] != gates[row])
                edges[i] = gates[end];
        }
    }
    /* Other queries must still find them all. */
    for (const AnnTwins *twins = truth->twins; twins < truth->twins + truth->n_queries; twins++)
        for (size_t i = 1; i < twins->count && !twins->is_unfit; i++)
            edges[(twins->rows[i - 1] + (size_t)1) * degree - 1] = twins->rows[i];
    graph.edges = ann_scope_upload(scope, edges, sizeof(uint32_t) * n_rows * degree);
    return graph;
}
