/*
 * Builds in progress. Any number of connections add rows to one build. Each time the rows fill the
 * build's share of memory they become a segment, so a table of any size streams through.
 */
#ifndef ANN_BUILDS_H
#define ANN_BUILDS_H

#include "engine/server/built.h"
#include "engine/server/pool.h"

typedef struct AnnBuild AnnBuild;

typedef struct AnnRowBatch {
    const AnnEntry *entries;
    const float *vectors; /* one for each ranked entry */
    uint32_t n_entries;
    uint32_t dims;
    uint32_t n_ranked;
} AnnRowBatch;

/* These two each take a reference. */
AnnBuild *ann_build_create(AnnPartKind kind, AnnMetric metric, const AnnBuildOptions *options,
                           size_t expected_rows, AnnError *error);
AnnBuild *ann_build_find(uint64_t id, AnnError *error);
void ann_build_put(AnnBuild *build);
uint64_t ann_build_id(const AnnBuild *build);

AnnStatus ann_build_add(AnnBuild *build, const AnnRowBatch *batch, const atomic_bool *cancelled,
                        AnnBuilt *built, AnnError *error);
AnnStatus ann_build_flush(AnnBuild *build, const atomic_bool *cancelled, AnnBuilt *built,
                          AnnError *error);

#endif
