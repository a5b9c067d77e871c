/* combine, norms, products and gram. Strides leave gaps, which outputs must not touch. */
#include "suite.h"

enum {
    GAP = 3
};

typedef struct MatrixCase {
    const char *name;
    size_t n_a;
    size_t n_b;
    uint32_t width;
    Data data;
} MatrixCase;

static const MatrixCase cases[] = {
    {"no rows", 0, 5, 7, DATA_NORMAL},
    {"no columns", 5, 0, 7, DATA_NORMAL},
    {"one element", 1, 1, 1, DATA_NORMAL},
    {"narrow", 5000, 3, 3, DATA_NORMAL},
    {"whole tiles", 256, 128, 128, DATA_NORMAL},
    {"awkward", 301, 131, 257, DATA_NORMAL},
    {"wide", 9, 17, 1000, DATA_NORMAL},
    {"tiny", 70, 40, 33, DATA_TINY},
    {"huge", 12, 40, 33, DATA_HUGE},
    {"uneven", 700, 40, 33, DATA_UNEVEN},
};

/* What an output element should be. An exact value of NaN marks poison that must stay. */
typedef struct Target {
    double exact;
    double tolerance;
} Target;

typedef struct Operands {
    const MatrixCase *shape;
    size_t stride;
    float *a;
    float *b;
    uint32_t *a_index;  /* n_a rows of a, with repeats */
    uint32_t *to_index; /* a permutation of them */
} Operands;

static Operands make_operands(const MatrixCase *shape)
{
    Operands operands = {.shape = shape, .stride = shape->width + GAP};

    operands.a = random_matrix(shape->data, shape->n_a, operands.stride);
    operands.b = random_matrix(shape->data, shape->n_b + 1, operands.stride);
    operands.a_index = host_array(shape->n_a, sizeof(uint32_t));
    operands.to_index = host_array(shape->n_a, sizeof(uint32_t));
    for (size_t i = 0; i < shape->n_a; i++) {
        operands.a_index[i] = random_below(shape->n_a);
        operands.to_index[i] = shape->n_a - 1 - i;
    }
    return operands;
}

static AnnRows upload_rows(Rig rig, const float *host, size_t n_rows, size_t stride,
                           const uint32_t *index)
{
    return (AnnRows){to_device(rig, host, n_rows * stride, sizeof(float)), stride,
                     to_device(rig, index, n_rows, sizeof(uint32_t))};
}

static Target *untouched_targets(size_t count)
{
    Target *targets = host_array(count, sizeof(Target));

    for (size_t i = 0; i < count; i++)
        targets[i].exact = NAN;
    return targets;
}

static Target dot_target(const float *a, const float *b, size_t length, size_t stride)
{
    double sum = 0, magnitude = 0;

    for (size_t i = 0; i < length; i++) {
        sum += (double)a[i * stride] * b[i * stride];
        magnitude += fabs((double)a[i * stride] * b[i * stride]);
    }
    return (Target){sum, ann_sum_error(length) * magnitude + ANN_UNDERFLOW};
}

static void check(float *(*compute)(Rig, const Operands *), const Operands *operands,
                  const Target *targets, size_t count)
{
    const float *got = to_host(tested, compute(tested, operands), count, sizeof(float));
    const float *plain = to_host(reference, compute(reference, operands), count, sizeof(float));

    for (size_t i = 0; i < count; i++)
        if (isnan(targets[i].exact))
            EXPECT(isnan(got[i]), "element %zu lies in a gap but was written", i);
        else
            EXPECT(fabs(got[i] - targets[i].exact) <= targets[i].tolerance &&
                       fabs((double)got[i] - plain[i]) <= 2 * targets[i].tolerance,
                   "element %zu is %.9g, not %.9g; the reference has %.9g", i, got[i],
                   targets[i].exact, plain[i]);
}

/* A gather, a scatter and a repeated row, then a scaling in place. */
static float *compute_combine(Rig rig, const Operands *operands)
{
    size_t n = operands->shape->n_a;
    AnnRows a = upload_rows(rig, operands->a, n, operands->stride, operands->a_index);
    AnnRows b = {to_device(rig, operands->b, operands->stride, sizeof(float)), 0, nullptr};
    AnnRows to = {device_array(rig, n * operands->stride, sizeof(float)), operands->stride,
                  to_device(rig, operands->to_index, n, sizeof(uint32_t))};

    rig.device->combine(rig.queue, to, a, 0.3F, b, -1.5F, n, operands->shape->width);
    to.index = nullptr;
    rig.device->combine(rig.queue, to, to, 2, (AnnRows){}, 7, n, operands->shape->width);
    return to.data;
}

static void combine_case(const void *input)
{
    Operands operands = make_operands(input);
    size_t n = operands.shape->n_a, stride = operands.stride;
    Target *targets = untouched_targets(n * stride);

    for (size_t i = 0; i < n; i++)
        for (size_t j = 0; j < operands.shape->width; j++) {
            double a = 2.0 * 0.3F * operands.a[operands.a_index[i] * stride + j];
            double b = -3.0 * operands.b[j];

            targets[operands.to_index[i] * stride + j] =
                (Target){a + b, (fabs(a) + fabs(b)) * 0x1p-22};
        }
    check(compute_combine, &operands, targets, n * stride);
}

static float *compute_norms(Rig rig, const Operands *operands)
{
    size_t n = operands->shape->n_a;
    float *norms2 = device_array(rig, n + GAP, sizeof(float));

    rig.device->norms(rig.queue, norms2,
                      upload_rows(rig, operands->a, n, operands->stride, operands->a_index), n,
                      operands->shape->width);
    return norms2;
}

static void norms_case(const void *input)
{
    Operands operands = make_operands(input);
    size_t n = operands.shape->n_a;
    Target *targets = untouched_targets(n + GAP);

    for (size_t i = 0; i < n; i++) {
        const float *row = operands.a + operands.a_index[i] * operands.stride;

        targets[i] = dot_target(row, row, operands.shape->width, 1);
    }
    check(compute_norms, &operands, targets, n + GAP);
}

static float *compute_products(Rig rig, const Operands *operands)
{
    size_t n_a = operands->shape->n_a, n_b = operands->shape->n_b;
    AnnRows to = {device_array(rig, n_a * (n_b + GAP), sizeof(float)), n_b + GAP, nullptr};

    rig.device->products(
        rig.queue, to, upload_rows(rig, operands->a, n_a, operands->stride, nullptr), n_a,
        upload_rows(rig, operands->b, n_b, operands->stride, nullptr), n_b, operands->shape->width);
    return to.data;
}

static void products_case(const void *input)
{
    Operands operands = make_operands(input);
    size_t n_a = operands.shape->n_a, n_b = operands.shape->n_b;
    Target *targets = untouched_targets(n_a * (n_b + GAP));

    for (size_t i = 0; i < n_a; i++)
        for (size_t j = 0; j < n_b; j++)
            targets[i * (n_b + GAP) + j] =
                dot_target(operands.a + i * operands.stride, operands.b + j * operands.stride,
                           operands.shape->width, 1);
    check(compute_products, &operands, targets, n_a * (n_b + GAP));
}

static float *compute_gram(Rig rig, const Operands *operands)
{
    size_t n = operands->shape->n_a, width = operands->shape->width;
    float *to = device_array(rig, width * width + GAP, sizeof(float));

    rig.device->gram(rig.queue, to, upload_rows(rig, operands->a, n, operands->stride, nullptr), n,
                     width);
    return to;
}

static void gram_case(const void *input)
{
    Operands operands = make_operands(input);
    size_t width = operands.shape->width;
    Target *targets = untouched_targets(width * width + GAP);

    for (size_t j = 0; j < width; j++)
        for (size_t k = 0; k < width; k++)
            targets[j * width + k] =
                dot_target(operands.a + j, operands.a + k, operands.shape->n_a, operands.stride);
    check(compute_gram, &operands, targets, width * width + GAP);
}

void test_matrices(void)
{
    RUN_CASES("combine", combine_case, cases);
    RUN_CASES("norms", norms_case, cases);
    RUN_CASES("products", products_case, cases);
    RUN_CASES("gram", gram_case, cases);
}
