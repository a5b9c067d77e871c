/* Turns a SQL value's elements into the row that the engine sees, for entries and queries alike. */
#ifndef ANN_ROW_H
#define ANN_ROW_H

#include "protocol/types.h"

/*
 * A ranked row's norm is at most 2^60, so no float32 distance between two of them overflows. Under
 * cosine it was at least 2^-56, so the operator's sums of squares did not lose it to underflow.
 */
#define ANN_MAX_RANKED_NORM 0x1p60
#define ANN_MIN_COSINE_NORM 0x1p-56

/* Classifies a row and, under cosine, scales a ranked one to unit length in place. */
AnnRowClass ann_row_prepare(AnnMetric metric, float *row, uint32_t dims);

/* Widens IEEE binary16 elements. */
void ann_row_from_halves(float *row, const uint16_t *halves, uint32_t dims);

#endif
