/*
 * One part of an index, on a device: a segment or a log. Rows and queries have been through
 * ann_row_prepare(). Failures are left in queue->error and returned.
 *
 * Any number of threads may plan and search a part at once, each with its own queue. Changing it
 * needs exclusive access, and the change is visible to all queues on return.
 */
#ifndef ANN_PART_H
#define ANN_PART_H

#include <stdatomic.h>

#include "engine/frame.h"

typedef struct AnnPart AnnPart;

typedef struct AnnBuildInput {
    AnnPartKind kind; /* too few rows to train on give a flat segment whatever this says */
    AnnMetric metric;
    AnnBuildOptions options;
    uint32_t dims;
    uint32_t n_ranked; /* may be 0 */
    uint32_t n_wild;
    uint32_t n_blank;
    float *rows;                  /* device, dense, [n_ranked][dims]; the build overwrites them */
    const AnnTid *tids;           /* host: ranked, wild, blank */
    const atomic_bool *cancelled; /* polled between steps */
} AnnBuildInput;

/* A segment as it is stored in pages, in one block of device memory. */
typedef struct AnnSegmentBytes {
    void *data;
    size_t size;
} AnnSegmentBytes;

/* The ranked rows that a search may return. Wild rows are always candidates. */
typedef struct AnnMask {
    const uint32_t *hidden; /* device, as AnnBatch.dead */
    uint32_t n_ranked;      /* that are not hidden */
} AnnMask;

/* What a part will do for one round. */
typedef struct AnnEffort {
    AnnMask mask;
    /* Candidates are the lowest by a strict lower bound, so no nearer row is left out. */
    bool exact;
    /* How many candidates hold the k nearest rows at the target recall; at least k. */
    uint32_t window;
    AnnProbe probe;
    AnnWalk walk; /* a beam of 0 reads every row instead */
} AnnEffort;

/* The device memory that a build needs for each row, the row included, beside a few hundred MB. */
size_t ann_segment_build_row_bytes(const AnnBuildInput *input);
AnnStatus ann_segment_build(AnnQueue *queue, const AnnBuildInput *input, AnnSegmentBytes *segment);

/* Checks all that a search will trust, and takes over the bytes unless it fails. */
AnnStatus ann_part_open_segment(AnnQueue *queue, AnnSegmentBytes segment, AnnMetric metric,
                                uint32_t dims, AnnPart **part);
AnnStatus ann_part_open_log(AnnQueue *queue, AnnMetric metric, uint32_t dims, AnnPart **part);
void ann_part_close(AnnQueue *queue, AnnPart *part);

/* Adds whole log entries from host memory: all of them, or on failure none. */
AnnStatus ann_part_append(AnnQueue *queue, AnnPart *part, const void *entries, size_t bytes);
/* Hides entries by number. A number may repeat; one out of range is ANN_CORRUPT. */
AnnStatus ann_part_bury(AnnQueue *queue, AnnPart *part, const uint32_t *entries, size_t n_entries);

size_t ann_part_device_bytes(const AnnPart *part);
/* The most candidates that a search can return: live entries that are ranked or wild. */
uint32_t ann_part_live_rows(const AnnPart *part);
uint32_t ann_part_live_wild_rows(const AnnPart *part);

/*
 * The effort is exact where that was asked for, costs no more, or alone reaches the target. Without
 * a mask, all live rows count. With one, all of its rows are read, since they may lie anywhere.
 */
AnnEffort ann_part_plan(const AnnPart *part, const AnnSearchParams *params, const AnnMask *mask);

/*
 * Gives each query up to n_wanted candidates, ordered by their `lower`, so wild rows come first.
 * An exact effort gives fewer only when no live row is left. candidates is [n_queries][n_wanted].
 */
AnnStatus ann_part_search(AnnQueue *queue, const AnnPart *part, const AnnEffort *effort,
                          const float *const *queries, uint32_t n_queries, uint32_t n_wanted,
                          AnnCandidate *candidates, uint32_t *n_found);

/* One query's search as a device's errand. The part must not change until it is collected. */
typedef struct AnnPartErrand {
    const AnnPart *part;
    AnnEffort effort;
    uint32_t n_wanted; /* at most ANN_MAX_BEAM */
    AnnQueryFrame frame;
    void *ticket;
} AnnPartErrand;

/* Whether the effort is small enough for an errand. */
bool ann_part_suits_errands(const AnnPart *part, const AnnEffort *effort);
/* Once a post is made, collect must be called until it is made or refused. */
AnnProgress ann_part_post(AnnQueue *queue, AnnPartErrand *errand, const float *query,
                          uint32_t lifetime_ms);
AnnProgress ann_part_collect(AnnQueue *queue, const AnnPartErrand *errand, AnnCandidate *candidates,
                             uint32_t *n_found);

/* The part's kind and chosen parameters, as a JSON object. */
void ann_part_describe(const AnnPart *part, char *text, size_t size);

#endif
