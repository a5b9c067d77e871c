/* Scoring rows of any encoding against one query, without the tensor cores. */
#ifndef ANN_CUDA_CODES_CUH
#define ANN_CUDA_CODES_CUH

#include <cuda_fp16.h>
#include <float.h>

#include "block.cuh"
#include "device/formulas.h"

/* A lane reads codes 16 bytes at a time, and has this many such chunks in flight. */
constexpr uint32_t ANN_CHUNKS_AHEAD = 6;

/*
 * A padded vector in shared memory. The floats that meet one chunk of codes are dealt, four at a
 * time, into planes, so that lanes with neighbouring chunks read neighbouring addresses.
 */
struct AnnPlanes {
    float4 *quads; /* [planes][n_chunks] */
    uint32_t n_chunks;
    uint32_t chunk_shift; /* log2 of the floats for each chunk */
    float unit;           /* zero, unless each chunk's first two planes now hold 16-bit multiples */

    __device__ float &operator[](uint32_t i) const
    {
        uint32_t plane = (i & ((1U << chunk_shift) - 1)) / 4;

        return ((float *)&quads[plane * n_chunks + (i >> chunk_shift)])[i % 4];
    }
};

static inline __device__ AnnPlanes ann_planes(void *shared, const AnnFlat &flat)
{
    uint32_t n_chunks = ann_flat_row_bytes(&flat) / sizeof(uint4);

    return {(float4 *)shared, n_chunks, 31U - __clz(ann_flat_width(&flat) / n_chunks), 0};
}

static inline __device__ void ann_rotate(AnnPlanes vector, uint32_t width)
{
    uint32_t span = ann_rotation_span(width);
    float factor = 1 / sqrtf((float)span);

    for (uint32_t round = 0; round < ANN_ROTATION_ROUNDS; round++) {
        uint32_t first = round % 2 ? width - span : 0;

        for (uint32_t i = threadIdx.x; i < span; i += blockDim.x)
            vector[first + i] *= ann_rotation_negates(round, i) ? -factor : factor;
        __syncthreads();
        for (uint32_t apart = 1; apart < span; apart *= 2) {
            for (uint32_t pair = threadIdx.x; pair < span / 2; pair += blockDim.x) {
                uint32_t low = first + 2 * pair - (pair & (apart - 1));
                float a = vector[low], b = vector[low + apart];

                vector[low] = a + b;
                vector[low + apart] = a - b;
            }
            __syncthreads();
        }
    }
}

/* The block pads and rotates a vector, which may be in host memory. Returns its norm2. */
static inline __device__ double ann_load_planes(AnnPlanes to, const AnnFlat &flat,
                                                const float *from)
{
    constexpr uint32_t AHEAD = 4;
    uint32_t width = ann_flat_width(&flat);
    double norm2 = 0;

    for (uint32_t first = threadIdx.x; first < width; first += AHEAD * blockDim.x) {
        float values[AHEAD];

#pragma unroll
        for (uint32_t step = 0, i = first; step < AHEAD; step++, i += blockDim.x)
            values[step] = i < flat.dims ? __ldcv(from + i) : 0;
#pragma unroll
        for (uint32_t step = 0, i = first; step < AHEAD; step++, i += blockDim.x) {
            float value = values[step];

            if (i < width)
                to[i] = value;
            norm2 += flat.encoding == ANN_ENCODING_BITS ? __popc(__float_as_uint(value))
                                                        : (double)value * value;
        }
    }
    norm2 = ann_block_sum(norm2);
    if (flat.encoding == ANN_ENCODING_SIGNS)
        ann_rotate(to, width);
    return norm2;
}

/* Integer products with bytes take far fewer instructions, and estimates can spare the bits. */
static inline __device__ void ann_narrow_planes(AnnPlanes *query, const AnnFlat &flat,
                                                AnnScore score, bool estimates)
{
    if (flat.encoding != ANN_ENCODING_BYTES || score == ANN_SCORE_L1 || !estimates)
        return;

    float peak = 0;

    for (uint32_t i = threadIdx.x; i < ann_flat_width(&flat); i += blockDim.x)
        peak = fmaxf(peak, fabsf(((const float *)query->quads)[i]));
    query->unit = fmaxf(ann_block_peak(peak) / INT16_MAX, FLT_MIN);

    auto narrow = [factor = 1 / query->unit](float4 quad) {
        return make_short4(__float2int_rn(quad.x * factor), __float2int_rn(quad.y * factor),
                           __float2int_rn(quad.z * factor), __float2int_rn(quad.w * factor));
    };

    for (uint32_t chunk = threadIdx.x; chunk < query->n_chunks; chunk += blockDim.x) {
        float4 *quads = query->quads + chunk;

        for (uint32_t plane = 0; plane < 2; plane++) {
            short4 both[2] = {narrow(quads[2 * plane * query->n_chunks]),
                              narrow(quads[(2 * plane + 1) * query->n_chunks])};

            memcpy(quads + plane * query->n_chunks, both, sizeof(both));
        }
    }
    __syncthreads();
}

static inline __device__ float ann_query_norm(const AnnFlat &flat, double norm2)
{
    return flat.encoding == ANN_ENCODING_BITS ? (float)norm2 : ann_root_above(norm2);
}

/* These go by the second-level cache alone, which is what keeps a resident kernel up to date. */
static inline __device__ AnnFlatTerms ann_load_terms(const AnnFlat &flat, uint32_t row)
{
    const AnnFlatTerms *terms = flat.terms + row;

    return {__ldcg(&terms->norm2), __ldcg(&terms->scale), __ldcg(&terms->error)};
}

static inline __device__ bool ann_is_dead(const uint32_t *dead, uint32_t row)
{
    return dead && (__ldcg(dead + row / 32) >> row % 32 & 1);
}

/* Putting a byte into a float's lowest bits is quicker than converting it. */
static inline __device__ float ann_decode_byte(uint32_t word, uint32_t i)
{
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4B000000, 0x7440 + i)) -
           (0x1p23F + 128);
}

template <AnnEncoding ENCODING>
static __device__ __forceinline__ float4 ann_decode_quad(const uint32_t (&words)[4], uint32_t quad)
{
    if constexpr (ENCODING == ANN_ENCODING_HALVES) {
        float2 low = __half22float2(*(const __half2 *)&words[2 * quad]);
        float2 high = __half22float2(*(const __half2 *)&words[2 * quad + 1]);

        return {low.x, low.y, high.x, high.y};
    }
    return {ann_decode_byte(words[quad], 0), ann_decode_byte(words[quad], 1),
            ann_decode_byte(words[quad], 2), ann_decode_byte(words[quad], 3)};
}

static inline __device__ float ann_signed(float value, uint32_t word, uint32_t bit)
{
    return __uint_as_float(__float_as_uint(value) ^ (word << (31 - bit) & 0x80000000));
}

enum AnnArithmetic {
    ANN_PRODUCTS,
    ANN_NARROW_PRODUCTS,
    ANN_DIFFERENCES,
};

template <AnnEncoding ENCODING, AnnArithmetic ARITHMETIC>
static __device__ __forceinline__ float ann_add_chunk(float sum, uint4 codes, const float4 *quads,
                                                      uint32_t n_chunks, float scale)
{
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};

    if constexpr (ENCODING == ANN_ENCODING_BITS) {
        uint4 query = *(const uint4 *)quads;

        return sum + (__popc(query.x & codes.x) + __popc(query.y & codes.y) +
                      __popc(query.z & codes.z) + __popc(query.w & codes.w));
    } else if constexpr (ARITHMETIC == ANN_NARROW_PRODUCTS) {
        int whole = 0;

#pragma unroll
        for (uint32_t plane = 0; plane < 2; plane++) {
            int4 q = *(const int4 *)&quads[plane * n_chunks];
            int first = words[2 * plane], second = words[2 * plane + 1];

            whole = __dp2a_hi(q.y, first, __dp2a_lo(q.x, first, whole));
            whole = __dp2a_hi(q.w, second, __dp2a_lo(q.z, second, whole));
        }
        sum += (float)whole;
    } else if constexpr (ENCODING == ANN_ENCODING_SIGNS) {
#pragma unroll
        for (uint32_t quad = 0; quad < 32; quad++) {
            float4 q = quads[quad * n_chunks];
            uint32_t word = words[quad / 8], bit = quad % 8 * 4;

            sum += (ann_signed(q.x, word, bit) + ann_signed(q.y, word, bit + 1)) +
                   (ann_signed(q.z, word, bit + 2) + ann_signed(q.w, word, bit + 3));
        }
    } else {
#pragma unroll
        for (uint32_t quad = 0; quad < (ENCODING == ANN_ENCODING_HALVES ? 2 : 4); quad++) {
            float4 q = quads[quad * n_chunks], h = ann_decode_quad<ENCODING>(words, quad);

            if constexpr (ARITHMETIC == ANN_DIFFERENCES)
                sum += fabsf(fmaf(-scale, h.x, q.x)) + fabsf(fmaf(-scale, h.y, q.y)) +
                       fabsf(fmaf(-scale, h.z, q.z)) + fabsf(fmaf(-scale, h.w, q.w));
            else
                sum = fmaf(q.w, h.w, fmaf(q.z, h.z, fmaf(q.y, h.y, fmaf(q.x, h.x, sum))));
        }
    }
    return sum;
}

/* Lanes that share a row. It depends only on the row's size, and so does the order of its sum. */
template <AnnEncoding ENCODING> static inline __device__ uint32_t ann_row_lanes(uint32_t n_chunks)
{
    uint32_t lanes = ENCODING == ANN_ENCODING_SIGNS ? 1 : 2;

    while (lanes < ANN_WARP &&
           lanes * (ENCODING == ANN_ENCODING_SIGNS ? 3 : ANN_CHUNKS_AHEAD) < n_chunks)
        lanes *= 2;
    return lanes;
}

template <AnnEncoding ENCODING, AnnArithmetic ARITHMETIC, typename Rows, typename Sink>
static __device__ __forceinline__ void ann_sum_rows_as(const AnnFlat &flat, AnnPlanes query,
                                                       Rows rows, uint32_t count, Sink sink)
{
    constexpr uint32_t AHEAD = ENCODING == ANN_ENCODING_SIGNS ? 1 : ANN_CHUNKS_AHEAD;
    uint32_t n_chunks = query.n_chunks, lanes = ann_row_lanes<ENCODING>(n_chunks);
    uint32_t lane = threadIdx.x & (lanes - 1), shift = __ffs(lanes) - 1;
    uint32_t team = ann_lane() >> shift;

    for (uint32_t i = threadIdx.x >> shift; i - team < count; i += blockDim.x >> shift) {
        uint32_t row = rows(min(i, count - 1)), end = i < count ? n_chunks : 0;
        const uint4 *codes = (const uint4 *)flat.codes + (size_t)row * n_chunks;
        AnnFlatTerms terms = ann_load_terms(flat, row);
        float sum = 0;

        for (uint32_t first = lane; first < end; first += AHEAD * lanes) {
            uint4 chunks[AHEAD];

#pragma unroll
            for (uint32_t step = 0; step < AHEAD; step++)
                chunks[step] =
                    first + step * lanes < end ? __ldcg(codes + first + step * lanes) : uint4{};
#pragma unroll
            for (uint32_t step = 0; step < AHEAD; step++)
                if (first + step * lanes < end)
                    sum = ann_add_chunk<ENCODING, ARITHMETIC>(sum, chunks[step],
                                                              query.quads + first + step * lanes,
                                                              n_chunks, terms.scale);
        }
        for (uint32_t distance = lanes / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(ANN_ALL_LANES, sum, distance);
        if (i < count && lane == 0)
            sink(row, ARITHMETIC == ANN_NARROW_PRODUCTS ? sum * query.unit : sum, terms);
    }
}

/* The block sums rows(0) to rows(count - 1). One thread calls sink(row, sum, terms) for each. */
template <typename Rows, typename Sink>
static __device__ __forceinline__ void ann_sum_rows(const AnnFlat &flat, AnnScore score,
                                                    AnnPlanes query, Rows rows, uint32_t count,
                                                    Sink sink)
{
    bool is_l1 = score == ANN_SCORE_L1;

    if (flat.encoding == ANN_ENCODING_HALVES && !is_l1)
        ann_sum_rows_as<ANN_ENCODING_HALVES, ANN_PRODUCTS>(flat, query, rows, count, sink);
    else if (flat.encoding == ANN_ENCODING_HALVES)
        ann_sum_rows_as<ANN_ENCODING_HALVES, ANN_DIFFERENCES>(flat, query, rows, count, sink);
    else if (query.unit > 0)
        ann_sum_rows_as<ANN_ENCODING_BYTES, ANN_NARROW_PRODUCTS>(flat, query, rows, count, sink);
    else if (flat.encoding == ANN_ENCODING_BYTES && !is_l1)
        ann_sum_rows_as<ANN_ENCODING_BYTES, ANN_PRODUCTS>(flat, query, rows, count, sink);
    else if (flat.encoding == ANN_ENCODING_BYTES)
        ann_sum_rows_as<ANN_ENCODING_BYTES, ANN_DIFFERENCES>(flat, query, rows, count, sink);
    else if (flat.encoding == ANN_ENCODING_SIGNS)
        ann_sum_rows_as<ANN_ENCODING_SIGNS, ANN_PRODUCTS>(flat, query, rows, count, sink);
    else
        ann_sum_rows_as<ANN_ENCODING_BITS, ANN_PRODUCTS>(flat, query, rows, count, sink);
}

#endif
