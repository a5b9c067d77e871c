/*
 * The state of one pass of an IVF-PQ search.
 *
 * The unit of scanning is a slot: one group of 32 interleaved rows, as seen from one probed list. A
 * query's slots are numbered in row order, so comparing slots breaks ties as comparing rows does.
 */
#ifndef ANN_CUDA_PQ_SEARCH_CUH
#define ANN_CUDA_PQ_SEARCH_CUH

#include "batch.cuh"

/* A run of 32 codes fills whole words at every code width. Tables are padded to whole runs. */
constexpr uint32_t ANN_RUN_CODES = 32;

/*
 * Lanes that look up different codewords of one subspace would queue for the same banks of shared
 * memory. Where codes are bytes, each subspace of a run has a bank to itself instead, and each lane
 * takes the subspaces in an order of its own.
 */
static __host__ __device__ constexpr bool ann_pq_is_banked(uint32_t pq_bits)
{
    return pq_bits == 8;
}

struct AnnPqEntry {
    uint32_t subspace;
    uint32_t code;
    uint32_t place; /* in a float32 table */
};

/* Numbers a table's entries so that a warp's are close together, in codebooks and tables alike. */
static inline __device__ AnnPqEntry ann_pq_entry(uint32_t pq_bits, uint32_t number)
{
    uint32_t subspace = (number / 8 >> pq_bits) * 8 + number % 8;
    uint32_t code = number / 8 & ((1U << pq_bits) - 1);
    uint32_t run = subspace / ANN_RUN_CODES;

    if (ann_pq_is_banked(pq_bits))
        return {subspace, code,
                ((run << pq_bits) + code) * ANN_RUN_CODES + subspace % ANN_RUN_CODES};
    return {subspace, code, (subspace << pq_bits) + code};
}

struct __align__(8) AnnPqSlot {
    uint32_t group;
    uint32_t list;
};

struct __align__(16) AnnPqQuery {
    float norm;
    float table_peak; /* the largest magnitude in its table */
    float screen_scale;
    uint32_t n_slots;
};

constexpr uint32_t ANN_SCREEN_QUERIES = 64;

/* A query that probes a list. */
struct __align__(8) AnnPqProber {
    uint32_t query;
    uint32_t first_slot;
};

/* Up to ANN_SCREEN_QUERIES of a list's probers. */
struct __align__(8) AnnPqTile {
    uint32_t list;
    uint32_t first;
};

/* Halves are scaled into range, and padded to a width of whole lines. */
struct AnnPqScreen {
    uint32_t max_slots;   /* before the screen; zero where there is none */
    uint16_t *codebooks;  /* [lines][256][halves of a line] */
    float *book_scales;   /* for each subspace */
    uint16_t *queries;    /* [n_queries][width] */
    uint32_t *lists;      /* [n_queries][max_probes] */
    uint32_t *n_probers;  /* [n_lists], and then the number of tiles */
    AnnPqProber *probers; /* [n_lists][n_queries] */
    AnnPqTile *tiles;
    uint32_t *minima; /* [n_queries][max_slots] */
};

struct AnnPqSearch {
    AnnPass pass;
    AnnIvfPq index;
    AnnProbe probe; /* with nothing left automatic */
    uint32_t rot_dim;
    uint32_t table_entries; /* of a query's own table; zero where each list has a codebook */
    uint32_t max_probes;
    uint32_t max_slots;
    AnnPqQuery *states;    /* [n_queries] */
    float *queries;        /* [n_queries][dims] */
    float *rotated;        /* [n_queries][rot_dim] */
    float *list_scores;    /* [n_queries][n_lists] */
    float *tables;         /* [n_queries][table_entries] */
    uint32_t *first_slots; /* [n_queries][max_probes + 1] */
    AnnPqSlot *slots;      /* [n_queries][max_slots] */
    uint32_t *minima;      /* [n_queries][max_slots] */
    uint32_t *keys;        /* [n_queries][max_slots][ANN_PQ_GROUP_ROWS] */
    uint64_t *slot_overflow;
    uint64_t *row_overflow;
    AnnPqScreen screen;
};

/* The groups that hold a list's rows, as the first and the number of them. */
static inline __device__ uint2 ann_pq_list_groups(const AnnIvfPq &index, uint32_t list)
{
    uint32_t start = index.list_starts[list], end = index.list_starts[list + 1];
    uint32_t first = start / ANN_PQ_GROUP_ROWS;

    return {first, start < end ? (end - 1) / ANN_PQ_GROUP_ROWS + 1 - first : 0};
}

/* For any row of the list's groups. */
static inline __device__ bool ann_pq_row_is_live(const AnnPqSearch &search, uint32_t list,
                                                 uint32_t row)
{
    uint32_t start = search.index.list_starts[list], end = search.index.list_starts[list + 1];

    return !ann_row_is_dead(search.pass, row) && row >= start && row < end;
}

/* Word i becomes word i ^ twist, in registers. The twist is a multiple of the unit. */
static __device__ __forceinline__ void ann_untwist(uint32_t (&words)[8], uint32_t twist,
                                                   uint32_t unit)
{
#pragma unroll
    for (uint32_t apart = unit; apart < 8; apart *= 2)
#pragma unroll
        for (uint32_t i = 0; i < 8; i++)
            if (!(i & apart)) {
                uint32_t low = words[i], high = words[i + apart];

                words[i] = twist & apart ? high : low;
                words[i + apart] = twist & apart ? low : high;
            }
}

static inline __host__ __device__ bool ann_pq_is_screened(const AnnPqSearch &search)
{
    return search.screen.max_slots > 0;
}

static inline __device__ uint32_t *ann_pq_tile_count(const AnnPqSearch &search)
{
    return search.screen.n_probers + search.index.n_lists;
}

/* Gives the search a screen, and fewer slots, if that would save time. */
void ann_pq_plan_screen(AnnPqSearch *search, const AnnBatch *batch);
void ann_pq_lay_out_screen(AnnPqSearch *search, AnnArena *arena);
/* Fills slots with the best of each query's, from its lists and their probers and tiles. */
void ann_pq_launch_screen(AnnQueue *queue, const AnnPqSearch &search);

/* Fills keys and minima, from everything above them. */
void ann_pq_launch_scan(AnnQueue *queue, const AnnPqSearch &search);

#endif
