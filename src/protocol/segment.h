/*
 * The start of every segment, which is all that a backend reads of one:
 *
 *     AnnSegmentHeader | AnnTid for each entry | the kind's own data
 *
 * Entries are numbered in the order ranked, wild, blank, and a tombstone holds that number.
 */
#ifndef ANN_SEGMENT_H
#define ANN_SEGMENT_H

#include "protocol/types.h"

#define ANN_SEGMENT_MAGIC 0x53474E41u
#define ANN_FORMAT_VERSION 1

typedef struct AnnSegmentHeader {
    uint32_t magic;
    uint32_t format_version;
    AnnPartKind kind;
    AnnMetric metric;
    uint32_t dims;
    uint32_t n_ranked;
    uint32_t n_wild;
    uint32_t n_blank;
    uint64_t size_bytes; /* of the whole segment */
} AnnSegmentHeader;

static_assert(sizeof(AnnSegmentHeader) == 40, "stored layout");

#endif
