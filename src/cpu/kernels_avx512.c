#include "cpu/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define INLINE TARGET __attribute__((always_inline)) static inline
#define LANES 16
#define QUERY_TILE 4
#define STRIP_TILE 12

typedef __m512 Floats;
typedef uint32_t Words __attribute__((vector_size(64)));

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
INLINE void add_entries(Floats sums[2], const uint16_t *entries, __m512i codes)
{
    __mmask32 bit6 = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    __mmask32 bit7 = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(128));
    __m512i quarters[4];

    for (size_t i = 0; i < 4; i++)
        quarters[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(entries + 64 * i), codes,
                                                _mm512_loadu_si512(entries + 64 * i + 32));

    __m512i found =
        _mm512_mask_blend_epi16(bit7, _mm512_mask_blend_epi16(bit6, quarters[0], quarters[1]),
                                _mm512_mask_blend_epi16(bit6, quarters[2], quarters[3]));

    sums[0] += _mm512_cvtph_ps(_mm512_castsi512_si256(found));
    sums[1] += _mm512_cvtph_ps(_mm512_extracti64x4_epi64(found, 1));
}

/* Adds the entries for the first n_codes bytes of one word of each row in a group. */
INLINE void add_word(float *to, const uint32_t *words, const uint16_t *tables, size_t n_codes)
{
    const Words low_halves = EVEN_LANES * 0x20002 + 0x20000;
    __m512i first = _mm512_loadu_si512(words);
    __m512i second = _mm512_loadu_si512(words + LANES);
    Floats sums[2] = {vec_load(to), vec_load(to + LANES)};

#pragma GCC unroll 4
    for (uint32_t i = 0; i < n_codes; i++) {
        __m512i pairs =
            _mm512_permutex2var_epi16(first, (__m512i)(low_halves + i / 2 * 0x10001), second);

        add_entries(sums, tables + (size_t)i * 256, i % 2 ? _mm512_srli_epi16(pairs, 8) : pairs);
    }
    vec_store(to, sums[0]);
    vec_store(to + LANES, sums[1]);
}

/* All the tables overflow the first-level cache, so each serves every group while it is there. */
TARGET static void scan_halves(float *sums, AnnCodeGroups codes, const uint16_t *tables)
{
    size_t n_words = ann_pq_words(codes.pq_dim, 8);

    memset(sums, 0, codes.n_groups * ANN_PQ_GROUP_ROWS * sizeof(float));
    for (size_t w = 0; w < n_words; w++) {
        size_t n_codes = codes.pq_dim - 4 * w;

        for (size_t g = 0; g < codes.n_groups; g++) {
            const uint32_t *words = codes.words + (g * n_words + w) * ANN_PQ_GROUP_ROWS;
            float *to = sums + g * ANN_PQ_GROUP_ROWS;

            __builtin_prefetch(words + (size_t)4 * ANN_PQ_GROUP_ROWS);
            __builtin_prefetch(words + (size_t)4 * ANN_PQ_GROUP_ROWS + LANES);
            if (n_codes >= 4)
                add_word(to, words, tables + w * 1024, 4);
            else
                add_word(to, words, tables + w * 1024, n_codes);
        }
    }
}

TARGET static float narrow_scaled(uint16_t *to, const float *from, size_t count)
{
    Floats largest = vec_repeat(0x1p-100F);

    for (size_t i = 0; i < count; i += LANES)
        largest = _mm512_max_ps(_mm512_abs_ps(vec_load(from + i)), largest);

    float unit = _mm512_reduce_max_ps(largest) * 0x1p-15F;

    for (size_t i = 0; i < count; i += LANES)
        vec_store_halves(to + i, vec_load(from + i) * vec_repeat(1 / unit));
    return unit;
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
    .scan = scan,
    .scan_halves = scan_halves,
    .narrow_scaled = narrow_scaled,
};

#endif
