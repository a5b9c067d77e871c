/*
 * Trains the rotation, block by block. Its rows are the eigenvectors of a symmetric matrix: the
 * residuals' second moments for PCA, and Gaussian noise for a uniformly random rotation.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/ivfpq/residuals.h"

#define SAMPLE_ROWS_PER_DIM 32
/* Variances below this share of the largest are rounding noise. */
#define VARIANCE_FLOOR 1e-7

/* LAPACK, which not every OpenBLAS has a header for. Fortran passes strings' lengths last. */
void ssyevd_(const char *job, const char *triangle, const int *order, float *matrix,
             const int *stride, float *values, float *work, const int *n_work, int *int_work,
             const int *n_int_work, int *info, size_t job_length, size_t triangle_length);

typedef struct Subspace {
    double log_volume; /* the sum of its axes' log variances so far */
    size_t number;
} Subspace;

static void make_identity(float *matrix, float *values, size_t width)
{
    memset(matrix, 0, sizeof(float) * width * width);
    for (size_t i = 0; i < width; i++)
        matrix[i * width + i] = values[i] = 1;
}

/* Replaces the matrix with its eigenvectors, as rows, by rising eigenvalue. */
static AnnStatus find_axes(AnnQueue *queue, float *matrix, float *values, int width)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    /* LAPACK's minimum, and room for its blocked algorithms. */
    int n_work = 1 + 6 * width + 2 * width * width + 128 * (width + 64);
    int n_int_work = 3 + 5 * width;
    float *work = ann_scope_host(&scope, sizeof(float) * n_work);
    int *int_work = ann_scope_host(&scope, sizeof(int) * n_int_work);
    int info = 0;

    if (queue->error.status)
        return queue->error.status;
    ssyevd_("V", "L", &width, matrix, &width, values, work, &n_work, int_work, &n_int_work, &info,
            1, 1);
    /* Any rotation gives right answers, so failure to converge costs only some speed. */
    if (info != 0)
        make_identity(matrix, values, width);
    return ANN_OK;
}

static int compare_volumes(const void *left, const void *right)
{
    const Subspace *a = left;
    const Subspace *b = right;

    if (a->log_volume != b->log_volume)
        return a->log_volume < b->log_volume ? -1 : 1;
    return (a->number > b->number) - (a->number < b->number);
}

/*
 * A subspace's error follows the product of its variances, and the total is least when those are
 * equal. So in each round, the widest axis left goes to the subspace with the lowest product.
 */
static void deal_axes(const AnnPqShape *shape, float *to, const float *axes, const float *variances,
                      size_t width, Subspace *subspaces)
{
    size_t n_subspaces = width / shape->pq_len;
    double least = fmax(variances[width - 1] * VARIANCE_FLOOR, 0x1p-126);
    size_t axis = width;

    for (size_t s = 0; s < n_subspaces; s++)
        subspaces[s] = (Subspace){.number = s};
    for (size_t round = 0; round < shape->pq_len; round++) {
        qsort(subspaces, n_subspaces, sizeof(Subspace), compare_volumes);
        for (size_t s = 0; s < n_subspaces; s++) {
            size_t output = subspaces[s].number * shape->pq_len + round;

            axis--;
            subspaces[s].log_volume += log(fmax(variances[axis], least));
            memcpy(to + output * shape->rot_block, axes + axis * width, sizeof(float) * width);
        }
    }
}

static float *symmetric_matrix(AnnScope *scope, AnnPqBuild *build, const AnnResiduals *sample,
                               size_t first, uint32_t width)
{
    size_t bytes = sizeof(float) * width * width;

    if (build->shape->rotation == ANN_ROTATION_PCA) {
        float *moments = ann_scope_device(scope, bytes);

        build->queue->device->gram(build->queue, moments,
                                   ann_rows(sample->values + first, build->rot_dim, nullptr),
                                   sample->capacity, width);
        return ann_scope_download(scope, moments, bytes);
    }

    float *noise = ann_scope_host(scope, bytes);

    for (size_t i = 0; noise && i < width; i++) {
        noise[i * width + i] = ann_random_normal(&build->random) * (float)M_SQRT2;
        for (size_t j = 0; j < i; j++)
            noise[i * width + j] = noise[j * width + i] = ann_random_normal(&build->random);
    }
    return noise;
}

static void train_block(AnnPqBuild *build, const AnnResiduals *sample, size_t first)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t block = build->shape->rot_block;
    uint32_t width = (uint32_t)ANN_MIN(block, build->rot_dim - first);
    size_t bytes = sizeof(float) * width * block;
    float *rotation = ann_segment_section(build->segment, build->segment->layout.rotation);
    float *axes = symmetric_matrix(&scope, build, sample, first, width);
    float *variances = ann_scope_host(&scope, sizeof(float) * width);
    Subspace *subspaces = ann_scope_host(&scope, sizeof(Subspace) * width);
    float *dealt = ann_scope_host(&scope, bytes);

    if (!dealt || find_axes(queue, axes, variances, (int)width))
        return;
    memset(dealt, 0, bytes);
    deal_axes(build->shape, dealt, axes, variances, width, subspaces);
    queue->device->upload(queue, rotation + first * block, dealt, bytes);
}

AnnStatus ann_ivfpq_train_rotation(AnnPqBuild *build)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t block = build->shape->rot_block;
    AnnResiduals sample = {};

    if (build->shape->rotation == ANN_ROTATION_NONE)
        return queue->error.status;
    if (build->shape->rotation == ANN_ROTATION_PCA) {
        sample = ann_residuals_open(
            &scope, build, ANN_MIN(build->n_trainable, ANN_MAX(SAMPLE_ROWS_PER_DIM * block, 4096)));
        ann_residuals_load(build, &sample, build->trainable, sample.capacity);
    }
    for (size_t first = 0; first < build->rot_dim && !ann_poll(queue, build->cancelled);
         first += block)
        train_block(build, &sample, first);
    return queue->error.status;
}
