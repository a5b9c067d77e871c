/* An untrained IVF-PQ index in host memory, with the rows that it stands for. */
#ifndef ANN_CONFORMANCE_PQ_INDEX_H
#define ANN_CONFORMANCE_PQ_INDEX_H

#include "suite.h"

typedef struct PqShape {
    uint32_t n_rows;
    uint32_t dims;
    uint32_t n_lists;
    uint32_t pq_dim;
    uint32_t pq_bits;
    uint32_t rot_block; /* zero for no rotation */
    AnnCodebookKind codebook_kind;
    Data data;
} PqShape;

typedef struct PqIndex {
    AnnIvfPq host; /* its codes, terms and reach are those of the latest pq_index_encode() */
    uint32_t rot_dim;
    float *rows;
    uint32_t *lists;
    float *residuals; /* rotated */
    float *rotated_centroids;
} PqIndex;

PqIndex pq_index_make(const PqShape *shape);
void pq_index_encode(PqIndex *index, Rig rig);
AnnIvfPq pq_index_upload(const PqIndex *index, Rig rig);

void pq_index_rotate(const PqIndex *index, float *to, const float *vector);
uint32_t pq_index_code(const PqIndex *index, size_t row, uint32_t subspace);
const float *pq_index_codeword(const PqIndex *index, size_t row, uint32_t subspace, uint32_t code);
size_t pq_index_codewords(const PqIndex *index);

#endif
