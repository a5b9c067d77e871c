/* Seeded inputs, and the float64 maths that results are held to. */
#include "suite.h"

enum {
    DISTINCT_TIED_ROWS = 3
};

static uint64_t random_state;

void seed_random(const char *name)
{
    random_state = 1;
    while (*name)
        random_state = random_state * 131 + (unsigned char)*name++;
}

/* The high half of a linear congruential generator. */
uint32_t random_below(uint32_t limit)
{
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((random_state >> 32) * limit >> 32);
}

/* In (-1, 1), and denser near zero. */
static float random_value(void)
{
    float first = (float)random_below(1 << 24);

    return (first - (float)random_below(1 << 24)) * 0x1p-24F;
}

static float row_scale(Data data, size_t width)
{
    switch (data) {
    case DATA_TINY:
        return 0x1p-55F;
    case DATA_VANISHING:
        return ldexpf(1, -60 - (int)random_below(80));
    case DATA_HUGE:
        return 0x1p60F / sqrtf((float)width);
    case DATA_UNEVEN:
        return random_below(50) == 0 ? 0 : ldexpf(1, (int)random_below(50) - 20);
    default:
        return 1;
    }
}

static void fill_row(float *row, Data data, size_t width)
{
    float scale = row_scale(data, width);
    size_t kind = random_below(DISTINCT_TIED_ROWS);

    for (size_t i = 0; i < width; i++)
        if (data == DATA_TIES || data == DATA_NEAR_TIES)
            row[i] = (float)((i * (kind + 1) + kind) % 5) - 2 +
                     (data == DATA_NEAR_TIES ? 0x1p-16F * random_value() : 0);
        else if (data == DATA_UNEVEN)
            row[i] = ldexpf(scale * random_value(), -(int)(i * 7 % 30));
        else if (data == DATA_FADING)
            row[i] = random_value() / (float)(i + 1);
        else
            row[i] = scale * random_value() + (data == DATA_OFFSET ? 30.0F : 0.0F);
}

float *random_matrix(Data data, size_t n_rows, size_t width)
{
    float *matrix = host_array(n_rows * width, sizeof(float));

    for (size_t row = 0; row < n_rows; row++)
        fill_row(matrix + row * width, data, width);
    return matrix;
}

uint32_t *random_bitmap(size_t n_bits, uint32_t percent)
{
    if (percent == 0)
        return nullptr;

    uint32_t *bitmap = host_array(ANN_DIV_CEIL(n_bits, 32), sizeof(uint32_t));

    for (size_t bit = 0; bit < n_bits; bit++)
        bitmap[bit / 32] |= (uint32_t)(random_below(100) < percent) << bit % 32;
    return bitmap;
}

bool bit_is_set(const uint32_t *bitmap, size_t bit)
{
    return bitmap && (bitmap[bit / 32] >> bit % 32 & 1);
}

double exact_dot(const float *a, const float *b, size_t width)
{
    double sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < width; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

double exact_norm(const float *a, size_t width)
{
    return sqrt(exact_dot(a, a, width));
}

double exact_score(AnnScore score, const float *query, const float *row, size_t width)
{
    double sum = 0;

    if (score == ANN_SCORE_DOT)
        return -exact_dot(query, row, width);
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < width; i++)
        sum += ((double)query[i] - row[i]) * ((double)query[i] - row[i]);
    return sum;
}
