#include "postgres.h"

#include "access/reloptions.h"

#include "pg/column.h"
#include "pg/options.h"

#define OPTION(field, type)                                                                        \
    {.optname = #field, .opttype = (type), .offset = offsetof(AnnOptions, field)}

static relopt_kind ivfpq_kind;
static relopt_kind cagra_kind;
static relopt_kind flat_kind;

static relopt_enum_elt_def codebook_kinds[] = {{"auto", ANN_CODEBOOK_AUTO},
                                               {"subspace", ANN_CODEBOOK_SUBSPACE},
                                               {"cluster", ANN_CODEBOOK_CLUSTER},
                                               {nullptr, 0}};

static relopt_enum_elt_def rotations[] = {{"auto", ANN_ROTATION_AUTO},
                                          {"pca", ANN_ROTATION_PCA},
                                          {"random", ANN_ROTATION_RANDOM},
                                          {"none", ANN_ROTATION_NONE},
                                          {nullptr, 0}};

static relopt_enum_elt_def quantizations[] = {{"auto", ANN_QUANTIZATION_AUTO},
                                              {"fp16", ANN_QUANTIZATION_FP16},
                                              {"int8", ANN_QUANTIZATION_INT8},
                                              {"binary", ANN_QUANTIZATION_BINARY},
                                              {nullptr, 0}};

/* An exact search over signs would read most of the table. */
static relopt_enum_elt_def flat_quantizations[] = {{"auto", ANN_QUANTIZATION_AUTO},
                                                   {"fp16", ANN_QUANTIZATION_FP16},
                                                   {"int8", ANN_QUANTIZATION_INT8},
                                                   {nullptr, 0}};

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

static const relopt_parse_elt cagra_fields[] = {
    OPTION(graph_degree, RELOPT_TYPE_INT),  OPTION(intermediate_graph_degree, RELOPT_TYPE_INT),
    OPTION(quantization, RELOPT_TYPE_ENUM), OPTION(target_recall, RELOPT_TYPE_REAL),
    OPTION(itopk_size, RELOPT_TYPE_INT),    OPTION(search_width, RELOPT_TYPE_INT),
    OPTION(refine_ratio, RELOPT_TYPE_REAL),
};

/* Any target is met. Some frameworks cannot create an index with no option. */
static const relopt_parse_elt flat_fields[] = {OPTION(quantization, RELOPT_TYPE_ENUM),
                                               OPTION(target_recall, RELOPT_TYPE_REAL)};

static void define_ivfpq_options(LOCKMODE lock)
{
    add_int_reloption(ivfpq_kind, "n_lists", "Number of inverted lists", 0, 1, ANN_MAX_LISTS, lock);
    add_int_reloption(ivfpq_kind, "pq_dim", "Number of codes in a row", 0, 1, ANN_MAX_DIMS, lock);
    add_int_reloption(ivfpq_kind, "pq_bits", "Bits in a code", 0, ANN_MIN_PQ_BITS, ANN_MAX_PQ_BITS,
                      lock);
    add_enum_reloption(ivfpq_kind, "codebook_kind", "What shares a codebook", codebook_kinds,
                       ANN_CODEBOOK_AUTO,
                       "Valid values are \"auto\", \"subspace\" and \"cluster\".", lock);
    add_enum_reloption(ivfpq_kind, "rotation", "Rotation before encoding", rotations,
                       ANN_ROTATION_AUTO,
                       "Valid values are \"auto\", \"pca\", \"random\" and \"none\".", lock);
    add_int_reloption(ivfpq_kind, "kmeans_n_iters", "Rounds of k-means", 0, 1, 1000, lock);
    add_real_reloption(ivfpq_kind, "kmeans_trainset_fraction", "Share of the rows to train on", 0,
                       1e-6, 1, lock);
    add_int_reloption(ivfpq_kind, "n_probes", "Default for ann.n_probes", 0, 1, ANN_MAX_LISTS,
                      lock);
}

static void define_cagra_options(LOCKMODE lock)
{
    add_int_reloption(cagra_kind, "graph_degree", "Edges of each row", 0, ANN_MIN_DEGREE,
                      ANN_MAX_DEGREE, lock);
    add_int_reloption(cagra_kind, "intermediate_graph_degree", "Neighbours to choose edges from", 0,
                      ANN_MIN_DEGREE, ANN_MAX_NEIGHBOURS, lock);
    add_enum_reloption(cagra_kind, "quantization", "How rows are stored", quantizations,
                       ANN_QUANTIZATION_AUTO,
                       "Valid values are \"auto\", \"fp16\", \"int8\" and \"binary\".", lock);
    add_int_reloption(cagra_kind, "itopk_size", "Default for ann.itopk_size", 0, 1, ANN_MAX_BEAM,
                      lock);
    add_int_reloption(cagra_kind, "search_width", "Default for ann.search_width", 0, 1,
                      ANN_MAX_SEARCH_WIDTH, lock);
}

void ann_options_define(void)
{
    /* Build options take effect at the next build, which this lock keeps out. */
    const LOCKMODE lock = ShareUpdateExclusiveLock;

    flat_kind = add_reloption_kind();
    ivfpq_kind = add_reloption_kind();
    cagra_kind = add_reloption_kind();
    define_ivfpq_options(lock);
    define_cagra_options(lock);
    add_enum_reloption(flat_kind, "quantization", "How rows are stored", flat_quantizations,
                       ANN_QUANTIZATION_AUTO, "Valid values are \"auto\", \"fp16\" and \"int8\".",
                       lock);
    add_real_reloption(ivfpq_kind | cagra_kind | flat_kind, "target_recall",
                       "Default for ann.target_recall", 0, ANN_MIN_TARGET_RECALL, 1, lock);
    add_real_reloption(ivfpq_kind | cagra_kind, "refine_ratio", "Default for ann.refine_ratio", 0,
                       1, ANN_MAX_REFINE_RATIO, lock);
}

bytea *ann_ivfpq_options(Datum reloptions, bool validate)
{
    return build_reloptions(reloptions, validate, ivfpq_kind, sizeof(AnnOptions), ivfpq_fields,
                            lengthof(ivfpq_fields));
}

bytea *ann_cagra_options(Datum reloptions, bool validate)
{
    AnnOptions *options = build_reloptions(reloptions, validate, cagra_kind, sizeof(AnnOptions),
                                           cagra_fields, lengthof(cagra_fields));

    if (validate && options && options->intermediate_graph_degree > 0 &&
        options->intermediate_graph_degree < options->graph_degree)
        ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                        errmsg("intermediate_graph_degree must be at least graph_degree")));
    return (bytea *)options;
}

bytea *ann_flat_options(Datum reloptions, bool validate)
{
    return build_reloptions(reloptions, validate, flat_kind, sizeof(AnnOptions), flat_fields,
                            lengthof(flat_fields));
}

static void check_quantization(AnnMetric metric, AnnQuantization quantization)
{
    if (ann_metric_is_bitwise(metric) && quantization != ANN_QUANTIZATION_AUTO)
        ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                        errmsg("quantization does not apply to bit columns")));
    if (metric == ANN_METRIC_L1 && quantization == ANN_QUANTIZATION_BINARY)
        ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                        errmsg("binary quantization does not support L1 distance"),
                        errhint("Use fp16 or int8.")));
}

void ann_options_check(Relation index)
{
    check_quantization(ann_column(index).metric, ann_build_options(index).quantization);
}

AnnBuildOptions ann_build_options(Relation index)
{
    const AnnOptions *options = (const AnnOptions *)index->rd_options;

    if (!options)
        return (AnnBuildOptions){};
    return (AnnBuildOptions){.n_lists = options->n_lists,
                             .pq_dim = options->pq_dim,
                             .pq_bits = options->pq_bits,
                             .codebook_kind = options->codebook_kind,
                             .rotation = options->rotation,
                             .kmeans_n_iters = options->kmeans_n_iters,
                             .kmeans_trainset_fraction = (float)options->kmeans_trainset_fraction,
                             .graph_degree = options->graph_degree,
                             .intermediate_graph_degree = options->intermediate_graph_degree,
                             .quantization = options->quantization};
}
