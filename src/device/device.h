/*
 * What the engine asks of a device. The CPU and CUDA devices each fill in one AnnDevice, and the
 * conformance suite holds both to the contracts written here.
 *
 * Pointers are to device memory unless they say "host". Matrices are row-major, and strides count
 * elements. Any count may be zero.
 *
 * Work goes through a queue, which one thread uses at a time and which runs it in order. A failure
 * stays in queue->error and turns later operations, other than release and unpin, into no-ops until
 * the caller clears it, so callers check only where they need a result.
 */
#ifndef ANN_DEVICE_H
#define ANN_DEVICE_H

#include "protocol/status.h"
#include "protocol/types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct AnnDevice AnnDevice;

/* A device embeds this at the start of its own queue type. */
typedef struct AnnQueue {
    const AnnDevice *device;
    AnnError error;
    /* Its work is errands that the device refused, so it is no reason to refuse more. */
    bool stands_in;
} AnnQueue;

/* Row i starts at data + stride * (index ? index[i] : i). A stride of 0 repeats one row. */
typedef struct AnnRows {
    float *data;
    size_t stride;
    const uint32_t *index;
} AnnRows;

/* A run of points that chooses among a run of centroids. */
typedef struct AnnGroup {
    size_t first_point;
    size_t n_points;
    uint32_t first_centroid;
    uint32_t n_centroids;
} AnnGroup;

/* How a device scores row y for query q. Lower is nearer. */
typedef enum AnnScore {
    ANN_SCORE_L2,  /* |q - y|^2 */
    ANN_SCORE_DOT, /* -(q . y) */
    ANN_SCORE_L1,  /* the sum of |q[i] - y[i]|; not for ANN_ENCODING_SIGNS */
    /* These are for ANN_ENCODING_BITS, which has no others. */
    ANN_SCORE_HAMMING,
    ANN_SCORE_JACCARD,
} AnnScore;

#define ANN_NO_ROW UINT32_MAX

typedef struct AnnHit {
    float key;
    float slack; /* the true score lies in [key, key + slack]; INFINITY where that is unknown */
    uint32_t row;
} AnnHit;

/*
 * A batch of searches. Each query gets the k live rows with the lowest keys, ordered by key and
 * then by row. Places left over have row ANN_NO_ROW. k has no upper limit. A query's hits do not
 * depend on what else is in its batch, beyond rounding. Norms of queries and rows are at most 2^62.
 */
typedef struct AnnBatch {
    AnnScore score;
    const float *queries; /* host, [n_queries][dims] */
    uint32_t n_queries;
    uint32_t k;
    const uint32_t *dead; /* bit r % 32 of word r / 32 hides row r; NULL hides none */
    AnnHit *hits;         /* host, [n_queries][k] */
    bool estimates;       /* keys are estimates, not bounds; for flats of a coarse encoding */
} AnnBatch;

/* Row y is stored as codes h, and is about scale * h. */
typedef enum AnnEncoding : uint32_t {
    ANN_ENCODING_HALVES, /* of magnitude at most 1, and the scale is a power of two */
    ANN_ENCODING_BYTES,  /* signed */
    /*
     * Bit i % 8 of byte i / 8 is set for -1 and clear for 1. They are the signs of y after the
     * rotation in formulas.h, and the scale is the one that leaves products unbiased.
     */
    ANN_ENCODING_SIGNS,
    ANN_ENCODING_BITS, /* the row itself, which is a bit string; norm2 counts its ones */
} AnnEncoding;

static inline bool ann_encoding_is_coarse(AnnEncoding encoding)
{
    return encoding == ANN_ENCODING_BYTES || encoding == ANN_ENCODING_SIGNS;
}

typedef struct AnnFlatTerms {
    float norm2; /* |y|^2, summed in double */
    float scale;
    float error; /* at least |y - scale * h| */
} AnnFlatTerms;

/* Rows for exact search. */
typedef struct AnnFlat {
    uint32_t dims;
    uint32_t n_rows;
    void *codes;         /* [n_rows][ann_flat_row_bytes()], zero padded, 16-byte aligned */
    AnnFlatTerms *terms; /* [n_rows] */
    AnnEncoding encoding;
} AnnFlat;

#define ANN_MAX_ROOTS 256

/* Rows, fewer than 2^31, with edges between them and a tree of places to start from. */
typedef struct AnnGraph {
    AnnFlat flat;
    uint32_t degree;
    uint32_t n_roots;
    uint32_t *edges;        /* [n_rows][degree]; ANN_NO_ROW where there is none */
    uint32_t *entries;      /* lists of rows: first the roots, then each root's children */
    uint32_t *entry_starts; /* [n_roots + 2] */
} AnnGraph;

/*
 * A search with a margin stretches to as many as ann_stretch_most() rows or lists, while their keys
 * are at most ann_stretch_limit() of an anchor's. A query that is far from the rows sees many at
 * about the same distance, and so gets the effort that it needs. A margin of 0 never stretches.
 */
#define ANN_MAX_STRETCH 6

#define ANN_OPENED_ROOTS 4
#define ANN_STEP_ROWS 1024

/*
 * A walk keeps the `beam` lowest rows that it has scored, or stretches. It scores the roots, then
 * the children of the ANN_OPENED_ROOTS lowest. Each step then takes the `width` lowest rows in the
 * beam that no step has taken, and scores the ends of their edges, until none is left or
 * ann_walk_steps() are done. Dead rows are walked through like any other. The hits are the lowest
 * live rows in the beam.
 */
typedef struct AnnWalk {
    uint32_t beam;           /* ANN_OPENED_ROOTS to ANN_MAX_BEAM */
    uint32_t width;          /* 1 to ANN_MAX_SEARCH_WIDTH, and at most ANN_STEP_ROWS / degree */
    const uint32_t *avoided; /* host: for each query, a row that is never scored; or NULL */
    float margin;
    uint32_t anchor; /* a place in the beam, from 0 */
} AnnWalk;

/* One query, whose k is 1 to walk.beam. A degree of 0 asks for what flat_search would give. */
typedef struct AnnErrand {
    AnnGraph graph;
    AnnWalk walk;
    AnnBatch batch;       /* its hits are not used */
    uint32_t lifetime_ms; /* how long the device should stay ready for another */
} AnnErrand;

typedef enum AnnProgress {
    ANN_PROGRESS_MADE,
    ANN_PROGRESS_LATER,   /* ask again */
    ANN_PROGRESS_REFUSED, /* use a queue instead */
} AnnProgress;

/*
 * In each group, every point looks for its nearest among a run of targets: the group's "centroids".
 * Runs are positions in point_rows and target_rows, or rows where those are NULL. No row is a point
 * twice, or a target twice in one run. Both sides are halves under L2, or bits.
 */
typedef struct AnnPairing {
    AnnScore score;
    AnnFlat points;
    AnnFlat targets; /* if they have the points' codes, no row is paired with itself */
    const uint32_t *point_rows;
    const uint32_t *target_rows;
    const AnnGroup *groups; /* host */
    uint32_t n_groups;
    uint32_t k; /* 1 to ANN_MAX_NEIGHBOURS */
} AnnPairing;

/* A table of labels, of which the first `width` columns count. ANN_NO_ROW is no label. */
typedef struct AnnLabels {
    const uint32_t *data;
    uint32_t n_rows;
    uint32_t width;
    uint32_t stride;
    uint32_t n_labels;
} AnnLabels;

/* With residual r = R(y - c) for centroid c, and its decoded code d: */
typedef struct AnnPqTerms {
    float bias;  /* |d|^2 + 2 Rc . d, so the L2 estimate is |q - c|^2 + bias - 2 Rq . d */
    float error; /* at least |r - d| */
} AnnPqTerms;

#define ANN_PQ_GROUP_ROWS 32

/*
 * Rows as product-quantised residuals, sorted by list. rot_dim = pq_dim * pq_len >= dims.
 *
 * The rotation R is block diagonal and keeps lengths. Its output j is the product of row j with the
 * inputs from j / rot_block * rot_block on; inputs from dims on are zero. Without a rotation,
 * output j is input j.
 *
 * A row's code is a little-endian bit string with subspace s in bits [s * pq_bits, (s + 1) *
 * pq_bits), zero padded to whole words. Rows are interleaved in groups that ignore list borders:
 * word w of row r is codes[(r / 32 * ann_pq_words() + w) * 32 + r % 32]. The last group is whole.
 */
typedef struct AnnIvfPq {
    uint32_t dims;
    uint32_t n_rows;
    uint32_t n_lists;
    uint32_t pq_dim;
    uint32_t pq_len;
    uint32_t pq_bits; /* 4 to 8 */
    uint32_t rot_block;
    uint32_t longest_list;
    AnnCodebookKind codebook_kind;
    const float *centroids;      /* [n_lists][dims] */
    const float *rotation;       /* [rot_dim][rot_block], or NULL */
    const float *codebooks;      /* [pq_dim or n_lists][1 << pq_bits][pq_len] */
    const uint32_t *list_starts; /* [n_lists + 1]; a list may be empty */
    const float *list_reach;     /* [n_lists], at least |c| + |r| + |r - d| for each of its rows */
    uint32_t *codes;
    AnnPqTerms *terms; /* [n_rows] */
} AnnIvfPq;

typedef struct AnnProbe {
    /*
     * Exact: all lists are read at full precision, and each key is a strict lower bound on the
     * score, from ann_pq_lower_bound(). Otherwise each key is the estimate. Slack is INFINITY.
     */
    bool exact;
    uint32_t n_probes; /* at most n_lists; the lists whose centroids have the lowest scores */
    /*
     * The least precision allowed for lookup tables and for their sums. Narrow tables are scaled
     * for each query, so no data overflows them. The device resolves ANN_DTYPE_AUTO to the fastest
     * type that is at least fp16 for tables, and to fp32 for sums. Unless tables are fp32, it may
     * first rule rows out by products of halves.
     */
    AnnDtype lut_dtype;
    AnnDtype distance_dtype;
    float margin; /* the anchor is the first list */
} AnnProbe;

static inline AnnProbe ann_exact_probe(uint32_t n_lists)
{
    AnnProbe probe = {true, n_lists, ANN_DTYPE_FP32, ANN_DTYPE_FP32, 0};

    return probe;
}

struct AnnDevice {
    char name[96];
    bool is_gpu;
    size_t memory_bytes;

    AnnQueue *(*queue_open)(const AnnDevice *device, AnnError *error);
    void (*queue_close)(AnnQueue *queue);
    /* Waits for the queue's work, after which other queues see its effects. */
    AnnStatus (*finish)(AnnQueue *queue);

    /* Memory is 256-byte aligned and may be released through any queue. NULL on failure. */
    void *(*alloc)(AnnQueue *queue, size_t bytes);
    /* Like realloc: keeps the first kept_bytes, and on failure leaves the old block valid. */
    void *(*resize)(AnnQueue *queue, void *block, size_t kept_bytes, size_t bytes);
    void (*release)(AnnQueue *queue, void *block);
    void (*zero)(AnnQueue *queue, void *block, size_t bytes);
    /* Both return once the host memory is no longer in use. */
    void (*upload)(AnnQueue *queue, void *to, const void *host_from, size_t bytes);
    AnnStatus (*download)(AnnQueue *queue, void *host_to, const void *from, size_t bytes);
    /* A hint that many transfers will use this host memory. Never fails. */
    void (*pin)(AnnQueue *queue, void *host, size_t bytes);
    void (*unpin)(AnnQueue *queue, void *host);

    /*
     * to[i] = a_weight * a[i] + b_weight * b[i], for rows of the given width. b.data may be NULL.
     * A row of `to` may be the same row of a or b, but no other row that is read.
     */
    void (*combine)(AnnQueue *queue, AnnRows to, AnnRows a, float a_weight, AnnRows b,
                    float b_weight, size_t n_rows, uint32_t width);
    /* norms2[i] = |rows[i]|^2 */
    void (*norms)(AnnQueue *queue, float *norms2, AnnRows rows, size_t n_rows, uint32_t width);
    /* to[i][j] = a[i] . b[j], in full float32. No operand has an index. */
    void (*products)(AnnQueue *queue, AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b,
                     uint32_t width);
    /* to[j][k] = the sum over i of rows[i][j] * rows[i][k]: dense, both triangles. No index. */
    void (*gram)(AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width);

    /*
     * labels[i] = the number, among all centroids, of the nearest by L2 in point i's group, as far
     * as float32 products can tell. Both matrices are dense. There may be one large group, or
     * thousands with a width of 1 to 16. A group with points has centroids.
     */
    void (*assign)(AnnQueue *queue, uint32_t *labels, const float *points, const float *centroids,
                   uint32_t width, const AnnGroup *host_groups, uint32_t n_groups);
    /*
     * Moves each centroid to the mean of its points, and gives their count and the highest
     * numbered of them. A centroid without points stays, and its member is undefined.
     */
    void (*average)(AnnQueue *queue, float *centroids, uint32_t *counts, uint32_t *members,
                    uint32_t n_centroids, const float *points, const uint32_t *labels,
                    size_t n_points, uint32_t width);

    /* Fills rows [first_row, first_row + n_rows) of flat from dense rows. */
    void (*flat_pack)(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                      uint32_t n_rows);
    /* Each key is a strict lower bound on the score of the row as it was before packing. */
    AnnStatus (*flat_search)(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch);

    /*
     * Fills codes and terms of rows [first_row, first_row + n_rows), from dense rotated residuals
     * and the list of each. first_row is a multiple of ANN_PQ_GROUP_ROWS. rotated_centroids is
     * [n_lists][rot_dim].
     */
    void (*pq_encode)(AnnQueue *queue, const AnnIvfPq *index, uint32_t first_row,
                      const float *residuals, const uint32_t *lists, uint32_t n_rows,
                      const float *rotated_centroids);
    AnnStatus (*pq_search)(AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                           const AnnBatch *batch);

    /*
     * nearest[row] = the rows of that point's k nearest targets, by ann_pair_score() and then by
     * ann_pair_order(), padded with ANN_NO_ROW. Rows that are in no group are left alone.
     */
    void (*pair)(AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing);
    /*
     * counts[l] = how often label l occurs. Unless starts is NULL, also lists the rows that have it
     * in rows[starts[l]] to rows[starts[l + 1] - 1], lowest column first, as far as there is room.
     */
    void (*invert)(AnnQueue *queue, uint32_t *counts, uint32_t *rows, const uint32_t *starts,
                   const AnnLabels *labels);
    /*
     * Row u's edge number j, to v, has a detour through each earlier edge whose end has v among its
     * own first j. edges[u] = the `degree` with the fewest, by that count and then by number.
     * nearest is [n_rows][k] as pair gives it, and degree is at most k.
     */
    void (*prune)(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *nearest,
                  uint32_t k, uint32_t n_rows);
    /* ann_join_edges() for each row, with its count of reverse[n_rows][room]. room <= degree. */
    void (*join)(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *reverse,
                 const uint32_t *counts, uint32_t room, uint32_t n_rows);
    /* Keys and slack are as flat_search's. */
    AnnStatus (*graph_search)(AnnQueue *queue, const AnnGraph *graph, const AnnWalk *walk,
                              const AnnBatch *batch);

    /*
     * Errands are searches that bypass the queue's order, and neither call waits for the device.
     * post copies the query. All else that the errand names must stay as it is until collect has
     * given the k hits or refused, and then the ticket is spent.
     */
    AnnProgress (*post)(AnnQueue *queue, const AnnErrand *errand, void **ticket);
    AnnProgress (*collect)(AnnQueue *queue, void *ticket, AnnHit *host_hits);
};

typedef enum AnnSimd {
    ANN_SIMD_PLAIN, /* the reference */
    ANN_SIMD_AVX2,
    ANN_SIMD_AVX512,
} AnnSimd;

/* The best level that this processor has. */
AnnSimd ann_cpu_best_simd(void);
/* Devices live as long as the process. simd is at most ann_cpu_best_simd(). */
const AnnDevice *ann_cpu_open(AnnSimd simd);

/* The one symbol of ann-cuda.so. Returns NULL and ANN_NO_DEVICE where there is no usable GPU. */
typedef const AnnDevice *AnnCudaOpen(AnnError *error);
#define ANN_CUDA_OPEN_SYMBOL "ann_cuda_open"

#ifdef __cplusplus
}
#endif

#endif
