/* Sizes and bounds that the engine and every device, kernels included, must agree on. */
#ifndef ANN_FORMULAS_H
#define ANN_FORMULAS_H

#include <math.h>

#include "device/device.h"

#ifdef __CUDACC__
#define ANN_FORMULA static inline __host__ __device__
#else
#define ANN_FORMULA static inline
#endif

/* Covers what a sum of up to 2^16 terms can lose to underflow. */
#define ANN_UNDERFLOW 0x1p-126F

ANN_FORMULA uint32_t ann_flat_stride(uint32_t dims)
{
    return ANN_ROUND_UP(dims, 16);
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

/* Bounds a row's score from below, given its float32 estimate and its list's reach. */
ANN_FORMULA float ann_pq_lower_bound(AnnScore score, uint32_t rot_dim, float query_norm,
                                     float reach, float estimate, float error)
{
    /* Rounding in the sums, and a rotation that keeps lengths only to float32 precision. */
    float rounding = 2 * ann_sum_error(rot_dim + 64);

    if (score == ANN_SCORE_DOT)
        return estimate - query_norm * (error + rounding * reach) - ANN_UNDERFLOW;

    float span = query_norm + reach;
    float decoded = sqrtf(fmaxf(estimate - rounding * span * span - ANN_UNDERFLOW, 0));
    float distance = fmaxf(decoded - error - rounding * span, 0);

    return distance * distance;
}

#endif
