#include "engine/frame.h"

#include <float.h>
#include <string.h>

#include "device/formulas.h"
#include "engine/support/sampling.h"
#include "engine/support/scope.h"
#include "protocol/row.h"

/* The relative error of one float32 operation. */
#define ROUNDING 0x1p-24
/* Leaves room for residuals and decoded rows below the device's limit of 2^62. */
#define MAX_SCALED_NORM 0x1p50
/* A median of ranked rows has a norm below 1.5 * 2^60, so at a scale of 1 ranked queries fit. */
#define MAX_QUERY_NORM 0x3p60

static double dot(const float *a, const float *b, size_t dims)
{
    double sum = 0;

#pragma omp simd reduction(+ : sum) simdlen(8)
    for (size_t i = 0; i < dims; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* Counting needs no branch, so for a few values it beats sorting. */
static float median(const float *values, size_t count)
{
    for (size_t i = 0; i + 1 < count; i++) {
        uint32_t n_below = 0;
        uint32_t n_within = 0;

        for (size_t j = 0; j < count; j++) {
            n_below += values[j] < values[i];
            n_within += values[j] <= values[i];
        }
        if (n_below <= count / 2 && count / 2 < n_within)
            return values[i];
    }
    return values[ANN_MAX(count, 1) - 1];
}

double ann_frame_norm(const AnnFrame *frame, const float *vector)
{
    return sqrt(dot(vector, vector, frame->dims));
}

void ann_frame_restore(AnnFrame *frame, float *centre)
{
    frame->centre = centre;
    frame->centre_norm = ann_frame_norm(frame, centre);
}

/* Medians, since one outlier would drag a mean away from all the other rows. */
void ann_frame_centre(AnnFrame *frame, const float *rows, size_t n_rows)
{
    size_t count = ANN_MIN(n_rows, ANN_FRAME_SAMPLE);
    float column[ANN_FRAME_SAMPLE] = {};

    for (size_t i = 0; i < frame->dims; i++) {
        for (size_t r = 0; r < count; r++)
            column[r] = rows[r * n_rows / count * frame->dims + i];
        frame->centre[i] = ann_metric_is_bitwise(frame->metric) ? 0 : median(column, count);
    }
    ann_frame_restore(frame, frame->centre);
}

void ann_frame_row(const AnnFrame *frame, float *to, const float *row)
{
    const AnnFrame copy = *frame;

    if (ann_metric_is_bitwise(copy.metric)) {
        memmove(to, row, sizeof(float) * copy.dims);
        return;
    }
#pragma omp simd
    for (size_t i = 0; i < copy.dims; i++)
        to[i] = (row[i] - copy.centre[i]) * copy.scale;
}

/* Brings a typical row to about unit length, as far as the longest allows. */
static void choose_scale(AnnFrame *frame, float *sample, const float *norms2, size_t n_rows)
{
    float lengths[ANN_FRAME_SAMPLE] = {1};
    size_t count = 0;
    float longest2 = ANN_UNDERFLOW;

    frame->scale = 1;
    for (size_t r = 0; r < ANN_FRAME_SAMPLE; r++) {
        float *row = sample + r * frame->dims;

        ann_frame_row(frame, row, row);

        float length = (float)ann_frame_norm(frame, row);

        if (length > 0)
            lengths[count++] = length;
    }
#pragma omp simd reduction(max : longest2) simdlen(16)
    for (size_t r = 0; r < n_rows; r++)
        longest2 = ANN_MAX(longest2, norms2[r]);

    double limit = MAX_SCALED_NORM / (sqrtf(longest2) + frame->centre_norm);

    frame->scale = ldexpf(1, ilogb(fmin(1.0 / median(lengths, count), limit)));
}

AnnStatus ann_frame_fit(AnnQueue *queue, AnnFrame *frame, float *rows, uint32_t n_rows)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t dims = frame->dims;
    AnnRows all = ann_rows(rows, dims, nullptr);
    AnnRandom random = {};
    uint32_t picks[ANN_FRAME_SAMPLE];

    if (ann_metric_is_bitwise(frame->metric))
        return queue->error.status;
    for (size_t i = 0; i < ANN_FRAME_SAMPLE; i++)
        picks[i] = ann_random_below(&random, n_rows);

    const uint32_t *index = ann_scope_upload(&scope, picks, sizeof(picks));
    float *sample = ann_scope_device(&scope, sizeof(float) * ANN_FRAME_SAMPLE * dims);
    float *norms2 = ann_scope_device(&scope, sizeof(float) * n_rows);

    ann_copy_rows(queue, ann_rows(sample, dims, nullptr), ann_rows(rows, dims, index),
                  ANN_FRAME_SAMPLE, dims);
    queue->device->norms(queue, norms2, all, n_rows, dims);
    sample = ann_scope_download(&scope, sample, sizeof(float) * ANN_FRAME_SAMPLE * dims);
    norms2 = ann_scope_download(&scope, norms2, sizeof(float) * n_rows);
    if (queue->error.status)
        return queue->error.status;

    ann_frame_centre(frame, sample, ANN_FRAME_SAMPLE);
    choose_scale(frame, sample, norms2, n_rows);

    const float *centre = ann_scope_upload(&scope, frame->centre, sizeof(float) * dims);

    queue->device->combine(queue, all, all, frame->scale, ann_rows(centre, 0, nullptr),
                           -frame->scale, n_rows, dims);
    return queue->error.status;
}

/* The relative error of the operator's float32 sum in any order, with room for framing a row. */
static double operator_error(const AnnFrame *frame)
{
    return (frame->dims + 8) * ROUNDING * 1.002;
}

/* What that sum can lose to underflow. */
static double operator_underflow(const AnnFrame *frame)
{
    return frame->dims * 0x1p-149;
}

/*
 * The error of an inner product grows with the row's norm, which a hit does not tell us. Charging
 * it to the row's packing error has the device cover it, in the order of its keys.
 */
AnnStatus ann_frame_pack(AnnQueue *queue, const AnnFrame *frame, const AnnFlat *flat,
                         uint32_t first_row, const float *rows, uint32_t n_rows)
{
    queue->device->flat_pack(queue, flat, first_row, rows, n_rows);
    if (frame->metric != ANN_METRIC_INNER_PRODUCT)
        return queue->error.status;

    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t bytes = n_rows * sizeof(AnnFlatTerms);
    AnnFlatTerms *terms = ann_scope_download(&scope, flat->terms + first_row, bytes);

    for (size_t i = 0; terms && i < n_rows; i++)
        terms[i].error += (float)operator_error(frame) * sqrtf(terms[i].norm2 + ANN_UNDERFLOW);
    queue->device->upload(queue, flat->terms + first_row, terms, bytes);
    return queue->error.status;
}

/* Likewise: ann_pq_lower_bound() allows four times operator_error() for each unit of reach. */
float ann_frame_reach_factor(const AnnFrame *frame)
{
    return frame->metric == ANN_METRIC_INNER_PRODUCT ? 1.3F : 1;
}

/* Framing moves the query, and a row near it, by one rounding of the query's norm each. */
static AnnQueryFrame frame_point(const AnnFrame *frame, float *to, const float *query)
{
    AnnQueryFrame result = {.unit = 1.0 / frame->scale};
    float norm2 = 0;

    ann_frame_row(frame, to, query);
#pragma omp simd reduction(+ : norm2) simdlen(16)
    for (size_t i = 0; i < frame->dims; i++)
        norm2 += to[i] * to[i];

    double norm = sqrtf(norm2);

    /* The second limit keeps the operator from overflowing. */
    result.fits = norm <= MAX_QUERY_NORM && norm * result.unit <= MAX_QUERY_NORM;
    result.margin = (3 * ROUNDING * norm + 0x1p-80) * result.unit;
    if (frame->metric == ANN_METRIC_COSINE)
        result.margin += 5 * ROUNDING; /* two roundings in making each unit row */
    else if (frame->metric == ANN_METRIC_L1)
        result.margin *= sqrt(frame->dims);
    else
        result.margin += 1.01 * sqrt(operator_underflow(frame));
    return result;
}

/* q . x = q . centre + q . y / scale, so the query is not centred, and has a scale of its own. */
static AnnQueryFrame frame_direction(const AnnFrame *frame, float *to, const float *query)
{
    double norm = ann_frame_norm(frame, query);
    AnnQueryFrame result = {.fits = norm <= 2 * ANN_MAX_RANKED_NORM};

    if (!result.fits)
        return result;

    float scale = ldexpf(1, -ilogb(fmax(norm, FLT_MIN)));

    for (size_t i = 0; i < frame->dims; i++)
        to[i] = query[i] * scale;
    result.unit = 1 / ((double)scale * frame->scale);
    result.shift = -dot(query, frame->centre, frame->dims);
    result.margin = operator_error(frame) * norm * frame->centre_norm + operator_underflow(frame) +
                    0x1p-118 * result.unit;
    return result;
}

AnnQueryFrame ann_frame_query(const AnnFrame *frame, float *to, const float *query)
{
    if (ann_metric_is_bitwise(frame->metric)) {
        ann_frame_row(frame, to, query);
        return (AnnQueryFrame){.fits = true, .unit = 1};
    }

    AnnQueryFrame result = frame->metric == ANN_METRIC_INNER_PRODUCT
                               ? frame_direction(frame, to, query)
                               : frame_point(frame, to, query);

    for (size_t i = 0; !result.fits && i < frame->dims; i++)
        to[i] = 0;
    return result;
}

/* The operator's lowest (side -1) or highest (side 1) result for a row with this score. */
static double operator_limit(const AnnFrame *frame, const AnnQueryFrame *query, double score,
                             double side)
{
    if (frame->metric == ANN_METRIC_INNER_PRODUCT)
        return score * query->unit + query->shift + side * query->margin;
    if (frame->metric == ANN_METRIC_L1)
        return ANN_MAX(score * query->unit + side * query->margin, 0) *
               (1 + side * 1.01 * operator_error(frame));

    double distance = sqrt(ANN_MAX(score, 0)) * query->unit * (1 + side * 2 * ROUNDING);

    distance = ANN_MAX(distance + side * query->margin, 0);
    if (frame->metric == ANN_METRIC_L2)
        return distance * (1 + side * 0.501 * operator_error(frame));
    /* The product and the two norms each err, and the norms count half. */
    return distance * distance / 2 + side * 2 * operator_error(frame);
}

static float round_outward(double value, double side)
{
    return (float)(value + side * (fabs(value) * 2 * ROUNDING + 0x1p-149));
}

void ann_frame_bounds(const AnnFrame *frame, const AnnQueryFrame *query, AnnHit hit,
                      AnnCandidate *candidate)
{
    float least = frame->metric == ANN_METRIC_INNER_PRODUCT ? -INFINITY : 0;

    candidate->lower = least;
    candidate->upper = INFINITY;
    if (!query->fits)
        return;
    if (ann_metric_is_bitwise(frame->metric)) {
        candidate->lower = ANN_MAX(hit.key, 0);
        candidate->upper = hit.key + hit.slack;
        return;
    }

    float lower = round_outward(operator_limit(frame, query, hit.key, -1), -1);

    if (lower > least)
        candidate->lower = lower;
    if (hit.slack < INFINITY)
        candidate->upper =
            round_outward(operator_limit(frame, query, (double)hit.key + hit.slack, 1), 1);
}
