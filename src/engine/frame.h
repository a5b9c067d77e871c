/*
 * A part holds y = (x - centre) * scale in place of each row x, so that offset data keeps its
 * precision and tiny or huge data can be squared. Cosine is L2 on unit rows. Bit strings stay as
 * they are.
 *
 * This is also where a device's scores become bounds on what the SQL operator returns.
 */
#ifndef ANN_FRAME_H
#define ANN_FRAME_H

#include "device/device.h"

/* The most rows that ann_frame_centre() looks at. */
#define ANN_FRAME_SAMPLE 63

typedef struct AnnFrame {
    AnnMetric metric;
    uint32_t dims;
    float scale;   /* a power of two */
    float *centre; /* host */
    double centre_norm;
} AnnFrame;

/* How to read one query's scores. */
typedef struct AnnQueryFrame {
    bool fits;     /* if not, the device searched for the centre and its scores say nothing */
    double unit;   /* of the device's distances or products, in the operator's */
    double shift;  /* the centre's share of an inner product */
    double margin; /* absolute error, in the operator's units */
} AnnQueryFrame;

static inline AnnScore ann_frame_score(const AnnFrame *frame)
{
    static const AnnScore SCORES[] = {
        [ANN_METRIC_L2] = ANN_SCORE_L2,           [ANN_METRIC_INNER_PRODUCT] = ANN_SCORE_DOT,
        [ANN_METRIC_COSINE] = ANN_SCORE_L2,       [ANN_METRIC_L1] = ANN_SCORE_L1,
        [ANN_METRIC_HAMMING] = ANN_SCORE_HAMMING, [ANN_METRIC_JACCARD] = ANN_SCORE_JACCARD};

    return SCORES[frame->metric];
}

static inline AnnEncoding ann_precise_encoding(AnnMetric metric)
{
    return ann_metric_is_bitwise(metric) ? ANN_ENCODING_BITS : ANN_ENCODING_HALVES;
}

double ann_frame_norm(const AnnFrame *frame, const float *vector);
/* Centres the frame among some host rows. With a scale of 1, every ranked row then fits it. */
void ann_frame_centre(AnnFrame *frame, const float *rows, size_t n_rows);
/* Sets the centre of a frame that was stored. */
void ann_frame_restore(AnnFrame *frame, float *centre);
/* Chooses the centre and scale for dense device rows, and moves them into the frame. */
AnnStatus ann_frame_fit(AnnQueue *queue, AnnFrame *frame, float *rows, uint32_t n_rows);
/* Moves a host row into the frame, in place or not. */
void ann_frame_row(const AnnFrame *frame, float *to, const float *row);

/* flat_pack for framed rows, with errors that ann_frame_bounds() can rely on. */
AnnStatus ann_frame_pack(AnnQueue *queue, const AnnFrame *frame, const AnnFlat *flat,
                         uint32_t first_row, const float *rows, uint32_t n_rows);
/* What a list's reach must be multiplied by for the same purpose. */
float ann_frame_reach_factor(const AnnFrame *frame);

AnnQueryFrame ann_frame_query(const AnnFrame *frame, float *to, const float *query);
/* Sets lower and upper. The former never falls as the key rises, and ignores the rest. */
void ann_frame_bounds(const AnnFrame *frame, const AnnQueryFrame *query, AnnHit hit,
                      AnnCandidate *candidate);

#endif
