#include "cpu/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define INLINE TARGET __attribute__((always_inline)) static inline
#define LANES 8
#define QUERY_TILE 2
#define STRIP_TILE 4

typedef __m256 Floats;
typedef uint32_t Words __attribute__((vector_size(32)));

INLINE Floats vec_repeat(float value)
{
    return _mm256_set1_ps(value);
}

/* The other lanes are zero, and their memory is not read. */
INLINE Floats vec_load_first(const float *from, size_t count)
{
    const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7};

    return _mm256_maskload_ps(from, (__m256i)(lanes < (uint32_t)count));
}

INLINE Floats vec_load_halves(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE Floats vec_load_bytes(const int8_t *from)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
}

INLINE Floats vec_load_signs(const uint8_t *from)
{
    const Words shifts = {31, 30, 29, 28, 27, 26, 25, 24};

    return _mm256_blendv_ps(vec_repeat(1), vec_repeat(-1),
                            (Floats)((Words)_mm256_set1_epi32(*from) << shifts));
}

INLINE void vec_store_halves(uint16_t *to, Floats value)
{
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Floats vec_fma(Floats a, Floats b, Floats addend)
{
    return _mm256_fmadd_ps(a, b, addend);
}

INLINE void vec_store_rounded(int16_t *to, Floats value)
{
    __m256i words = _mm256_cvtps_epi32(value);

    _mm_storeu_si128((void *)to, _mm_packs_epi32(_mm256_castsi256_si128(words),
                                                 _mm256_extracti128_si256(words, 1)));
}

/* Each word of a and b is two 16-bit integers. */
INLINE Words vec_add_products(Words sums, Words a, Words b)
{
    return sums + (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE uint32_t vec_at_most(Floats a, Floats b)
{
    return (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ));
}

INLINE float vec_sum(Floats value)
{
    __m128 four = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
    __m128 two = four + _mm_movehl_ps(four, four);

    return two[0] + two[1];
}

/* a[0] + a[1], a[2] + a[3], ..., b[0] + b[1], ... */
INLINE Floats vec_add_pairs(Floats a, Floats b)
{
    return (Floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE void vec_keep_lower(Floats *lowest, Words *labels, Floats scores, uint32_t label)
{
    Floats lower = _mm256_cmp_ps(scores, *lowest, _CMP_LT_OQ);

    *labels =
        (Words)_mm256_blendv_ps((Floats)*labels, (Floats)_mm256_set1_epi32((int)label), lower);
    *lowest = _mm256_min_ps(scores, *lowest);
}

INLINE Floats vec_look_up(const float *entries, Words codes, uint32_t bits)
{
    if (bits == 4)
        return _mm256_blendv_ps(
            _mm256_permutevar8x32_ps(_mm256_loadu_ps(entries), (__m256i)codes),
            _mm256_permutevar8x32_ps(_mm256_loadu_ps(entries + 8), (__m256i)codes),
            (Floats)(codes << 28));
    return _mm256_i32gather_ps(entries, (__m256i)codes, sizeof(float));
}

#include "cpu/kernels_simd.h"

#include "cpu/kernels_pair.h"

const AnnKernels ann_kernels_avx2 = {
    .name = "AVX2",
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
    .at_most = at_most,
};

#endif
