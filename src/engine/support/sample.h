/* What every calibration needs: rows to use as queries, searches for them, and safe margins. */
#ifndef ANN_SAMPLE_H
#define ANN_SAMPLE_H

#include "engine/frame.h"
#include "engine/support/scope.h"

#define ANN_MARGIN_QUERIES 128

typedef struct AnnSample {
    AnnQueue *queue;
    const atomic_bool *cancelled;
    const AnnFrame *frame;
    const float *rows; /* device, framed */
    uint32_t n_rows;
    const uint32_t *held_out; /* host: the rows that serve as queries */
} AnnSample;

/* Host copies of the rows with these numbers, bit for bit. */
float *ann_sample_rows(AnnScope *scope, const AnnSample *sample, const uint32_t *numbers,
                       size_t count);
/* The first held-out rows, framed as a search would frame them. */
const float *ann_sample_queries(AnnScope *scope, const AnnSample *sample, size_t count);
/* All the rows, packed as precisely as their metric allows. */
AnnFlat ann_sample_pack(AnnScope *scope, const AnnSample *sample);

AnnBatch ann_sample_batch(AnnScope *scope, const AnnSample *sample, const float *queries,
                          uint32_t n_queries, uint32_t k);
/* Runs a batch in pieces, to notice cancellation. `first` numbers a piece's first query. */
typedef void AnnPieceSearch(AnnQueue *queue, const void *context, const AnnBatch *piece,
                            size_t first);
AnnStatus ann_sample_search(const AnnSample *sample, AnnPieceSearch *search, const void *context,
                            const AnnBatch *batch);

/* A recall that real queries can count on, given sums over n queries of how many each found. */
double ann_safe_recall(double sum, double squares, size_t n_queries, uint32_t k);
/* The margin that stretches from the anchor to the key, or 0 where none does. */
float ann_margin_between(AnnScore score, float anchor, float key, float query_norm);
/* The margin within which this share of the queries would have stretched. Sorts theirs. */
float ann_choose_margin(float *margins, size_t count, double share);
/* Whole numbers from first to last, as evenly spaced in ratio as they can be. */
void ann_fill_ladder(uint32_t *ladder, size_t n_rungs, uint32_t first, uint32_t last);

#endif
