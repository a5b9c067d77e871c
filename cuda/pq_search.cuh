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
    uint32_t n_slots;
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
};

/* Fills keys and minima, from everything above them. */
void ann_pq_launch_scan(AnnQueue *queue, const AnnPqSearch &search);

#endif
