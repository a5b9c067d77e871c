#include "postgres.h"

#include "access/reloptions.h"

#include "pg/options.h"

#define MIN_PQ_BITS 4
#define MAX_PQ_BITS 8

#define OPTION(field, type)                                                                        \
    {                                                                                              \
#field, type, offsetof(AnnOptions, field)                                                  \
    }

static relopt_kind ivfpq_kind;
static relopt_kind flat_kind;

static relopt_enum_elt_def codebook_kinds[] = {{"auto", ANN_CODEBOOK_AUTO},
                                               {"subspace", ANN_CODEBOOK_SUBSPACE},
                                               {"cluster", ANN_CODEBOOK_CLUSTER},
                                               {NULL, 0}};

static relopt_enum_elt_def rotations[] = {{"auto", ANN_ROTATION_AUTO},
                                          {"pca", ANN_ROTATION_PCA},
                                          {"random", ANN_ROTATION_RANDOM},
                                          {"none", ANN_ROTATION_NONE},
                                          {NULL, 0}};

static const relopt_parse_elt ivfpq_fields[] = {
    OPTION(n_lists, RELOPT_TYPE_INT),
    OPTION(pq_dim, RELOPT_TYPE_INT),
    OPTION(pq_bits, RELOPT_TYPE_INT),
    OPTION(codebook_kind, RELOPT_TYPE_ENUM),
    OPTION(rotation, RELOPT_TYPE_ENUM),
    OPTION(kmeans_n_iters, RELOPT_TYPE_INT),
    OPTION(kmeans_trainset_fraction, RELOPT_TYPE_REAL),
    OPTION(target_recall, RELOPT_TYPE_REAL),
    OPTION(n_probes, RELOPT_TYPE_INT),
    OPTION(refine_ratio, RELOPT_TYPE_REAL),
};

void ann_options_define(void)
{
    /* Build options take effect at the next build, which this lock keeps out. */
    const LOCKMODE lock = ShareUpdateExclusiveLock;

    flat_kind = add_reloption_kind();
    ivfpq_kind = add_reloption_kind();
    add_int_reloption(ivfpq_kind, "n_lists", "Number of inverted lists", 0, 1, ANN_MAX_LISTS, lock);
    add_int_reloption(ivfpq_kind, "pq_dim", "Number of codes in a row", 0, 1, ANN_MAX_DIMS, lock);
    add_int_reloption(ivfpq_kind, "pq_bits", "Bits in a code", 0, MIN_PQ_BITS, MAX_PQ_BITS, lock);
    add_enum_reloption(ivfpq_kind, "codebook_kind", "What shares a codebook", codebook_kinds,
                       ANN_CODEBOOK_AUTO,
                       "Valid values are \"auto\", \"subspace\" and \"cluster\".", lock);
    add_enum_reloption(ivfpq_kind, "rotation", "Rotation before encoding", rotations,
                       ANN_ROTATION_AUTO,
                       "Valid values are \"auto\", \"pca\", \"random\" and \"none\".", lock);
    add_int_reloption(ivfpq_kind, "kmeans_n_iters", "Rounds of k-means", 0, 1, 1000, lock);
    add_real_reloption(ivfpq_kind, "kmeans_trainset_fraction", "Share of the rows to train on", 0,
                       1e-6, 1, lock);
    add_real_reloption(ivfpq_kind, "target_recall", "Default for ann.target_recall", 0,
                       ANN_MIN_TARGET_RECALL, 1, lock);
    add_int_reloption(ivfpq_kind, "n_probes", "Default for ann.n_probes", 0, 1, ANN_MAX_LISTS,
                      lock);
    add_real_reloption(ivfpq_kind, "refine_ratio", "Default for ann.refine_ratio", 0, 1,
                       ANN_MAX_REFINE_RATIO, lock);
}

bytea *ann_ivfpq_options(Datum reloptions, bool validate)
{
    return build_reloptions(reloptions, validate, ivfpq_kind, sizeof(AnnOptions), ivfpq_fields,
                            lengthof(ivfpq_fields));
}

bytea *ann_flat_options(Datum reloptions, bool validate)
{
    return build_reloptions(reloptions, validate, flat_kind, sizeof(AnnOptions), NULL, 0);
}

AnnBuildOptions ann_build_options(Relation index)
{
    const AnnOptions *options = (const AnnOptions *)index->rd_options;

    if (!options)
        return (AnnBuildOptions){0};
    return (AnnBuildOptions){.n_lists = options->n_lists,
                             .pq_dim = options->pq_dim,
                             .pq_bits = options->pq_bits,
                             .codebook_kind = options->codebook_kind,
                             .rotation = options->rotation,
                             .kmeans_n_iters = options->kmeans_n_iters,
                             .kmeans_trainset_fraction = (float)options->kmeans_trainset_fraction};
}
