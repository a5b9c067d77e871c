#include "cpu/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define INLINE TARGET __attribute__((always_inline)) static inline
/* device.c withholds these kernels from processors that lack byte permutes. */
#define VBMI_TARGET __attribute__((target("avx512f,avx512bw,avx512vnni,avx512vbmi")))
#define LANES 16
#define QUERY_TILE 4
#define STRIP_TILE 12
#define HALVES_GROUPS 4

typedef __m512 Floats;
typedef uint32_t Words __attribute__((vector_size(64)));
typedef uint16_t Shorts __attribute__((vector_size(64)));

static const Words EVEN_LANES = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};

INLINE Floats vec_repeat(float value)
{
    return _mm512_set1_ps(value);
}

/* The other lanes are zero, and their memory is not read. */
INLINE Floats vec_load_first(const float *from, size_t count)
{
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
}

INLINE Floats vec_load_halves(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE Floats vec_load_bytes(const int8_t *from)
{
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)));
}

INLINE Floats vec_load_signs(const uint8_t *from)
{
    return _mm512_mask_blend_ps((__mmask16)(from[0] | from[1] << 8), vec_repeat(1), vec_repeat(-1));
}

INLINE void vec_store_halves(uint16_t *to, Floats value)
{
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats vec_fma(Floats a, Floats b, Floats addend)
{
    return _mm512_fmadd_ps(a, b, addend);
}

INLINE void vec_store_rounded(int16_t *to, Floats value)
{
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(value)));
}

/* Each word of a and b is two 16-bit integers. */
INLINE Words vec_add_products(Words sums, Words a, Words b)
{
    return (Words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}

INLINE uint32_t vec_at_most(Floats a, Floats b)
{
    return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
}

INLINE float vec_sum(Floats value)
{
    return _mm512_reduce_add_ps(value);
}

/* a[0] + a[1], a[2] + a[3], ..., b[0] + b[1], ... */
INLINE Floats vec_add_pairs(Floats a, Floats b)
{
    return _mm512_permutex2var_ps(a, (__m512i)EVEN_LANES, b) +
           _mm512_permutex2var_ps(a, (__m512i)(EVEN_LANES + 1), b);
}

INLINE void vec_keep_lower(Floats *lowest, Words *labels, Floats scores, uint32_t label)
{
    __mmask16 lower = _mm512_cmp_ps_mask(scores, *lowest, _CMP_LT_OQ);

    *labels = (Words)_mm512_mask_mov_epi32((__m512i)*labels, lower, _mm512_set1_epi32((int)label));
    *lowest = _mm512_min_ps(scores, *lowest);
}

INLINE Floats vec_look_up(const float *entries, Words codes, uint32_t bits)
{
    if (bits == 4)
        return _mm512_permutexvar_ps((__m512i)codes, _mm512_loadu_ps(entries));
    if (bits == 5)
        return _mm512_permutex2var_ps(_mm512_loadu_ps(entries), (__m512i)codes,
                                      _mm512_loadu_ps(entries + 16));
    return _mm512_i32gather_ps((__m512i)codes, entries, sizeof(float));
}

#include "cpu/kernels_simd.h"

#include "cpu/kernels_pair.h"

/*
 * A table of 256 halves fits eight registers, where four permutes look up a whole group several
 * times faster than gathers do. The codes are the low bytes of 16-bit lanes.
 */
INLINE void add_entries(Floats sums[2], const __m512i entries[8], Floats unit, __m512i codes)
{
    __mmask32 bit6 = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    __mmask32 bit7 = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(128));
    __m512i quarters[4];

    for (size_t i = 0; i < 4; i++)
        quarters[i] = _mm512_permutex2var_epi16(entries[2 * i], codes, entries[2 * i + 1]);

    __m512i found =
        _mm512_mask_blend_epi16(bit7, _mm512_mask_blend_epi16(bit6, quarters[0], quarters[1]),
                                _mm512_mask_blend_epi16(bit6, quarters[2], quarters[3]));

    sums[0] = vec_fma(_mm512_cvtph_ps(_mm512_castsi512_si256(found)), unit, sums[0]);
    sums[1] = vec_fma(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(found, 1)), unit, sums[1]);
}

/* The lower or upper two codes of a word, for each row of a group. */
INLINE __m512i load_pairs(const uint32_t *words, uint32_t half)
{
    const Words low_halves = EVEN_LANES * 0x20002 + 0x20000;

    return _mm512_permutex2var_epi16(_mm512_loadu_si512(words),
                                     (__m512i)(low_halves + half * 0x10001),
                                     _mm512_loadu_si512(words + LANES));
}

/* All the tables overflow the first-level cache, so each is loaded once for several groups. */
INLINE void sum_halves(float *to, const AnnCodeTile *tile, size_t first, const uint16_t *tables,
                       const float *units)
{
    Floats sums[HALVES_GROUPS][2] = {};
    __m512i codes[HALVES_GROUPS] = {};

    for (size_t s = 0; s < tile->pq_dim; s++) {
        size_t word = s / 4 * ANN_PQ_GROUP_ROWS;
        __m512i entries[8];

        for (size_t i = 0; i < 8; i++)
            entries[i] = _mm512_loadu_si512(tables + s * 256 + i * 32);
#pragma GCC unroll 4
        for (size_t g = 0; g < HALVES_GROUPS; g++) {
            if (s % 2 == 0) {
                codes[g] = load_pairs(tile->groups[first + g] + word, s / 2 % 2);
                __builtin_prefetch(tile->next_groups[first + g] + s / 2 * LANES);
            }
            add_entries(sums[g], entries, vec_repeat(units[s]), codes[g]);
            codes[g] = _mm512_srli_epi16(codes[g], 8);
        }
    }
    memcpy(to, sums, sizeof(sums));
}

TARGET static void scan_halves(float *to, const AnnCodeTile *tile, const uint16_t *tables,
                               const float *units)
{
    for (size_t first = 0; first < tile->n_groups; first += HALVES_GROUPS)
        sum_halves(to + first * ANN_PQ_GROUP_ROWS, tile, first, tables, units);
}

/*
 * Looks up two subspaces for two groups, whose rows take the low and the high bytes of 16-bit
 * lanes. sums[0] adds up whole lanes and sums[1] their high bytes, to save masking the low ones.
 */
VBMI_TARGET static inline void add_bytes(Shorts sums[2], const __m512i entries[8], __m512i first,
                                         __m512i second)
{
    const __mmask64 low = 0x5555555555555555;
    const __m512i swap = _mm512_set4_epi32(0x0E0F0C0D, 0x0A0B0809, 0x06070405, 0x02030001);
    __m512i codes[2] = {_mm512_mask_shuffle_epi8(first, ~low, second, swap),
                        _mm512_mask_shuffle_epi8(second, low, first, swap)};

    for (size_t s = 0; s < 2; s++, entries += 4) {
        Shorts found = (Shorts)_mm512_mask_blend_epi8(
            _mm512_movepi8_mask(codes[s]),
            _mm512_permutex2var_epi8(entries[0], codes[s], entries[1]),
            _mm512_permutex2var_epi8(entries[2], codes[s], entries[3]));

        sums[0] += found;
        sums[1] += found >> 8;
    }
}

VBMI_TARGET static void sum_bytes(uint16_t to[ANN_TILE_GROUPS][ANN_PQ_GROUP_ROWS],
                                  const AnnCodeTile *tile, const uint8_t *tables, size_t first_word,
                                  size_t end_word)
{
    Shorts sums[ANN_TILE_GROUPS] = {};

    for (size_t pair = 2 * first_word; pair < 2 * end_word; pair++) {
        __m512i entries[8], codes[ANN_TILE_GROUPS];

        for (size_t i = 0; i < 8; i++)
            entries[i] = _mm512_loadu_si512(tables + pair * 512 + i * 64);
#pragma GCC unroll 8
        for (size_t g = 0; g < ANN_TILE_GROUPS; g++) {
            codes[g] = load_pairs(tile->groups[g] + pair / 2 * ANN_PQ_GROUP_ROWS, pair % 2);
            __builtin_prefetch(tile->next_groups[g] + pair * LANES);
            if (g % 2 == 1)
                add_bytes(sums + g - 1, entries, codes[g - 1], codes[g]);
        }
    }
    for (size_t g = 0; g < ANN_TILE_GROUPS; g += 2)
        sums[g] -= sums[g + 1] << 8;
    memcpy(to, sums, sizeof(sums));
}

#include "cpu/kernels_tables.h"

TARGET static void round_to_bytes(uint8_t *to, const uint16_t *from, float factor)
{
    for (size_t i = 0; i < 256; i += LANES) {
        Floats entries = vec_load_halves(from + i) * factor + ANN_BYTE_ZERO;

        _mm_storeu_si128((void *)(to + i), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(entries)));
    }
}

const AnnKernels ann_kernels_avx512 = {
    .name = "AVX-512",
    .narrow = narrow,
    .widen = widen,
    .dots = dots,
    .distances = distances,
    .table = table,
    .half_dots = half_dots,
    .row_sums = row_sums,
    .round_halves = round_halves,
    .score_strip = score_strip,
    .insert = insert,
    .nearest = nearest,
    .find_lowest = find_lowest,
    .accumulate = accumulate,
    .scan = scan,
    .scan_halves = scan_halves,
    .narrow_scaled = narrow_scaled,
    .scan_bytes = scan_bytes,
    .round_to_bytes = round_to_bytes,
    .at_most = at_most,
};

#endif
