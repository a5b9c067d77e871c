/* The steps of a graph build, in order, and the state they hand on. README.md explains them. */
#ifndef ANN_GRAPH_BUILD_H
#define ANN_GRAPH_BUILD_H

#include "engine/format.h"
#include "engine/support/sampling.h"
#include "engine/support/truth.h"

/* The most cells that one row is a target in. */
#define ANN_MAX_FANOUT 96

typedef struct AnnGraphBuild {
    AnnQueue *queue;
    AnnSample sample;
    AnnRandom random;
    AnnSegment *segment;
    const AnnGraphShape *shape;

    AnnFlat precise; /* the rows as halves or bits */
    /* Where neighbours are found: the same codes, but under inner product with other terms. */
    AnnFlat space;
    AnnScore space_score;

    /* Host arrays. */
    uint32_t *shuffled; /* every row; the sample's held-out rows are the first of these */
    uint32_t *leaders;  /* the most central row of each cell that has rows */
    uint32_t n_leaders;
    uint32_t *entries; /* where walks start */
    uint32_t n_entries;
    uint32_t *edges; /* room for a copy of the graph's */
} AnnGraphBuild;

/* Each cell's targets, of which the first are its members. */
typedef struct AnnCells {
    const uint32_t *targets; /* device */
    AnnGroup *groups;        /* host; members as points, and targets as centroids */
    uint32_t n_groups;
} AnnCells;

/* Allocates and fills a segment, but for what every kind has. The rows are in the frame. */
AnnStatus ann_graph_build(AnnQueue *queue, const AnnBuildInput *input, const AnnFrame *frame,
                          AnnSegment *segment);
/* The device memory that this needs for each row. */
size_t ann_graph_build_row_bytes(const AnnBuildInput *input);

/* Fills build->edges. */
AnnStatus ann_graph_copy_edges(const AnnGraphBuild *build);

/* Also chooses the leaders. The cells last as long as the scope. */
AnnStatus ann_graph_make_cells(AnnScope *scope, AnnGraphBuild *build, AnnCells *cells);
AnnStatus ann_graph_make_edges(AnnGraphBuild *build);
/* Makes the tree of entries, changes edges until every row is reachable, and stores both. */
AnnStatus ann_graph_connect(AnnGraphBuild *build);
AnnStatus ann_graph_calibrate(const AnnGraphBuild *build);

/*
 * The graph, changed so that a walk that avoids a query's row finds none of its twins. Marks the
 * queries for which that cannot be done. It lasts as long as the scope.
 */
AnnGraph ann_graph_gate_twins(AnnScope *scope, const AnnGraphBuild *build, const AnnTruth *truth);

/* The device's `pair` in the build's space, in pieces, to notice cancellation. */
AnnStatus ann_graph_pair(const AnnGraphBuild *build, uint32_t *nearest, AnnPairing pairing);

/* What inner product's space multiplies a row by. It brings the longest rows together. */
static inline double ann_graph_inversion(double norm2)
{
    return 1 / ANN_MAX(norm2, 0x1p-20);
}

/* A walk with a wider beam would score most of the rows. */
static inline uint32_t ann_graph_max_beam(uint32_t n_rows)
{
    return ANN_MIN(n_rows / 4, ANN_MAX_BEAM);
}

/* A width of 0 is automatic. Wide steps score a few more rows, but in far fewer steps. */
static inline AnnWalk ann_graph_walk(uint32_t beam, uint32_t width, uint32_t degree)
{
    uint32_t most = ANN_MIN(ANN_STEP_ROWS / degree, ANN_MAX_SEARCH_WIDTH);

    return (AnnWalk){.beam = beam, .width = ANN_MIN(width ? width : ANN_DIV_CEIL(beam, 4), most)};
}

#endif
