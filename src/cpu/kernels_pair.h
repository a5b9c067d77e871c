/* The kernels of `pair` for any vector width, included as kernels_simd.h is and after it. */

#define PANEL_TILE 2 /* vectors of points */
#define KEY_LANES (LANES / 2)

typedef int32_t Integers __attribute__((vector_size(sizeof(Floats))));
typedef uint64_t Keys __attribute__((vector_size(sizeof(Floats))));

TARGET static float round_halves(int16_t *to, const uint16_t *from, size_t count)
{
    Floats squares[2] = {};

    for (size_t i = 0; i < count; i += LANES) {
        Floats sum = vec_fma(vec_load_halves(from + i), vec_load_halves(from + i), squares[0]);

        squares[0] = squares[1];
        squares[1] = sum;
    }

    float unit = ann_rounding_unit(vec_sum(squares[0] + squares[1]));

    for (size_t i = 0; i < count; i += LANES)
        vec_store_rounded(to + i, vec_load_halves(from + i) * vec_repeat(1 / unit));
    return unit;
}

INLINE void score_corner(AnnStripScores *to, const AnnPanel *panel, size_t first_point,
                         const AnnStrip *strip, size_t first_target, size_t width)
{
    const int16_t *targets = strip->codes + first_target * width;
    Words sums[STRIP_TILE][PANEL_TILE] = {};

    for (size_t i = 0; i < width; i += 2) {
        const uint32_t *points = (const void *)(panel->codes + i * ANN_PANEL_POINTS);

        /* A line at each step, since whole rows at once would stall. */
        __builtin_prefetch(strip->next_rows[i / 2 % ANN_STRIP_AHEAD] + i);
#pragma GCC unroll 12
        for (size_t t = 0; t < STRIP_TILE; t++) {
            uint32_t pair;

            memcpy(&pair, targets + t * width + i, sizeof(pair));

            Words pairs = (Words){} + pair;

            for (size_t v = 0; v < PANEL_TILE; v++)
                sums[t][v] = vec_add_products(
                    sums[t][v], vec_load_words(points + first_point + v * LANES), pairs);
        }
    }
#pragma GCC unroll 12
    for (size_t t = 0; t < STRIP_TILE; t++) {
        size_t target = first_target + t;

        for (size_t v = 0; v < PANEL_TILE; v++) {
            size_t point = first_point + v * LANES;
            Floats products = __builtin_convertvector((Integers)sums[t][v], Floats);
            Floats scores = strip->norms2[target] -
                            2 * strip->scales[target] * vec_load(panel->scales + point) * products;

            vec_store(to->scores[target] + point, scores);
            to->close[target] |= vec_at_most(scores, vec_load(panel->limits + point)) << point;
        }
    }
}

TARGET static void score_strip(AnnStripScores *to, const AnnPanel *panel, const AnnStrip *strip,
                               size_t width)
{
    memset(to->close, 0, sizeof(to->close));
    for (size_t p = 0; p < ANN_PANEL_POINTS; p += (size_t)PANEL_TILE * LANES)
        for (size_t t = 0; t < ANN_STRIP_TARGETS; t += STRIP_TILE)
            score_corner(to, panel, p, strip, t, width);
}

/* Each place takes the middle one of its value, the one before and the new one, with no branch. */
TARGET static void insert(uint64_t *list, size_t length, uint64_t value)
{
    for (uint64_t *at = list + length - KEY_LANES; at >= list; at -= KEY_LANES) {
        Keys before, here;

        memcpy(&before, at - 1, sizeof(before));
        memcpy(&here, at, sizeof(here));

        Keys moves = (Keys)(before > value);
        Keys stays = (Keys)(here < value);

        here = (here & stays) | (((before & moves) | (value & ~moves)) & ~stays);
        memcpy(at, &here, sizeof(here));
    }
}
