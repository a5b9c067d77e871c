/*
 * The stored form of a segment. After the start that protocol/segment.h describes come the sections
 * of AnnLayout, each aligned to 256 bytes and padded with zeros. Those that a kind lacks are empty.
 */
#ifndef ANN_FORMAT_H
#define ANN_FORMAT_H

#include "engine/part.h"
#include "protocol/segment.h"

#define ANN_CALIBRATED_KS 10
#define ANN_CALIBRATED_RECALLS 9

/* The rows and columns of AnnCalibration.settings. Changing them changes the format. */
extern const uint32_t ann_calibrated_ks[ANN_CALIBRATED_KS];
extern const float ann_calibrated_recalls[ANN_CALIBRATED_RECALLS];

typedef struct AnnSetting {
    uint32_t breadth; /* probes, or a beam; 0 where the recall was not reached */
    uint32_t window;
    float margin; /* within which the breadth stretches */
} AnnSetting;

/* What search effort gives what recall. */
typedef struct AnnCalibration {
    uint32_t n_ks;      /* how many were measured, from the lowest up */
    AnnDtype lut_dtype; /* what the measurements used */
    AnnSetting settings[ANN_CALIBRATED_KS][ANN_CALIBRATED_RECALLS];
    uint32_t exact_windows[ANN_CALIBRATED_KS];
} AnnCalibration;

/* The options that a build settled on. AnnIvfPq says what they mean. */
typedef struct AnnPqShape {
    uint32_t n_lists;
    uint32_t pq_dim;
    uint32_t pq_len;
    uint32_t pq_bits;
    uint32_t rot_block;
    AnnCodebookKind codebook_kind;
    AnnRotation rotation;
    uint32_t kmeans_n_iters;
    uint32_t kmeans_n_rows;
} AnnPqShape;

typedef struct AnnGraphShape {
    uint32_t degree;
    uint32_t intermediate_degree;
    AnnEncoding encoding; /* also that of a flat segment's vectors */
    uint32_t n_cells;
    uint32_t n_roots;
    uint32_t max_entries; /* that there is room for */
} AnnGraphShape;

typedef struct AnnSegmentInfo {
    float scale; /* of the frame */
    AnnPqShape shape;
    AnnGraphShape graph;
    AnnCalibration calibration;
} AnnSegmentInfo;

static_assert(sizeof(AnnPqShape) == 36, "stored layout");
static_assert(sizeof(AnnGraphShape) == 24, "stored layout");
static_assert(sizeof(AnnCalibration) == 1128, "stored layout");
static_assert(sizeof(AnnSegmentInfo) == 1192, "stored layout");
static_assert(sizeof(AnnFlatTerms) == 12, "stored layout");
static_assert(sizeof(AnnPqTerms) == 8, "stored layout");

/* Byte offsets. Those up to centre do not depend on the shape. */
typedef struct AnnLayout {
    size_t tids;
    size_t info;
    size_t centre;
    size_t centroids;
    size_t rotation;
    size_t codebooks;
    size_t list_starts; /* of IVF-PQ's lists, or of a graph's entries */
    size_t list_reach;
    size_t entries;
    size_t edges;
    size_t terms;
    size_t rows;
    size_t size;
} AnnLayout;

/* A segment on a device, with host copies of what describes it. */
typedef struct AnnSegment {
    AnnSegmentHeader header;
    AnnSegmentInfo info;
    AnnLayout layout;
    char *data;
    uint32_t longest_list; /* known once it is built or read */
} AnnSegment;

/*
 * Few neighbours cannot prove a high recall. Where it was at least seen, as best_recalls says for
 * each k, the setting that proves it for more neighbours will do.
 */
void ann_calibration_fill_gaps(AnnCalibration *calibration, const float *best_recalls);

/* Allocates zeroed data for the header and shape. */
AnnStatus ann_segment_allocate(AnnQueue *queue, AnnSegment *segment);
/* Stores the header and info, once the other sections are filled. */
AnnStatus ann_segment_seal(AnnQueue *queue, const AnnSegment *segment);
/*
 * ANN_CORRUPT unless this is a segment with this metric and width that is safe to search. Wrong
 * values are for the checksums of its pages to find.
 */
AnnStatus ann_segment_read(AnnQueue *queue, AnnSegmentBytes bytes, AnnMetric metric, uint32_t dims,
                           AnnSegment *segment);

static inline void *ann_segment_section(const AnnSegment *segment, size_t offset)
{
    return segment->data + offset;
}

AnnFlat ann_segment_flat(const AnnSegment *segment);
AnnGraph ann_segment_graph(const AnnSegment *segment);
AnnIvfPq ann_segment_ivfpq(const AnnSegment *segment);

#endif
