/* A score above a unique number in 64 bits, so that one comparison orders by both. */
#ifndef ANN_CPU_ORDERED_H
#define ANN_CPU_ORDERED_H

#include <stdint.h>
#include <string.h>

static inline uint64_t ann_ordered(float score, uint32_t number)
{
    uint32_t bits;

    score += 0.0F; /* the two zeros become one */
    memcpy(&bits, &score, sizeof(bits));
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | number;
}

static inline float ann_ordered_score(uint64_t ordered)
{
    uint32_t key = (uint32_t)(ordered >> 32);
    uint32_t bits = key >> 31 ? key & INT32_MAX : ~key;
    float score;

    memcpy(&score, &bits, sizeof(score));
    return score;
}

/* The lowest values so far, in order. */
typedef struct AnnLowest {
    uint64_t *values;
    size_t count;
    size_t capacity; /* at least 1 */
} AnnLowest;

static inline uint64_t ann_lowest_limit(const AnnLowest *lowest)
{
    return lowest->count < lowest->capacity ? UINT64_MAX : lowest->values[lowest->count - 1];
}

/* How many values are lower. */
static inline size_t ann_lowest_place(const AnnLowest *lowest, uint64_t value)
{
    size_t place = 0;

    /* Without branches, since none could be predicted. */
    for (size_t left = lowest->count + 1; left > 1; left -= left / 2)
        place += lowest->values[place + left / 2 - 1] < value ? left / 2 : 0;
    return place;
}

/* The value is below the limit. */
static inline void ann_lowest_insert(AnnLowest *lowest, size_t place, uint64_t value)
{
    size_t kept = lowest->count - (lowest->count == lowest->capacity);

    memmove(lowest->values + place + 1, lowest->values + place, (kept - place) * sizeof(value));
    lowest->values[place] = value;
    lowest->count = kept + 1;
}

#endif
