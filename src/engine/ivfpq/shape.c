/* Settles the index options: fills in automatic ones, and lowers those that the data rules out. */
#include <math.h>

#include "engine/ivfpq/build.h"

#define DEFAULT_KMEANS_ITERS 10
#define MIN_ROWS_PER_LIST 4
#define TRAINING_ROWS_PER_LIST 128
/* Finding a block's axes takes cubic time, and each query reads the whole rotation. */
#define MAX_ROTATION_BLOCK 1536
#define MAX_ROTATION_FLOATS (6 << 20)

static uint32_t choose_lists(uint32_t wanted, uint32_t n_rows, uint32_t n_trainable)
{
    /* More lists mean fewer rows scanned at a given recall, but lists of under 128 scan badly. */
    uint32_t n_lists = wanted ? wanted : (uint32_t)fmin(2 * sqrt(n_rows), n_rows / 128.0);
    uint32_t most = ANN_MIN(n_trainable / MIN_ROWS_PER_LIST, ANN_MAX_LISTS);

    return ANN_MAX(ANN_MIN(n_lists, most), 1);
}

/*
 * Every candidate costs a heap read, so codes are long enough that few are needed: about 200 bytes,
 * whose fp16 tables fit a GPU's shared memory, but never under one bit for each dimension.
 */
static uint32_t choose_pq_dim(uint32_t dims, uint32_t pq_bits)
{
    uint32_t bits_per_dim = dims <= 32 ? 8 : dims <= 384 ? 4 : dims <= 1024 ? 2 : 1;
    uint32_t pq_len = 1;

    while (pq_len * bits_per_dim * 3 / 2 < pq_bits)
        pq_len *= 2;
    return ANN_DIV_CEIL(dims, pq_len);
}

/* Blocks of whole subspaces and about equal size, or 0 where even one subspace is too wide. */
static uint32_t choose_rot_block(uint32_t pq_dim, uint32_t pq_len)
{
    uint32_t most = ANN_MIN(MAX_ROTATION_BLOCK, MAX_ROTATION_FLOATS / (pq_dim * pq_len)) / pq_len;

    if (most == 0)
        return 0;

    uint32_t n_blocks = ANN_DIV_CEIL(pq_dim, most);

    return ANN_DIV_CEIL(pq_dim, n_blocks) * pq_len;
}

static void choose_rotation(AnnPqShape *shape, AnnRotation wanted)
{
    /* Scalar codes give every axis the same bits, so there is no variance to deal out. */
    AnnRotation automatic = shape->pq_len > 1 ? ANN_ROTATION_PCA : ANN_ROTATION_NONE;

    shape->rotation = wanted ? wanted : automatic;
    if (shape->rotation != ANN_ROTATION_NONE)
        shape->rot_block = choose_rot_block(shape->pq_dim, shape->pq_len);
    if (shape->rot_block == 0)
        shape->rotation = ANN_ROTATION_NONE;
}

AnnPqShape ann_ivfpq_choose_shape(const AnnBuildOptions *options, uint32_t dims, uint32_t n_rows,
                                  uint32_t n_trainable)
{
    AnnPqShape shape = {
        .n_lists = choose_lists(options->n_lists, n_rows, n_trainable),
        .pq_bits = options->pq_bits
                       ? ANN_MAX(ANN_MIN(options->pq_bits, ANN_MAX_PQ_BITS), ANN_MIN_PQ_BITS)
                       : ANN_MAX_PQ_BITS,
        .codebook_kind = options->codebook_kind ? options->codebook_kind : ANN_CODEBOOK_SUBSPACE,
        .kmeans_n_iters = options->kmeans_n_iters ? options->kmeans_n_iters : DEFAULT_KMEANS_ITERS,
    };
    double n_training = options->kmeans_trainset_fraction > 0
                            ? (double)options->kmeans_trainset_fraction * n_rows
                            : (double)TRAINING_ROWS_PER_LIST * shape.n_lists;

    shape.kmeans_n_rows =
        (uint32_t)fmin(fmax(round(n_training), MIN_ROWS_PER_LIST * shape.n_lists), n_trainable);
    shape.pq_dim =
        options->pq_dim ? ANN_MIN(options->pq_dim, dims) : choose_pq_dim(dims, shape.pq_bits);
    shape.pq_len = ANN_DIV_CEIL(dims, shape.pq_dim);
    choose_rotation(&shape, options->rotation);
    return shape;
}
