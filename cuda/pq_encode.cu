/* PQ encoding: choose each subspace's nearest codeword, pack the codes and measure the rows. */
#include "block.cuh"
#include "device/formulas.h"
#include "operations.cuh"
#include "queue.cuh"

constexpr uint32_t ENCODE_WARPS = 8;

/* The smallest codebook, so every codebook is a whole number of these. */
constexpr uint32_t CODEWORD_TILE = 16;

struct Encoding {
    AnnIvfPq index;
    uint32_t first_row;
    uint32_t n_rows;
    const float *residuals;
    const uint32_t *lists;
    const float *rotated_centroids;
    uint8_t *choices; /* [n_rows][pq_dim] */
};

static __device__ const float *codebook_of(const AnnIvfPq &index, uint32_t list, uint32_t subspace)
{
    size_t book = index.codebook_kind == ANN_CODEBOOK_CLUSTER ? list : subspace;

    return index.codebooks + (book << index.pq_bits) * index.pq_len;
}

/* For the usual lengths: the point stays in registers, and a codeword is one or two loads. */
template <uint32_t LEN>
static __device__ uint32_t nearest_codeword(const float *point, const float *codebook,
                                            uint32_t n_codewords, uint32_t)
{
    struct alignas(ANN_MIN(LEN, 4) * sizeof(float)) Codeword {
        float values[LEN];
    };
    float own[LEN];
    float lowest = INFINITY;
    uint32_t nearest = 0;

#pragma unroll
    for (uint32_t i = 0; i < LEN; i++)
        own[i] = point[i];
#pragma unroll 8
    for (uint32_t code = 0; code < n_codewords; code++) {
        Codeword codeword = ((const Codeword *)codebook)[code];
        float distance = 0;

#pragma unroll
        for (uint32_t i = 0; i < LEN; i++)
            distance += (own[i] - codeword.values[i]) * (own[i] - codeword.values[i]);
        if (distance < lowest) {
            lowest = distance;
            nearest = code;
        }
    }
    return nearest;
}

/* For any length: each reading of the point serves a tile of codewords. */
template <>
__device__ uint32_t nearest_codeword<0>(const float *point, const float *codebook,
                                        uint32_t n_codewords, uint32_t len)
{
    float lowest = INFINITY;
    uint32_t nearest = 0;

    for (uint32_t first = 0; first < n_codewords; first += CODEWORD_TILE) {
        float distances[CODEWORD_TILE] = {};

        for (uint32_t i = 0; i < len; i++)
#pragma unroll
            for (uint32_t j = 0; j < CODEWORD_TILE; j++) {
                float difference = point[i] - codebook[(first + j) * len + i];

                distances[j] += difference * difference;
            }
#pragma unroll
        for (uint32_t j = 0; j < CODEWORD_TILE; j++)
            if (distances[j] < lowest) {
                lowest = distances[j];
                nearest = first + j;
            }
    }
    return nearest;
}

/* A warp takes one subspace of neighbouring rows, so that its lanes read the same codewords. */
template <uint32_t LEN> static __global__ void choose_codes_kernel(Encoding encoding)
{
    const AnnIvfPq &index = encoding.index;
    size_t row = (size_t)blockIdx.x * ANN_WARP + ann_lane();
    uint32_t subspace = blockIdx.y * ENCODE_WARPS + ann_warp();
    size_t place = row * index.pq_dim + subspace;

    if (row < encoding.n_rows && subspace < index.pq_dim)
        encoding.choices[place] = nearest_codeword<LEN>(
            encoding.residuals + place * index.pq_len,
            codebook_of(index, encoding.lists[row], subspace), 1 << index.pq_bits, index.pq_len);
}

static __device__ uint32_t code_word(const AnnIvfPq &index, const uint8_t *choices, uint32_t word)
{
    uint32_t first = word * 32 / index.pq_bits;
    uint32_t end = min(ANN_DIV_CEIL(word * 32 + 32, index.pq_bits), index.pq_dim);
    uint64_t bits = 0;

    for (uint32_t subspace = first; subspace < end; subspace++)
        bits |= (uint64_t)choices[subspace] << (subspace - first) * index.pq_bits;
    return bits >> (word * 32 - first * index.pq_bits);
}

static __device__ AnnPqTerms measure_row(const Encoding &encoding, size_t row)
{
    const AnnIvfPq &index = encoding.index;
    size_t rot_dim = index.pq_dim * index.pq_len;
    uint32_t list = encoding.lists[row];
    double bias = 0, error2 = 0;

    for (uint32_t i = ann_lane(); i < rot_dim; i += ANN_WARP) {
        uint32_t subspace = i / index.pq_len;
        uint32_t code = encoding.choices[row * index.pq_dim + subspace];
        double decoded = codebook_of(index, list, subspace)[code * index.pq_len + i % index.pq_len];
        double lost = encoding.residuals[row * rot_dim + i] - decoded;

        bias += decoded * (decoded + 2.0 * encoding.rotated_centroids[list * rot_dim + i]);
        error2 += lost * lost;
    }
    return {(float)ann_warp_sum(bias), ann_root_above(ann_warp_sum(error2))};
}

/* One warp stores one row. */
static __global__ void store_codes_kernel(Encoding encoding)
{
    const AnnIvfPq &index = encoding.index;
    size_t row = ann_grid_thread() / ANN_WARP;

    if (row >= encoding.n_rows)
        return;

    size_t stored_row = encoding.first_row + row;
    uint32_t n_words = ann_pq_words(index.pq_dim, index.pq_bits);
    uint32_t *code = index.codes + stored_row / ANN_PQ_GROUP_ROWS * n_words * ANN_PQ_GROUP_ROWS +
                     stored_row % ANN_PQ_GROUP_ROWS;
    AnnPqTerms terms = measure_row(encoding, row);

    for (uint32_t word = ann_lane(); word < n_words; word += ANN_WARP)
        code[word * ANN_PQ_GROUP_ROWS] =
            code_word(index, encoding.choices + row * index.pq_dim, word);
    if (ann_lane() == 0)
        index.terms[stored_row] = terms;
}

static auto choose_codes_kernel_for(const AnnIvfPq *index) -> void (*)(Encoding)
{
    switch ((uintptr_t)index->codebooks % sizeof(float4) == 0 ? index->pq_len : 0) {
    case 2:
        return choose_codes_kernel<2>;
    case 4:
        return choose_codes_kernel<4>;
    case 8:
        return choose_codes_kernel<8>;
    case 16:
        return choose_codes_kernel<16>;
    default:
        return choose_codes_kernel<0>;
    }
}

void ann_cuda_pq_encode(AnnQueue *queue, const AnnIvfPq *index, uint32_t first_row,
                        const float *residuals, const uint32_t *lists, uint32_t n_rows,
                        const float *rotated_centroids)
{
    size_t step = ANN_MIN(n_rows, ANN_SCRATCH_BYTES / index->pq_dim);
    uint8_t *choices = (uint8_t *)ann_cuda_scratch(queue, step * index->pq_dim);

    for (size_t done = 0; done < n_rows; done += step) {
        uint32_t count = ANN_MIN(step, n_rows - done);
        Encoding encoding = {*index,       (uint32_t)(first_row + done),
                             count,        residuals + done * index->pq_dim * index->pq_len,
                             lists + done, rotated_centroids,
                             choices};
        dim3 blocks = {ANN_DIV_CEIL(count, ANN_WARP), ANN_DIV_CEIL(index->pq_dim, ENCODE_WARPS)};

        ann_launch(queue, choose_codes_kernel_for(index), {blocks, ENCODE_WARPS * ANN_WARP},
                   encoding);
        ann_launch(queue, store_codes_kernel,
                   {ANN_DIV_CEIL(count, ENCODE_WARPS), ENCODE_WARPS * ANN_WARP}, encoding);
    }
}
