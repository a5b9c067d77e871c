/* The vocabulary that backends, the engine and the devices share. Enum values are stored. */
#ifndef ANN_TYPES_H
#define ANN_TYPES_H

#include <stddef.h>
#include <stdint.h>

#define ANN_MAX_DIMS 16000
#define ANN_MAX_BITS 64000
#define ANN_MAX_LISTS 65536
#define ANN_MIN_PQ_BITS 4
#define ANN_MAX_PQ_BITS 8
/* With fewer rows there is too little to train on, and exact search is as fast. */
#define ANN_MIN_TRAINED_ROWS 2048
#define ANN_MIN_DEGREE 4
#define ANN_MAX_DEGREE 128
#define ANN_MAX_NEIGHBOURS 256
#define ANN_MAX_BEAM 2048
#define ANN_MAX_SEARCH_WIDTH 64

#define ANN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define ANN_MAX(a, b) ((a) > (b) ? (a) : (b))
#define ANN_DIV_CEIL(a, b) (((a) + (b) - 1) / (b))
#define ANN_ROUND_UP(a, b) (ANN_DIV_CEIL(a, b) * (b))

/*
 * The SQL operator's distance: |a - b|, -(a . b), 1 - cos(a, b), the sum of |a[i] - b[i]|, or one
 * between bit strings. A row of bits is zero padded, and each of its "floats" holds 32 of them.
 */
typedef enum AnnMetric : uint32_t {
    ANN_METRIC_L2 = 1,
    ANN_METRIC_INNER_PRODUCT = 2,
    ANN_METRIC_COSINE = 3,
    ANN_METRIC_L1 = 4,
    ANN_METRIC_HAMMING = 5,
    ANN_METRIC_JACCARD = 6,
} AnnMetric;

#define ANN_LAST_METRIC ANN_METRIC_JACCARD

static inline bool ann_metric_is_bitwise(AnnMetric metric)
{
    return metric == ANN_METRIC_HAMMING || metric == ANN_METRIC_JACCARD;
}

/* An index consists of parts: logs, which grow, and segments, which do not. */
typedef enum AnnPartKind : uint32_t {
    ANN_PART_LOG = 1,
    ANN_PART_FLAT = 2,
    ANN_PART_IVFPQ = 3,
    ANN_PART_GRAPH = 4,
} AnnPartKind;

/* A heap tuple's address, with ItemPointerData's layout. */
typedef struct AnnTid {
    uint16_t block_high;
    uint16_t block_low;
    uint16_t offset;
} AnnTid;

typedef enum AnnRowClass : uint16_t {
    /* Has a vector that a device can rank. */
    ANN_ROW_RANKED = 0,
    /* The operator may overflow or underflow on it, so it is a candidate for every query. */
    ANN_ROW_WILD = 1,
    /* NULL, or zero under cosine: sorts after every number, and no search returns it. */
    ANN_ROW_BLANK = 2,
} AnnRowClass;

/* The log's unit, also used to send rows to a build. Ranked entries precede dims floats. */
typedef struct AnnEntry {
    AnnTid tid;
    AnnRowClass row_class;
} AnnEntry;

typedef enum AnnCodebookKind : uint32_t {
    ANN_CODEBOOK_AUTO = 0,
    ANN_CODEBOOK_SUBSPACE = 1, /* one codebook for each subspace, shared by all lists */
    ANN_CODEBOOK_CLUSTER = 2,  /* one codebook for each list, shared by all subspaces */
} AnnCodebookKind;

typedef enum AnnRotation : uint32_t {
    ANN_ROTATION_AUTO = 0,
    ANN_ROTATION_PCA = 1,
    ANN_ROTATION_RANDOM = 2,
    ANN_ROTATION_NONE = 3,
} AnnRotation;

typedef enum AnnDtype : uint32_t {
    ANN_DTYPE_AUTO = 0,
    ANN_DTYPE_FP32 = 1,
    ANN_DTYPE_FP16 = 2,
    ANN_DTYPE_FP8 = 3,
} AnnDtype;

typedef enum AnnQuantization : uint32_t {
    ANN_QUANTIZATION_AUTO = 0,
    ANN_QUANTIZATION_FP16 = 1,
    ANN_QUANTIZATION_INT8 = 2,
    ANN_QUANTIZATION_BINARY = 3,
} AnnQuantization;

/* Index options. Zero means automatic; a value that the data cannot support is lowered. */
typedef struct AnnBuildOptions {
    uint32_t n_lists;
    uint32_t pq_dim;
    uint32_t pq_bits;
    AnnCodebookKind codebook_kind;
    AnnRotation rotation;
    uint32_t kmeans_n_iters;
    float kmeans_trainset_fraction;
    uint32_t graph_degree;
    uint32_t intermediate_graph_degree;
    AnnQuantization quantization;
} AnnBuildOptions;

/* What one round of a scan asks for. Zero means automatic, except in the first two fields. */
typedef struct AnnSearchParams {
    uint32_t k;          /* rows that the round should be able to hand out */
    float target_recall; /* 1 asks for an exact round */
    uint32_t n_probes;
    float refine_ratio;
    AnnDtype lut_dtype;
    AnnDtype distance_dtype;
    uint32_t itopk_size;
    uint32_t search_width;
} AnnSearchParams;

typedef enum AnnCandidateKind : uint16_t {
    ANN_CANDIDATE_BOUNDED = 0,   /* the operator's result is certain to lie in [lower, upper] */
    ANN_CANDIDATE_ESTIMATED = 1, /* lower is only an estimate, and upper is infinite */
} AnnCandidateKind;

/* A row that may be near a query. Distances are in the SQL operator's units. */
typedef struct AnnCandidate {
    AnnTid tid;
    AnnCandidateKind kind;
    float lower; /* -INFINITY for a wild row; never NaN */
    float upper; /* INFINITY where unknown */
} AnnCandidate;

static_assert(sizeof(AnnTid) == 6, "stored layout");
static_assert(sizeof(AnnEntry) == 8, "stored layout");
static_assert(sizeof(AnnBuildOptions) == 40, "message layout");
static_assert(sizeof(AnnSearchParams) == 32, "message layout");
static_assert(sizeof(AnnCandidate) == 16, "message layout");

static inline size_t ann_entry_bytes(const AnnEntry *entry, uint32_t dims)
{
    return sizeof(AnnEntry) + (entry->row_class == ANN_ROW_RANKED ? dims * sizeof(float) : 0);
}

#endif
