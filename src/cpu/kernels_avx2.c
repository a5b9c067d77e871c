#include "cpu/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define INLINE TARGET __attribute__((always_inline)) static inline
#define LANES 8
#define QUERY_TILE 2
#define STRIP_TILE 4
#define BYTES_GROUPS 4

typedef __m256 Floats;
typedef uint32_t Words __attribute__((vector_size(32)));
typedef uint16_t Shorts __attribute__((vector_size(32)));
typedef uint8_t Bytes __attribute__((vector_size(32)));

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

    /* On Zen 3 a gather takes half as long again. */
    return (Floats){entries[codes[0]], entries[codes[1]], entries[codes[2]], entries[codes[3]],
                    entries[codes[4]], entries[codes[5]], entries[codes[6]], entries[codes[7]]};
}

#include "cpu/kernels_simd.h"

#include "cpu/kernels_pair.h"

/*
 * A shuffle looks up 16 entries, and gives zero for a negative code. So each row of 16 in a half of
 * a table holds its XOR with the row before, and a code takes in all the rows up to its own.
 */
TARGET static void round_to_bytes(uint8_t *to, const uint16_t *from, float factor)
{
    __m128i before = _mm_setzero_si128();

    for (size_t i = 0; i < 256; i += 16) {
        __m128i shorts[2];

        for (size_t half = 0; half < 2; half++)
            vec_store_rounded((int16_t *)&shorts[half],
                              vec_load_halves(from + i + half * LANES) * factor + ANN_BYTE_ZERO);

        __m128i row = _mm_packus_epi16(shorts[0], shorts[1]);

        _mm_storeu_si128((void *)(to + i), row ^ before);
        before = i + 16 == 128 ? _mm_setzero_si128() : row;
    }
}

/* Broadcasting a row of the table is as slow as a shuffle, so it serves several groups. */
INLINE void look_up_bytes(Shorts to[BYTES_GROUPS], const uint8_t *table,
                          const __m256i codes[BYTES_GROUPS])
{
    Bytes places[BYTES_GROUPS];
    __m256i found[BYTES_GROUPS][2] = {};

    for (size_t g = 0; g < BYTES_GROUPS; g++)
        places[g] = (Bytes)codes[g] & 127;
#pragma GCC unroll 2
    for (size_t i = 0; i < 128; i += 16) {
        for (size_t half = 0; half < 2; half++) {
            __m256i row = _mm256_broadcastsi128_si256(
                _mm_loadu_si128((const void *)(table + half * 128 + i)));

            for (size_t g = 0; g < BYTES_GROUPS; g++)
                found[g][half] ^= _mm256_shuffle_epi8(row, (__m256i)places[g]);
        }
        for (size_t g = 0; g < BYTES_GROUPS; g++)
            places[g] -= 16;
    }
    for (size_t g = 0; g < BYTES_GROUPS; g++)
        to[g] = (Shorts)_mm256_blendv_epi8(found[g][0], found[g][1], codes[g]);
}

/* A vector for each subspace of a word. Row 8a + 4b + c goes to byte 16b + 4a + c. */
INLINE void split_words(__m256i codes[4][BYTES_GROUPS], size_t group, const uint32_t *words)
{
    const Words by_subspace = {0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703,
                               0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703};
    __m256i rows[4];

    for (size_t i = 0; i < 4; i++)
        rows[i] =
            _mm256_shuffle_epi8((__m256i)vec_load_words(words + i * LANES), (__m256i)by_subspace);

    __m256i pairs[2][2] = {
        {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])},
        {_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])}};

    for (size_t i = 0; i < 2; i++) {
        codes[2 * i][group] = _mm256_unpacklo_epi64(pairs[i][0], pairs[i][1]);
        codes[2 * i + 1][group] = _mm256_unpackhi_epi64(pairs[i][0], pairs[i][1]);
    }
}

/* One sum is of whole 16-bit lanes and one of their high bytes, to save masking the low ones. */
INLINE void add_word(Shorts *wholes, Shorts *highs, const AnnCodeTile *tile, size_t first,
                     const uint8_t *tables, size_t word)
{
    __m256i codes[4][BYTES_GROUPS];

    for (size_t g = 0; g < BYTES_GROUPS; g++) {
        split_words(codes, g, tile->groups[first + g] + word * ANN_PQ_GROUP_ROWS);
        __builtin_prefetch(tile->next_groups[first + g] + word * ANN_PQ_GROUP_ROWS);
        __builtin_prefetch(tile->next_groups[first + g] + word * ANN_PQ_GROUP_ROWS +
                           ANN_PQ_GROUP_ROWS / 2);
    }
#pragma GCC unroll 1
    for (size_t s = 0; s < 4; s++) {
        Shorts found[BYTES_GROUPS];

        look_up_bytes(found, tables + (4 * word + s) * 256, codes[s]);
        for (size_t g = 0; g < BYTES_GROUPS; g++) {
            wholes[first + g] += found[g];
            highs[first + g] += found[g] >> 8;
        }
    }
}

TARGET static void sum_bytes(uint16_t to[ANN_TILE_GROUPS][ANN_PQ_GROUP_ROWS],
                             const AnnCodeTile *tile, const uint8_t *tables, size_t first_word,
                             size_t end_word)
{
    Shorts wholes[ANN_TILE_GROUPS] = {}, highs[ANN_TILE_GROUPS] = {};

    for (size_t word = first_word; word < end_word; word++)
        for (size_t first = 0; first < tile->n_groups; first += BYTES_GROUPS)
            add_word(wholes, highs, tile, first, tables, word);
    for (size_t g = 0; g < ANN_TILE_GROUPS; g++) {
        Shorts lows = wholes[g] - (highs[g] << 8);
        Shorts first = __builtin_shufflevector(lows, highs[g], 0, 16, 1, 17, 8, 24, 9, 25, 2, 18, 3,
                                               19, 10, 26, 11, 27);
        Shorts second = __builtin_shufflevector(lows, highs[g], 4, 20, 5, 21, 12, 28, 13, 29, 6, 22,
                                                7, 23, 14, 30, 15, 31);

        memcpy(to[g], &first, sizeof(first));
        memcpy(to[g] + ANN_PQ_GROUP_ROWS / 2, &second, sizeof(second));
    }
}

#include "cpu/kernels_tables.h"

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
    .narrow_scaled = narrow_scaled,
    .scan_bytes = scan_bytes,
    .round_to_bytes = round_to_bytes,
    .at_most = at_most,
};

#endif
