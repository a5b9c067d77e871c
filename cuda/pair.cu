/*
 * The nearest targets of many points, from tensor-core products with the selection fused in. Each
 * point has a threshold and a pile of the candidates that passed it. When a pile fills up, a warp
 * keeps its k best and lowers the threshold, so nearly every product costs one comparison.
 */
#include "candidate.cuh"
#include "device/formulas.h"
#include "half_tile.cuh"
#include "operations.cuh"
#include "queue.cuh"

/* The tile's rows are targets, and its queries are points. */
template <AnnEncoding E> using TileOf = AnnHalfTile<E, 128, 128, 32, 64, 3>;
using Tile = TileOf<ANN_ENCODING_HALVES>;

constexpr uint32_t POINTS = Tile::QUERIES;
constexpr uint32_t TARGETS = Tile::ROWS;
constexpr uint32_t OWN_TARGETS = Tile::WARP_ROWS / 8;
constexpr uint32_t PILE = 512;
constexpr uint32_t BLOCKS_PER_MULTIPROCESSOR = 2;

static_assert(PILE - TARGETS > ANN_MAX_NEIGHBOURS, "a trimmed pile has room for another tile");

struct Pairs {
    AnnPairing pairing; /* its groups are pieces of at most POINTS points */
    uint32_t *nearest;
    uint32_t *next_piece;
    uint64_t *piles; /* [blocks][POINTS][PILE] */
};

struct Block {
    AnnGroup piece;
    uint32_t points[POINTS];
    float factors[POINTS]; /* the one term of a point that its scores need */
    float limits[POINTS];
    uint32_t counts[POINTS];
    uint32_t targets[TARGETS];
};

static_assert(Tile::SHARED_BYTES + sizeof(Block) <= 99 << 10, "the most that some cards have");

/* Reorders a pile so that it holds only its k lowest candidates. Returns the highest of them. */
static __device__ uint64_t trim_pile(uint64_t *pile, uint32_t count, uint32_t k)
{
    uint64_t own[PILE / ANN_WARP];
    uint64_t limit = 0;
    uint32_t n_kept = 0;

#pragma unroll
    for (uint32_t i = 0; i < PILE / ANN_WARP; i++)
        own[i] = i * ANN_WARP + ann_lane() < count ? pile[i * ANN_WARP + ann_lane()] : UINT64_MAX;
    /* Finds, bit by bit, a limit with exactly k below it. Candidates are distinct, so one exists.
     */
    for (uint64_t bit = 1ULL << 63; bit > 0 && n_kept < k; bit >>= 1) {
        uint32_t below = 0;

#pragma unroll
        for (uint32_t i = 0; i < PILE / ANN_WARP; i++)
            below += own[i] < (limit | bit);
        below = __reduce_add_sync(ANN_ALL_LANES, below);
        if (below <= k) {
            limit |= bit;
            n_kept = below;
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < PILE / ANN_WARP; i++) {
        uint32_t keeping = __ballot_sync(ANN_ALL_LANES, own[i] < limit);

        if (own[i] < limit)
            pile[__popc(keeping & ((1U << ann_lane()) - 1))] = own[i];
        pile += __popc(keeping);
    }
    __syncwarp();
    return limit - 1;
}

static __device__ void trim_piles(Block *block, uint64_t *piles, uint32_t k, uint32_t most)
{
    for (uint32_t point = ann_warp(); point < POINTS; point += Tile::THREADS / ANN_WARP) {
        if (block->counts[point] <= most)
            continue;

        uint64_t highest = trim_pile(piles + point * PILE, block->counts[point], k);

        if (ann_lane() == 0) {
            block->limits[point] =
                ann_key_score(min(ann_candidate_key(highest), ann_key(INFINITY)));
            block->counts[point] = k;
        }
    }
    __syncwarp();
}

template <AnnEncoding E>
static __device__ __forceinline__ void offer_tile(const AnnPairing &pairing, Block *block,
                                                  uint64_t *piles, uint32_t n_targets)
{
    const AnnFlat &targets = pairing.targets;
    bool is_own = pairing.points.codes == targets.codes;
    AnnScore score = E == ANN_ENCODING_BITS ? pairing.score : ANN_SCORE_L2;
    AnnFlatTerms terms[OWN_TARGETS];
    uint32_t rows[OWN_TARGETS];

#pragma unroll
    for (uint32_t i = 0; i < OWN_TARGETS; i++)
        terms[i] = targets.terms[block->targets[Tile::row(i)]];

    auto tile = ann_half_products<TileOf<E>>(
        AnnListedVectors{(const uint16_t *)targets.codes, block->targets},
        AnnListedVectors{(const uint16_t *)pairing.points.codes, block->points},
        ann_flat_row_bytes(&targets) / sizeof(uint16_t));

#pragma unroll
    for (uint32_t i = 0; i < OWN_TARGETS; i++)
        rows[i] = block->targets[Tile::row(i)];
#pragma unroll
    for (uint32_t j = 0; j < Tile::WARP_QUERIES / 4; j++) {
        uint32_t point = Tile::query(j);
        uint32_t row = block->points[point];
        AnnFlatTerms own = {block->factors[point], block->factors[point], 0};
        float limit = block->limits[point], scores[OWN_TARGETS], lowest = NAN;

#pragma unroll
        for (uint32_t i = 0; i < OWN_TARGETS; i++) {
            scores[i] = ann_pair_score(score, own, terms[i], tile.product(i, j));
            if (Tile::row(i) >= n_targets || (is_own && row == rows[i]))
                scores[i] = NAN;
            lowest = fminf(lowest, scores[i]);
        }
        /* Where one is wanted, only the best of a warp's targets needs to go on the pile. */
        if (pairing.k == 1 && __any_sync(ANN_ALL_LANES, lowest <= limit)) {
#pragma unroll
            for (uint32_t distance = 4; distance < ANN_WARP; distance *= 2)
                lowest = fminf(lowest, __shfl_xor_sync(ANN_ALL_LANES, lowest, distance));
            limit = lowest < limit ? lowest : limit;
        }
        if (!(lowest <= limit))
            continue;
#pragma unroll
        for (uint32_t i = 0; i < OWN_TARGETS; i++)
            if (scores[i] <= limit)
                piles[point * PILE + atomicAdd(&block->counts[point], 1)] =
                    ann_candidate(ann_key(scores[i]), ann_pair_order(row, rows[i]));
    }
}

static __device__ void write_nearest(const Pairs &pairs, const Block &block, const uint64_t *piles)
{
    uint32_t k = pairs.pairing.k;

    for (uint32_t point = ann_warp(); point < block.piece.n_points;
         point += Tile::THREADS / ANN_WARP) {
        const uint64_t *pile = piles + point * PILE;
        uint32_t row = block.points[point], count = block.counts[point];
        uint32_t *nearest = pairs.nearest + (size_t)row * k;

        for (uint32_t i = ann_lane(); i < count; i += ANN_WARP) {
            uint64_t own = pile[i];
            uint32_t rank = 0;

#pragma unroll 8
            for (uint32_t other = 0; other < count; other++)
                rank += pile[other] < own;
            /* The order undoes itself. */
            nearest[rank] = ann_pair_order(row, ann_candidate_id(own));
        }
        for (uint32_t i = count + ann_lane(); i < k; i += ANN_WARP)
            nearest[i] = ANN_NO_ROW;
    }
}

/* The last of a run stands in for those beyond it. */
static __device__ uint32_t listed_row(const uint32_t *rows, size_t first, size_t count, size_t i)
{
    size_t position = first + min(i, count - 1);

    return rows ? rows[position] : position;
}

static __device__ bool take_piece(const Pairs &pairs, Block *block)
{
    const AnnPairing &pairing = pairs.pairing;

    __syncthreads();
    if (threadIdx.x == 0) {
        uint32_t number = atomicAdd(pairs.next_piece, 1);

        block->piece = number < pairing.n_groups ? pairing.groups[number] : AnnGroup{};
    }
    __syncthreads();

    AnnGroup piece = block->piece;

    if (threadIdx.x < POINTS && piece.n_points > 0) {
        uint32_t row =
            listed_row(pairing.point_rows, piece.first_point, piece.n_points, threadIdx.x);
        AnnFlatTerms terms = pairing.points.terms[row];

        block->points[threadIdx.x] = row;
        block->factors[threadIdx.x] =
            pairing.score == ANN_SCORE_JACCARD ? terms.norm2 : terms.scale;
        block->limits[threadIdx.x] = threadIdx.x < piece.n_points ? INFINITY : NAN;
        block->counts[threadIdx.x] = 0;
    }
    return piece.n_points > 0;
}

template <AnnEncoding E>
static __global__ void __launch_bounds__(Tile::THREADS, BLOCKS_PER_MULTIPROCESSOR)
    pair_kernel(Pairs pairs)
{
    __shared__ Block block;
    const AnnPairing &pairing = pairs.pairing;
    uint64_t *piles = pairs.piles + (size_t)blockIdx.x * POINTS * PILE;

    while (take_piece(pairs, &block)) {
        uint32_t n_targets = block.piece.n_centroids;
        auto target = [&](uint32_t first) {
            return listed_row(pairing.target_rows, block.piece.first_centroid, n_targets,
                              first + threadIdx.x % TARGETS);
        };
        uint32_t next = n_targets > 0 ? target(0) : 0;

        for (uint32_t first = 0; first < n_targets; first += TARGETS) {
            if (threadIdx.x < TARGETS)
                block.targets[threadIdx.x] = next;
            __syncthreads();
            next = target(first + TARGETS);
            offer_tile<E>(pairing, &block, piles, n_targets - first);
            __syncthreads();
            trim_piles(&block, piles, pairing.k, PILE - TARGETS);
        }
        __syncthreads();
        trim_piles(&block, piles, pairing.k, pairing.k);
        write_nearest(pairs, block, piles);
    }
}

void ann_cuda_pair(AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing)
{
    uint32_t n_pieces = ann_cut_groups(nullptr, pairing->groups, pairing->n_groups, POINTS);
    uint32_t blocks =
        ANN_MIN(n_pieces, ann_cuda_device(queue)->n_multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
    size_t pile_bytes = sizeof(uint64_t) * blocks * POINTS * PILE;
    AnnGroup *pieces = (AnnGroup *)ann_cuda_staging(queue, n_pieces * sizeof(AnnGroup));
    char *scratch = ann_cuda_scratch(queue, pile_bytes + sizeof(uint32_t));
    Pairs pairs = {*pairing, nearest, (uint32_t *)(scratch + pile_bytes), (uint64_t *)scratch};

    if (ann_cuda_failed(queue))
        return;
    pairs.pairing.groups = pieces;
    pairs.pairing.n_groups = ann_cut_groups(pieces, pairing->groups, pairing->n_groups, POINTS);
    ann_cuda_zero(queue, pairs.next_piece, sizeof(uint32_t));
    ann_launch(queue,
               pairing->points.encoding == ANN_ENCODING_BITS ? pair_kernel<ANN_ENCODING_BITS>
                                                             : pair_kernel<ANN_ENCODING_HALVES>,
               {blocks, Tile::THREADS, Tile::SHARED_BYTES}, pairs);
    ann_cuda_finish(queue);
}
