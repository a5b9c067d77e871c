/* The inner loops, which are all that differs between SIMD levels. No pointer need be aligned. */
#ifndef ANN_CPU_KERNELS_H
#define ANN_CPU_KERNELS_H

#include <string.h>

#include "device/formulas.h"
#include "protocol/prefetch.h"

/* The widest points that `nearest` takes. */
#define ANN_CPU_NARROW_WIDTH 16

typedef struct AnnMatrix {
    const float *data;
    size_t stride;
    size_t n_rows;
} AnnMatrix;

#define ANN_TILE_GROUPS 8
/* What narrow_scaled makes of a table's largest entry. */
#define ANN_SCALED_PEAK 0x1p15F
#define ANN_BYTE_PEAK 127
#define ANN_BYTE_ZERO 128

/* Whole groups of interleaved codes, as in AnnIvfPq. Places past n_groups repeat a group. */
typedef struct AnnCodeTile {
    const uint32_t *groups[ANN_TILE_GROUPS];
    const uint32_t *next_groups[ANN_TILE_GROUPS]; /* only to be prefetched */
    size_t n_groups;
    uint32_t pq_dim;
    uint32_t pq_bits;
} AnnCodeTile;

#define ANN_PANEL_POINTS 32
#define ANN_STRIP_TARGETS 12
/* The steps that score_strip takes over one cache line of a row. At least ANN_STRIP_TARGETS. */
#define ANN_STRIP_AHEAD 16
#define ANN_LIST_STEP 8

/* The two sides of a pairing, as integers from round_halves. A row is about scale * codes. */
typedef struct AnnPanel {
    int16_t *codes; /* [width / 2][ANN_PANEL_POINTS][2] */
    float scales[ANN_PANEL_POINTS];
    float limits[ANN_PANEL_POINTS];
} AnnPanel;

typedef struct AnnStrip {
    int16_t *codes; /* [ANN_STRIP_TARGETS][width] */
    float scales[ANN_STRIP_TARGETS];
    float norms2[ANN_STRIP_TARGETS];
    const uint16_t *next_rows[ANN_STRIP_AHEAD]; /* only to be prefetched */
} AnnStrip;

typedef struct AnnStripScores {
    float scores[ANN_STRIP_TARGETS][ANN_PANEL_POINTS]; /* by ann_pair_score() under L2 */
    uint32_t close[ANN_STRIP_TARGETS]; /* a bit for each point whose limit is not exceeded */
} AnnStripScores;

typedef struct AnnKernels {
    const char *name;

    /* Between floats and IEEE binary16, rounding to nearest. count is a multiple of 16. */
    void (*narrow)(uint16_t *to, const float *from, size_t count);
    void (*widen)(float *to, const uint16_t *from, size_t count);

    /* to[i * to_stride + j] = a[i] . b[j], and |a[i] - b[j]|^2. Each row of b is read once. */
    void (*dots)(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width);
    void (*distances)(float *to, size_t to_stride, AnnMatrix a, AnnMatrix b, size_t width);
    /* to[i] = query . codewords[i], for a number of dense codewords that is a multiple of 16. */
    void (*table)(float *to, const float *query, const float *codewords, size_t n_codewords,
                  size_t width);
    /* to[q][i] = queries[q] . rows[i], for dense rows whose width is a multiple of 16. */
    void (*half_dots)(float *to, const float *queries, size_t n_queries, const uint16_t *rows,
                      size_t n_rows, size_t width);

    /*
     * to[i] = the sum that ann_flat_hit() wants for row rows[i] of flat. The query is padded and,
     * for signs, rotated. A row's sum does not depend on the other rows.
     */
    void (*row_sums)(float *to, const float *query, const AnnFlat *flat, bool is_l1,
                     const uint32_t *rows, size_t n_rows);

    /* Rounds to multiples of ann_rounding_unit(), and returns it. count is a multiple of 16. */
    float (*round_halves)(int16_t *to, const uint16_t *from, size_t count);
    void (*score_strip)(AnnStripScores *to, const AnnPanel *panel, const AnnStrip *strip,
                        size_t width);
    /* Into a sorted list, which loses its last. A zero precedes it, and it has whole steps. */
    void (*insert)(uint64_t *list, size_t length, uint64_t value);

    /* labels[i] = the first of the centroids that are nearest to points + i * stride. */
    void (*nearest)(uint32_t *labels, const float *points, size_t stride, size_t n_points,
                    const float *centroids, uint32_t n_centroids, size_t width);
    /* The first i with the lowest norms2[i] - 2 * dots[i]. */
    uint32_t (*find_lowest)(const float *dots, const float *norms2, size_t count);
    void (*accumulate)(double *sums, const float *values, size_t count);

    /* sums[r] = the sum over subspaces s of tables[s][code of row r in s] */
    void (*scan)(float *sums, const AnnCodeTile *tile, const float *tables);
    /*
     * The same with 8-bit codes and entries of units[s] * tables[s]. It may fill all of a tile's
     * places. NULL where it would be no faster.
     */
    void (*scan_halves)(float *sums, const AnnCodeTile *tile, const uint16_t *tables,
                        const float *units);
    /* Makes a table of halves, scaled to fit. Returns the unit, which a half of 1 stands for. */
    float (*narrow_scaled)(uint16_t *to, const float *from);
    /*
     * Like scan_halves, with entries of units[s / 4] * (tables[s] - ANN_BYTE_ZERO). There is a
     * table for every byte of a row's words. It is fastest where neighbouring units are equal. NULL
     * where it would be no faster.
     */
    void (*scan_bytes)(float *sums, const AnnCodeTile *tile, const uint8_t *tables,
                       const float *units);
    /*
     * Makes one of its tables, in a form of its own, from halves that the factor brings within
     * ANN_BYTE_PEAK. The first entry is always as it is.
     */
    void (*round_to_bytes)(uint8_t *to, const uint16_t *from, float factor);
    /* A bit for each of 32 keys that is at most the limit. */
    uint32_t (*at_most)(const float *keys, float limit);
} AnnKernels;

/* The finest power of two that keeps halves in 16 bits, and the product of any two rows in 32. */
static inline float ann_rounding_unit(float norm2)
{
    float unit = 0x1p-14F;

    while (norm2 > 46000.0F * 46000.0F * unit * unit && unit < 1)
        unit *= 2;
    return unit;
}

/* Inline, so that each level counts with the instructions that it has. */
static inline __attribute__((always_inline)) float ann_common_bits(const void *a, const void *b,
                                                                   size_t bytes)
{
    uint64_t count = 0;

    for (size_t i = 0; i < bytes; i += sizeof(uint64_t)) {
        uint64_t words[2];

        memcpy(&words[0], (const char *)a + i, sizeof(uint64_t));
        memcpy(&words[1], (const char *)b + i, sizeof(uint64_t));
        count += (uint64_t)__builtin_popcountll(words[0] & words[1]);
    }
    return (float)count;
}

extern const AnnKernels ann_kernels_plain;
#ifdef __x86_64__
extern const AnnKernels ann_kernels_avx2;
extern const AnnKernels ann_kernels_avx512;
#endif

#endif
