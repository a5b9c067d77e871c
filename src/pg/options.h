/* The options of CREATE INDEX ... WITH. One that is not given is zero, for automatic. */
#ifndef ANN_OPTIONS_H
#define ANN_OPTIONS_H

#include "utils/rel.h"

#include "protocol/types.h"

#define ANN_MIN_TARGET_RECALL 0.01
#define ANN_MAX_REFINE_RATIO 1000

typedef struct AnnOptions {
    int32 vl_len_;
    int n_lists;
    int pq_dim;
    int pq_bits;
    int codebook_kind;
    int rotation;
    int kmeans_n_iters;
    double kmeans_trainset_fraction;
    int graph_degree;
    int intermediate_graph_degree;
    int quantization;

    double target_recall;
    int n_probes;
    double refine_ratio;
    int itopk_size;
    int search_width;
} AnnOptions;

void ann_options_define(void);
bytea *ann_ivfpq_options(Datum reloptions, bool validate);
bytea *ann_cagra_options(Datum reloptions, bool validate);
bytea *ann_flat_options(Datum reloptions, bool validate);
/* Raises an error for options that the index's column rules out. */
void ann_options_check(Relation index);
AnnBuildOptions ann_build_options(Relation index);

#endif
