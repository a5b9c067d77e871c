/* Sizes and bounds that the engine and every device, kernels included, must agree on. */
#ifndef ANN_FORMULAS_H
#define ANN_FORMULAS_H

#include <math.h>

#include "device/device.h"

#ifdef __CUDACC__
#define ANN_FORMULA static inline __host__ __device__
#define ANN_FLOAT_MAX fmaxf
#else
#define ANN_FORMULA static inline
/* On the host fmaxf is a call, which keeps a loop from vectorising. */
#define ANN_FLOAT_MAX ANN_MAX
#endif

/* Covers what a sum of up to 2^16 terms can lose to underflow. */
#define ANN_UNDERFLOW 0x1p-126F

ANN_FORMULA uint32_t ann_flat_stride(uint32_t dims)
{
    return ANN_ROUND_UP(dims, 16);
}

/* How many floats a query has once it is padded to the length of a row's codes. */
ANN_FORMULA uint32_t ann_flat_width(const AnnFlat *flat)
{
    if (flat->encoding == ANN_ENCODING_SIGNS)
        return ANN_ROUND_UP(flat->dims, 128);
    return flat->encoding == ANN_ENCODING_BITS ? ANN_ROUND_UP(flat->dims, 8)
                                               : ann_flat_stride(flat->dims);
}

ANN_FORMULA uint32_t ann_flat_row_bytes(const AnnFlat *flat)
{
    uint32_t width = ann_flat_width(flat);

    if (flat->encoding == ANN_ENCODING_HALVES)
        return width * 2;
    if (flat->encoding == ANN_ENCODING_SIGNS)
        return width / 8;
    return flat->encoding == ANN_ENCODING_BITS ? width * 4 : width;
}

ANN_FORMULA void *ann_flat_row(const AnnFlat *flat, size_t row)
{
    return (char *)flat->codes + row * ann_flat_row_bytes(flat);
}

/*
 * The rotation before signs are taken. Each round negates some elements of a span and applies an
 * orthonormal Hadamard transform to it. Spans lie at the padded row's two ends in turn.
 */
#define ANN_ROTATION_ROUNDS 4

ANN_FORMULA uint32_t ann_rotation_span(uint32_t width)
{
    uint32_t span = 1;

    while (2 * span <= width)
        span *= 2;
    return span;
}

ANN_FORMULA bool ann_rotation_negates(uint32_t round, uint32_t i)
{
    uint32_t hash = (i * ANN_ROTATION_ROUNDS + round + 1) * 0x9E3779B1U;

    hash = (hash ^ hash >> 15) * 0x85EBCA6BU;
    return (hash ^ hash >> 13) * 0xC2B2AE35U >> 31;
}

/* Adds, to what signs lost, all that float32 can lose in rotating the row and a query. */
ANN_FORMULA float ann_signs_error(float lost, float norm)
{
    return lost + (lost + norm) * 0x1p-12F + ANN_UNDERFLOW;
}

/* Cuts groups into pieces of so many points. Counts them, and writes them unless pieces is NULL. */
static inline size_t ann_cut_groups(AnnGroup *pieces, const AnnGroup *groups, uint32_t n_groups,
                                    size_t piece_points)
{
    size_t count = 0;

    for (size_t g = 0; g < n_groups; g++) {
        for (size_t done = 0; done < groups[g].n_points; done += piece_points, count++) {
            if (!pieces)
                continue;
            pieces[count] = groups[g];
            pieces[count].first_point += done;
            pieces[count].n_points = ANN_MIN(piece_points, groups[g].n_points - done);
        }
    }
    return count;
}

ANN_FORMULA uint32_t ann_stretch_most(uint32_t breadth, float margin, uint32_t limit)
{
    return ANN_MIN(margin > 0 ? ANN_MAX_STRETCH * breadth : breadth, limit);
}

/* What a margin is a share of. Products have no natural zero, but they grow with the query. */
ANN_FORMULA float ann_stretch_unit(AnnScore score, float anchor, float query_norm)
{
    return score == ANN_SCORE_DOT ? query_norm : fmaxf(anchor, 0);
}

ANN_FORMULA float ann_stretch_limit(AnnScore score, float anchor, float query_norm, float margin)
{
    return fmaf(margin, ann_stretch_unit(score, anchor, query_norm), anchor);
}

ANN_FORMULA uint32_t ann_walk_most(const AnnWalk *walk)
{
    return ann_stretch_most(walk->beam, walk->margin, ANN_MAX_BEAM);
}

ANN_FORMULA uint32_t ann_walk_steps(const AnnWalk *walk)
{
    return ANN_MIN(4 * ann_walk_most(walk) / walk->width + 256, 4000);
}

/* Each point has its own order for ties, so that copies of one row do not all pick the same few. */
ANN_FORMULA uint32_t ann_pair_order(uint32_t point, uint32_t target)
{
    return target ^ point * 0x9E3779B1U;
}

/* From the counts of ones in each string and in both. */
ANN_FORMULA float ann_jaccard(float a, float b, float both)
{
    return both > 0 ? 1 - both / (a + b - both) : 1;
}

/* product is that of the two rows' codes. The point's own norm is left out of L2 and Hamming. */
ANN_FORMULA float ann_pair_score(AnnScore score, AnnFlatTerms point, AnnFlatTerms target,
                                 float product)
{
    if (score == ANN_SCORE_JACCARD)
        return ann_jaccard(point.norm2, target.norm2, product);
    return target.norm2 - 2 * point.scale * target.scale * product;
}

ANN_FORMULA bool ann_contains(const uint32_t *rows, uint32_t count, uint32_t row)
{
    uint32_t matches = 0;

    for (uint32_t i = 0; i < count; i++)
        matches += rows[i] == row;
    return matches > 0;
}

/* The better half of the forward edges stay. Reverse edges come next, and then the other half. */
ANN_FORMULA void ann_join_edges(uint32_t *edges, uint32_t degree, const uint32_t *reverse,
                                uint32_t n_reverse)
{
    uint32_t rest[ANN_MAX_DEGREE];
    uint32_t count = 0;

    while (count < degree / 2 && edges[count] != ANN_NO_ROW)
        count++;

    uint32_t n_kept = count;

    for (uint32_t i = n_kept; i < degree; i++)
        rest[i] = edges[i];
    for (uint32_t i = 0; i < n_reverse && count < degree; i++)
        if (!ann_contains(edges, n_kept, reverse[i]))
            edges[count++] = reverse[i];
    for (uint32_t i = n_kept; i < degree && count < degree; i++)
        if (!ann_contains(reverse, n_reverse, rest[i]))
            edges[count++] = rest[i];
}

ANN_FORMULA uint32_t ann_pq_words(uint32_t pq_dim, uint32_t pq_bits)
{
    return ANN_DIV_CEIL(pq_dim * pq_bits, 32);
}

/* The relative error of a float32 sum of n products in any order, even where adders truncate. */
ANN_FORMULA float ann_sum_error(uint32_t n)
{
    return (float)(n + 16) * 0x1p-23F;
}

/*
 * Bounds a packed row's score. dot is the float32 product of its halves with a copy of the query
 * that is within query_error of it. Terms are grouped so that a loop over pairs of rows and queries
 * can hoist all but a few multiply-adds.
 */
ANN_FORMULA AnnHit ann_flat_bounds(AnnScore score, uint32_t dims, float query_norm,
                                   float query_error, float dot, AnnFlatTerms terms, uint32_t row)
{
    float norm = sqrtf(terms.norm2 + ANN_UNDERFLOW) + terms.error;
    float row_error = terms.error + ann_sum_error(dims) * norm;
    float margin = query_error * norm + ANN_UNDERFLOW + query_norm * row_error;
    AnnHit hit;

    hit.key = -(margin + dot * terms.scale);
    hit.slack = 2 * margin;
    if (score == ANN_SCORE_L2) {
        float query_norm2 = query_norm * query_norm;
        float shrink = 1 - 0x1p-20F;

        hit.key = query_norm2 * shrink + terms.norm2 * shrink + 2 * hit.key;
        hit.slack = 2 * hit.slack + (query_norm2 + terms.norm2) * 0x1p-19F;
    }
    hit.row = row;
    return hit;
}

/* What scoring needs to know of a query that stays in float32. */
typedef struct AnnScoring {
    AnnScore score;
    bool estimates;
    uint32_t dims;
    float query_norm; /* rounded up; for bits, the count of ones */
} AnnScoring;

/* sum is the product of the query with the row's codes, or under L1 their distance. */
ANN_FORMULA AnnHit ann_flat_hit(AnnScoring scoring, float sum, AnnFlatTerms terms, uint32_t row)
{
    float query_norm = scoring.query_norm;
    AnnHit hit = {sum, 0, row};

    if (scoring.score == ANN_SCORE_HAMMING) {
        hit.key = query_norm + terms.norm2 - 2 * sum;
    } else if (scoring.score == ANN_SCORE_JACCARD) {
        hit.key = ann_jaccard(query_norm, terms.norm2, sum) - 0x1p-22F;
        hit.slack = 0x1p-21F;
    } else if (scoring.estimates) {
        if (scoring.score == ANN_SCORE_DOT)
            hit.key = -sum * terms.scale;
        else if (scoring.score == ANN_SCORE_L2)
            hit.key = query_norm * query_norm + terms.norm2 - 2 * (sum * terms.scale);
        hit.slack = INFINITY;
    } else if (scoring.score == ANN_SCORE_L1) {
        float span = query_norm + sqrtf(terms.norm2 + ANN_UNDERFLOW) + terms.error;
        float margin =
            sqrtf((float)scoring.dims) * (terms.error + ann_sum_error(scoring.dims) * span);

        hit.key = sum - margin;
        hit.slack = 2 * margin;
    } else {
        /* Products that underflow act like a small error in the query. */
        float query_error = query_norm < 0x1p-80F ? ANN_UNDERFLOW : query_norm * 0x1p-40F;

        hit =
            ann_flat_bounds(scoring.score, scoring.dims, query_norm, query_error, sum, terms, row);
    }
    return hit;
}

/* Bounds a row's score from below, given its float32 estimate and its list's reach. */
ANN_FORMULA float ann_pq_lower_bound(AnnScore score, uint32_t rot_dim, float query_norm,
                                     float reach, float estimate, float error)
{
    /* Rounding in the sums, and a rotation that keeps lengths only to float32 precision. */
    float rounding = 2 * ann_sum_error(rot_dim + 64);

    if (score == ANN_SCORE_DOT)
        return estimate - query_norm * (error + rounding * reach) - ANN_UNDERFLOW;

    float span = query_norm + reach;
    float decoded = sqrtf(ANN_FLOAT_MAX(estimate - rounding * span * span - ANN_UNDERFLOW, 0));
    float distance = ANN_FLOAT_MAX(decoded - error - rounding * span, 0);

    return distance * distance;
}

#endif
