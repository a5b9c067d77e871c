/* Seeded random numbers, and the statistics that a build takes on the host. */
#ifndef ANN_SAMPLING_H
#define ANN_SAMPLING_H

#include "protocol/types.h"

typedef struct AnnRandom {
    uint64_t state; /* any seed will do */
} AnnRandom;

/* Uniform in [0, limit). */
uint32_t ann_random_below(AnnRandom *random, uint32_t limit);
float ann_random_normal(AnnRandom *random);
/* The numbers below count, in random order. */
void ann_random_permutation(AnnRandom *random, uint32_t *numbers, uint32_t count);

void ann_sort_floats(float *values, size_t count);
/* Estimates a quantile of values[0], values[stride], ... from a sample. count is positive. */
float ann_sample_quantile(AnnRandom *random, const float *values, size_t stride, uint32_t count,
                          double fraction);

/*
 * A stable counting sort of the numbers below count: those with label l become
 * order[starts[l]] to order[starts[l + 1] - 1].
 */
void ann_sort_by_label(uint32_t *order, uint32_t *starts, const uint32_t *labels, size_t count,
                       size_t n_labels);

#endif
