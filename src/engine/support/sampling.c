#include "engine/support/sampling.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define QUANTILE_SAMPLE 2048

/* SplitMix64 */
static uint32_t random_bits(AnnRandom *random)
{
    uint64_t bits = random->state += 0x9E3779B97F4A7C15;

    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return (uint32_t)(bits >> 32);
}

uint32_t ann_random_below(AnnRandom *random, uint32_t limit)
{
    return (uint32_t)((uint64_t)random_bits(random) * limit >> 32);
}

float ann_random_normal(AnnRandom *random)
{
    float radius = sqrtf(-2 * logf(((float)random_bits(random) + 1) * 0x1p-32F));

    return radius * cosf((float)random_bits(random) * (float)(2 * M_PI * 0x1p-32));
}

void ann_random_permutation(AnnRandom *random, uint32_t *numbers, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = ann_random_below(random, i + 1);

        numbers[i] = other == i ? i : numbers[other];
        numbers[other] = i;
    }
}

static int compare_floats(const void *left, const void *right)
{
    float a = *(const float *)left;
    float b = *(const float *)right;

    return (a > b) - (a < b);
}

void ann_sort_floats(float *values, size_t count)
{
    qsort(values, count, sizeof(float), compare_floats);
}

float ann_sample_quantile(AnnRandom *random, const float *values, size_t stride, uint32_t count,
                          double fraction)
{
    float sample[QUANTILE_SAMPLE];

    for (size_t i = 0; i < QUANTILE_SAMPLE; i++)
        sample[i] = values[ann_random_below(random, count) * stride];
    ann_sort_floats(sample, QUANTILE_SAMPLE);
    return sample[(size_t)(fraction * (QUANTILE_SAMPLE - 1))];
}

void ann_sort_by_label(uint32_t *order, uint32_t *starts, const uint32_t *labels, size_t count,
                       size_t n_labels)
{
    memset(starts, 0, (n_labels + 1) * sizeof(uint32_t));
    for (size_t i = 0; i < count; i++)
        starts[labels[i]]++;
    for (size_t label = 1; label <= n_labels; label++)
        starts[label] += starts[label - 1];
    /* Filling each run from its end leaves its counter at its start. */
    for (size_t i = count; i-- > 0;)
        order[--starts[labels[i]]] = (uint32_t)i;
}
