/*
 * Chooses where walks start, and makes every row reachable from there. A row that no edge leads to
 * gets one from a neighbour. An island, whose edges all stay within it, gets an entry of its own.
 */
#include <stdlib.h>
#include <string.h>

#include "engine/graph/build.h"
#include "protocol/prefetch.h"

#define RUN_ROWS 16

typedef struct Reach {
    uint32_t *edges;
    size_t degree;
    atomic_uint *reached; /* a bit for each row */
    uint32_t *parents;    /* the row whose edge reached each row, which must keep that edge */
    uint32_t *order;      /* in which rows were reached */
    atomic_size_t n_reached;
    size_t n_followed;

    uint32_t *entries;
    uint32_t n_entries;
} Reach;

static bool is_reached(const Reach *reach, uint32_t row)
{
    return atomic_load_explicit(&reach->reached[row / 32], memory_order_relaxed) >> row % 32 & 1;
}

/* False if another thread was first. */
static bool mark(const Reach *reach, uint32_t row, uint32_t parent)
{
    uint32_t bit = 1U << row % 32;

    if (atomic_fetch_or(&reach->reached[row / 32], bit) & bit)
        return false;
    reach->parents[row] = parent;
    return true;
}

static void arrive(Reach *reach, uint32_t row, uint32_t parent)
{
    mark(reach, row, parent);
    reach->order[reach->n_reached++] = row;
}

/* Follows one row's edges, beside other threads. Returns how many rows it reached first. */
static size_t follow(const Reach *reach, uint32_t row, uint32_t *found)
{
    const uint32_t *edges = reach->edges + row * reach->degree;
    size_t count = 0;

    for (size_t i = 0; i < reach->degree; i++)
        if (edges[i] != ANN_NO_ROW && !is_reached(reach, edges[i]) && mark(reach, edges[i], row))
            found[count++] = edges[i];
    return count;
}

static void follow_run(Reach *reach, size_t first, size_t end)
{
    uint32_t found[RUN_ROWS * ANN_MAX_DEGREE];
    size_t count = 0;

    for (size_t place = first; place < end; place++)
        ann_prefetch_bytes(reach->edges + reach->order[place] * reach->degree,
                           sizeof(uint32_t) * reach->degree);
    for (size_t place = first; place < end; place++)
        count += follow(reach, reach->order[place], found + count);
    if (count > 0)
        memcpy(reach->order + atomic_fetch_add(&reach->n_reached, count), found,
               count * sizeof(uint32_t));
}

static void spread(Reach *reach)
{
    for (size_t end; reach->n_followed < (end = reach->n_reached); reach->n_followed = end) {
#pragma omp parallel for schedule(dynamic, 64) if (end - reach->n_followed >= ANN_PARALLEL_ROWS)
        for (size_t first = reach->n_followed; first < end; first += RUN_ROWS)
            follow_run(reach, first, ANN_MIN(first + RUN_ROWS, end));
    }
}

static void add_entry(Reach *reach, uint32_t row)
{
    if (is_reached(reach, row))
        return;
    reach->entries[reach->n_entries++] = row;
    arrive(reach, row, ANN_NO_ROW);
}

/* Gives up the least useful edge that reaches nothing new. */
static bool link_from(Reach *reach, uint32_t parent, uint32_t row)
{
    uint32_t *edges = reach->edges + parent * reach->degree;

    for (size_t i = reach->degree; i-- > reach->degree / 2;) {
        if (edges[i] == ANN_NO_ROW || reach->parents[edges[i]] != parent) {
            edges[i] = row;
            arrive(reach, row, parent);
            return true;
        }
    }
    return false;
}

static void rescue(Reach *reach, uint32_t row, uint32_t max_entries)
{
    const uint32_t *edges = reach->edges + row * reach->degree;

    for (size_t i = 0; i < reach->degree; i++)
        if (edges[i] != ANN_NO_ROW && is_reached(reach, edges[i]) &&
            link_from(reach, edges[i], row))
            return;
    if (reach->n_entries < max_entries)
        add_entry(reach, row);
    else /* The row reached last is nobody's parent, so it has an edge to spare. */
        link_from(reach, reach->order[reach->n_reached - 1], row);
}

/* Under inner product, the longest rows are the likeliest answers to any query. */
static void add_longest_rows(const AnnGraphBuild *build, Reach *reach, uint32_t count)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    uint32_t n_rows = build->precise.n_rows;
    const AnnFlatTerms *terms =
        ann_scope_download(&scope, build->precise.terms, sizeof(AnnFlatTerms) * n_rows);
    uint32_t longest[ANN_MAX_ROOTS + 1];
    uint32_t n_found = 0;

    for (uint32_t row = 0; terms && row < n_rows; row++) {
        uint32_t hole = n_found;

        for (; hole > 0 && terms[longest[hole - 1]].norm2 < terms[row].norm2; hole--)
            longest[hole] = longest[hole - 1];
        longest[hole] = row;
        n_found = ANN_MIN(n_found + 1, count);
    }
    for (size_t i = 0; i < n_found; i++)
        add_entry(reach, longest[i]);
}

/* The first n_roots become the roots. Random rows make up for cells that have none. */
static void add_first_entries(const AnnGraphBuild *build, Reach *reach)
{
    uint32_t n_roots = build->shape->n_roots;

    if (ann_frame_score(build->sample.frame) == ANN_SCORE_DOT)
        add_longest_rows(build, reach, n_roots / 2);
    for (size_t i = 0; i < build->n_leaders; i++)
        add_entry(reach, build->leaders[i]);
    for (size_t i = 0; reach->n_entries < n_roots; i++)
        add_entry(reach, build->shuffled[i]);
}

/* Labels the roots 0, and each other entry with one more than the number of its nearest root. */
static uint32_t *label_entries(AnnScope *scope, const AnnGraphBuild *build, const Reach *reach)
{
    uint32_t n_roots = build->shape->n_roots;
    size_t bytes = sizeof(uint32_t) * build->space.n_rows;
    const uint32_t *rows =
        ann_scope_upload(scope, reach->entries, sizeof(uint32_t) * reach->n_entries);
    uint32_t *nearest = ann_scope_device(scope, bytes);
    uint32_t *labels = ann_scope_host(scope, sizeof(uint32_t) * reach->n_entries);
    AnnGroup children = {n_roots, reach->n_entries - n_roots, 0, n_roots};

    build->queue->device->zero(build->queue, nearest, bytes);
    ann_graph_pair(build, nearest,
                   (AnnPairing){.points = build->space,
                                .targets = build->space,
                                .point_rows = rows,
                                .target_rows = rows,
                                .groups = &children,
                                .n_groups = 1,
                                .k = 1});
    if (!(nearest = ann_scope_download(scope, nearest, bytes)))
        return nullptr;
    memset(labels, 0, sizeof(uint32_t) * n_roots);
    for (size_t i = n_roots; i < reach->n_entries; i++)
        for (labels[i] = 1; labels[i] < n_roots; labels[i]++)
            if (reach->entries[labels[i] - 1] == nearest[reach->entries[i]])
                break;
    return labels;
}

static AnnStatus store(const AnnGraphBuild *build, const Reach *reach)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnGraph graph = ann_segment_graph(build->segment);
    const uint32_t *labels = label_entries(&scope, build, reach);
    uint32_t *sorted = ann_scope_host(&scope, sizeof(uint32_t) * reach->n_entries);
    uint32_t starts[ANN_MAX_ROOTS + 2];

    if (!sorted)
        return queue->error.status;
    ann_sort_by_label(sorted, starts, labels, reach->n_entries, graph.n_roots + 1);
    for (size_t i = 0; i < reach->n_entries; i++)
        sorted[i] = reach->entries[sorted[i]];
    queue->device->upload(queue, graph.entries, sorted, sizeof(uint32_t) * reach->n_entries);
    queue->device->upload(queue, graph.entry_starts, starts,
                          sizeof(uint32_t) * (graph.n_roots + 2));
    queue->device->upload(queue, graph.edges, reach->edges,
                          sizeof(uint32_t) * graph.flat.n_rows * graph.degree);
    return queue->error.status;
}

/* Calibration's walks avoid their query's row, and avoiding an entry could cut off an island. */
static void hold_out_no_entries(AnnGraphBuild *build, const Reach *reach)
{
    uint32_t *rows = build->shuffled;

    for (size_t i = 0, n_kept = 0; i < build->space.n_rows; i++) {
        uint32_t row = rows[i];

        if (reach->parents[row] != ANN_NO_ROW) {
            rows[i] = rows[n_kept];
            rows[n_kept++] = row;
        }
    }
}

AnnStatus ann_graph_connect(AnnGraphBuild *build)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    uint32_t n_rows = build->space.n_rows;
    size_t bitmap_bytes = sizeof(uint32_t) * ANN_DIV_CEIL(n_rows, 32);
    Reach reach = {
        .edges = build->edges,
        .degree = build->shape->degree,
        .reached = ann_scope_host(&scope, bitmap_bytes),
        .parents = ann_scope_host(&scope, sizeof(uint32_t) * n_rows),
        .order = ann_scope_host(&scope, sizeof(uint32_t) * n_rows),
        .entries = build->entries,
    };

    if (ann_graph_copy_edges(build))
        return build->queue->error.status;
    memset(reach.reached, 0, bitmap_bytes);
    add_first_entries(build, &reach);
    for (uint32_t row = 0; row < n_rows; row++) {
        spread(&reach);
        if (!is_reached(&reach, row))
            rescue(&reach, row, build->shape->max_entries);
    }
    build->n_entries = reach.n_entries;
    hold_out_no_entries(build, &reach);
    return store(build, &reach);
}
