/* Turns rows into codes, and queries into what codes are multiplied with. */
#include <float.h>

#include "cpu/cpu.h"

#define PACK_ROWS 128

typedef struct PackJob {
    const AnnKernels *kernels;
    const AnnFlat *flat;
    size_t first_row;
    const float *rows;
    size_t n_rows;
} PackJob;

static void transform(float *values, size_t span)
{
    for (size_t apart = 1; apart < span; apart *= 2) {
        for (float *low = values; low < values + span; low += 2 * apart) {
            for (size_t i = 0; i < apart; i++) {
                float high = low[apart + i];

                low[apart + i] = low[i] - high;
                low[i] += high;
            }
        }
    }
}

static void rotate(float *vector, uint32_t width)
{
    uint32_t span = ann_rotation_span(width);
    float factor = 1 / sqrtf((float)span);

    for (uint32_t round = 0; round < ANN_ROTATION_ROUNDS; round++) {
        float *values = vector + (round % 2 ? width - span : 0);

        for (uint32_t i = 0; i < span; i++)
            values[i] *= ann_rotation_negates(round, i) ? -factor : factor;
        transform(values, span);
    }
}

/* Returns the vector's squared norm. */
static double pad(float *to, const AnnFlat *flat, const float *vector)
{
    uint32_t width = ann_flat_width(flat);

    memcpy(to, vector, flat->dims * sizeof(float));
    memset(to + flat->dims, 0, (width - flat->dims) * sizeof(float));
    if (flat->encoding == ANN_ENCODING_BITS)
        return ann_common_bits(to, to, ann_flat_row_bytes(flat));
    if (flat->encoding == ANN_ENCODING_SIGNS)
        rotate(to, width);
    return ann_cpu_dot(vector, vector, flat->dims);
}

AnnScoring ann_cpu_prepare_query(float *to, const AnnFlat *flat, const AnnBatch *batch,
                                 size_t query)
{
    double norm2 = pad(to, flat, batch->queries + query * flat->dims);

    return (AnnScoring){batch->score, batch->estimates, flat->dims,
                        flat->encoding == ANN_ENCODING_BITS ? (float)norm2
                                                            : ann_cpu_root_above(norm2)};
}

/* Magnitudes order as their bits do, and integer maxima vectorise. */
static int32_t peak_bits(const float *row, size_t width)
{
    int32_t largest = 0;

    for (size_t i = 0; i < width; i++) {
        int32_t bits;

        memcpy(&bits, &row[i], sizeof(bits));
        largest = ANN_MAX(largest, bits & INT32_MAX);
    }
    return largest;
}

/* These three return the scale, and leave the codes' values in decoded. */
static float encode_halves(const AnnKernels *kernels, uint16_t *codes, float *decoded,
                           const float *row, size_t width)
{
    /* A power of two above every element, whose inverse is a float too. */
    float scale = ldexpf(FLT_MIN, peak_bits(row, width) >> 23);
    float inverse = 1 / scale;

    for (size_t i = 0; i < width; i++)
        decoded[i] = row[i] * inverse;
    kernels->narrow(codes, decoded, width);
    kernels->widen(decoded, codes, width);
    return scale;
}

static float encode_bytes(int8_t *codes, float *decoded, const float *row, size_t width)
{
    int32_t bits = peak_bits(row, width);
    float peak;

    memcpy(&peak, &bits, sizeof(peak));

    float scale = fmaxf(peak / INT8_MAX, FLT_MIN);

    for (size_t i = 0; i < width; i++) {
        codes[i] = (int8_t)(row[i] / scale + copysignf(0.5F, row[i]));
        decoded[i] = codes[i];
    }
    return scale;
}

static float encode_signs(uint8_t *codes, float *decoded, const float *row, size_t width)
{
    memset(codes, 0, width / 8);
    for (size_t i = 0; i < width; i++) {
        codes[i / 8] |= (uint8_t)((row[i] < 0) << i % 8);
        decoded[i] = row[i] < 0 ? -1 : 1;
    }

    double along = ann_cpu_dot(row, decoded, width);

    return along > 0 ? (float)(ann_cpu_dot(row, row, width) / along) : 0;
}

static float measure_loss(const float *row, const float *decoded, float scale, size_t width)
{
    double error2 = 0;

#pragma omp simd reduction(+ : error2) simdlen(8)
    for (size_t i = 0; i < width; i++) {
        double error = row[i] - (double)scale * decoded[i];

        error2 += error * error;
    }
    return ann_cpu_root_above(error2);
}

static AnnFlatTerms pack_row(const PackJob *job, void *codes, const float *row, float *padded)
{
    const AnnFlat *flat = job->flat;
    size_t width = ann_flat_width(flat);
    float *decoded = padded + width;
    double norm2 = pad(padded, flat, row);
    AnnFlatTerms terms = {(float)norm2, 1, 0};

    if (flat->encoding == ANN_ENCODING_BITS) {
        memcpy(codes, padded, ann_flat_row_bytes(flat));
        return terms;
    }
    if (flat->encoding == ANN_ENCODING_HALVES)
        terms.scale = encode_halves(job->kernels, codes, decoded, padded, width);
    else if (flat->encoding == ANN_ENCODING_BYTES)
        terms.scale = encode_bytes(codes, decoded, padded, width);
    else
        terms.scale = encode_signs(codes, decoded, padded, width);
    terms.error = measure_loss(padded, decoded, terms.scale, width);
    if (flat->encoding == ANN_ENCODING_SIGNS)
        terms.error = ann_signs_error(terms.error, ann_cpu_root_above(norm2));
    return terms;
}

static void pack_rows(const void *context, size_t task, void *scratch)
{
    const PackJob *job = context;
    const AnnFlat *flat = job->flat;

    for (size_t i = task * PACK_ROWS; i < ANN_MIN((task + 1) * PACK_ROWS, job->n_rows); i++) {
        size_t row = job->first_row + i;

        flat->terms[row] =
            pack_row(job, ann_flat_row(flat, row), job->rows + i * flat->dims, scratch);
    }
}

void ann_cpu_flat_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                       uint32_t n_rows)
{
    PackJob job = {ann_cpu_kernels(queue), flat, first_row, rows, n_rows};

    ann_cpu_run(queue, (AnnLoop){.run = pack_rows,
                                 .job = &job,
                                 .n_tasks = ANN_DIV_CEIL(job.n_rows, PACK_ROWS),
                                 .scratch_bytes = 2 * sizeof(float) * ann_flat_width(flat)});
}
