/* The true neighbours of a sample's queries, by which calibration judges searches. */
#ifndef ANN_TRUTH_H
#define ANN_TRUTH_H

#include "engine/support/sample.h"

typedef struct AnnNeighbour {
    float score; /* the same for rows that tie */
    uint32_t row;
    /* These two are for IVF-PQ to fill in. */
    uint32_t probe_rank;    /* from 0 */
    uint32_t estimate_rank; /* from 0; max_window if it was not found */
} AnnNeighbour;

/* A larger group is a cluster, which real queries fall into too. */
#define ANN_MAX_TWINS 32

/*
 * A query's own row, and then rows that are far nearer to it than any other, as when a document is
 * stored twice. A real query has no such help, so calibration treats them all as absent.
 */
typedef struct AnnTwins {
    bool is_unfit; /* they cannot be told or hidden, so the query is too easy */
    float gap;     /* in score, to the nearest other row */
    uint32_t count;
    uint32_t rows[ANN_MAX_TWINS];
} AnnTwins;

/* What halves cannot tell about a query. */
typedef struct AnnBlur {
    float width;   /* of the bounds on a score */
    float horizon; /* past this score, there may be nearer rows than the neighbours */
} AnnBlur;

typedef struct AnnTruth {
    const float *queries; /* host: the first held-out rows, framed as queries */
    uint32_t n_queries;
    uint32_t n_neighbours;
    AnnNeighbour *neighbours; /* [n_queries][n_neighbours], nearest first, without the twins */
    AnnTwins *twins;          /* [n_queries] */
    AnnBlur *blurs;           /* [n_queries] */
    float *norms;             /* of the queries */
} AnnTruth;

static inline bool ann_is_twin(const AnnTwins *twins, uint32_t row)
{
    for (size_t i = 0; i < twins->count; i++)
        if (twins->rows[i] == row)
            return true;
    return false;
}

static inline AnnNeighbour *ann_truth_neighbours(const AnnTruth *truth, size_t query)
{
    return truth->neighbours + query * truth->n_neighbours;
}

/* Finds enough neighbours to judge searches for up to k, by exact search of the packed rows. */
AnnStatus ann_truth_find(AnnScope *scope, const AnnSample *sample, const AnnFlat *flat, uint32_t k,
                         AnnTruth *truth);

#endif
