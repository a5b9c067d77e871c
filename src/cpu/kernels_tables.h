/* Narrow lookup tables for any vector width, included after a level's own sum_bytes(). */

/* Words whose looked-up bytes add up within 16 bits. */
#define SHORT_SUM_WORDS 64

TARGET static float narrow_scaled(uint16_t *to, const float *from)
{
    float largest = 0x1p-100F;

#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < 256; i++)
        largest = ANN_MAX(fabsf(from[i]), largest);

    float unit = largest / ANN_SCALED_PEAK;

    for (size_t i = 0; i < 256; i += LANES)
        vec_store_halves(to + i, vec_load(from + i) * vec_repeat(1 / unit));
    return unit;
}

TARGET static void scan_bytes(float *restrict to, const AnnCodeTile *tile, const uint8_t *tables,
                              const float *units)
{
    size_t n_words = ann_pq_words(tile->pq_dim, 8);

    memset(to, 0, sizeof(float) * ANN_TILE_GROUPS * ANN_PQ_GROUP_ROWS);
    for (size_t first = 0, end = 0; first < n_words; first = end) {
        uint16_t shorts[ANN_TILE_GROUPS][ANN_PQ_GROUP_ROWS];

        while (end < ANN_MIN(first + SHORT_SUM_WORDS, n_words) && units[end] == units[first])
            end++;
        sum_bytes(shorts, tile, tables, first, end);

        int32_t zero = (int32_t)(end - first) * 4 * ANN_BYTE_ZERO;

        for (size_t g = 0; g < ANN_TILE_GROUPS; g++)
            for (size_t r = 0; r < ANN_PQ_GROUP_ROWS; r++)
                to[g * ANN_PQ_GROUP_ROWS + r] += units[first] * (float)(shorts[g][r] - zero);
    }
}
