#include "protocol/row.h"

#include <math.h>
#include <string.h>

#define LANES 16

/* In double, where no float's square overflows. Independent lanes let the compiler vectorise. */
static double row_norm(const float *row, uint32_t dims)
{
    double lanes[LANES] = {};
    double sum = 0;
    size_t i = 0;

    for (; i + LANES <= dims; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            lanes[lane] += (double)row[i + lane] * row[i + lane];
    for (; i < dims; i++)
        sum += (double)row[i] * row[i];
    for (size_t lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sqrt(sum);
}

AnnRowClass ann_row_prepare(AnnMetric metric, float *row, uint32_t dims)
{
    if (ann_metric_is_bitwise(metric))
        return ANN_ROW_RANKED;

    double norm = row_norm(row, dims);

    if (!(norm <= ANN_MAX_RANKED_NORM))
        return ANN_ROW_WILD;
    if (metric != ANN_METRIC_COSINE)
        return ANN_ROW_RANKED;
    if (norm < ANN_MIN_COSINE_NORM)
        return norm == 0 ? ANN_ROW_BLANK : ANN_ROW_WILD;

    float inverse = (float)(1 / norm);

    for (size_t i = 0; i < dims; i++)
        row[i] *= inverse;
    return ANN_ROW_RANKED;
}

void ann_row_from_halves(float *row, const uint16_t *halves, uint32_t dims)
{
    /* Moving the fields into place and rebiasing by a product is exact for all finite halves. */
    for (size_t i = 0; i < dims; i++) {
        uint32_t bits = (uint32_t)(halves[i] & 0x8000) << 16 | (uint32_t)(halves[i] & 0x7FFF) << 13;
        float value;

        memcpy(&value, &bits, sizeof(value));
        row[i] = value * 0x1p112F;
    }
}
