/* assign and average. */
#include "suite.h"

typedef struct KmeansCase {
    const char *name;
    uint32_t n_groups;
    uint32_t n_points;    /* in the first group; the others have up to as many */
    uint32_t n_centroids; /* likewise */
    uint32_t width;
    Data data;
} KmeansCase;

static const KmeansCase cases[] = {
    {"no groups", 0, 0, 1, 4, DATA_NORMAL},
    {"no points", 1, 0, 3, 40, DATA_NORMAL},
    {"one centroid", 1, 300, 1, 17, DATA_NORMAL},
    {"one large group", 1, 1500, 300, 100, DATA_NORMAL},
    {"wide groups", 9, 300, 45, 257, DATA_NORMAL},
    {"widest", 1, 20, 5, ANN_MAX_DIMS, DATA_NORMAL},
    {"width 1", 30, 100, 16, 1, DATA_NORMAL},
    {"width 2", 3, 2500, 256, 2, DATA_NORMAL},
    {"width 3", 3000, 20, 16, 3, DATA_NORMAL},
    {"width 4", 12, 1100, 256, 4, DATA_NORMAL},
    {"width 7", 2, 1100, 700, 7, DATA_NORMAL},
    {"width 16", 5, 1025, 257, 16, DATA_NORMAL},
    {"tiny", 3, 200, 70, 24, DATA_TINY},
    {"huge", 3, 200, 70, 24, DATA_HUGE},
    {"huge and narrow", 3, 200, 70, 4, DATA_HUGE},
    {"uneven", 3, 200, 70, 24, DATA_UNEVEN},
    {"ties", 3, 2000, 70, 24, DATA_TIES},
};

typedef struct Clustering {
    AnnGroup *groups;
    size_t n_points;
    uint32_t n_centroids;
    uint32_t width;
    float *points;
    float *centroids;
} Clustering;

static Clustering make_clustering(const KmeansCase *shape)
{
    Clustering made = {.groups = host_array(shape->n_groups, sizeof(AnnGroup)),
                       .width = shape->width};

    for (uint32_t i = 0; i < shape->n_groups; i++) {
        uint32_t n_points = i == 0 ? shape->n_points : random_below(shape->n_points + 1);
        uint32_t n_centroids = i == 0 ? shape->n_centroids : 1 + random_below(shape->n_centroids);

        made.groups[i] = (AnnGroup){made.n_points, n_points, made.n_centroids, n_centroids};
        made.n_points += n_points;
        made.n_centroids += n_centroids;
    }
    made.points = random_matrix(shape->data, made.n_points, shape->width);
    made.centroids = random_matrix(shape->data, made.n_centroids, shape->width);
    return made;
}

static uint32_t *assign_on(Rig rig, const Clustering *input, uint32_t n_groups)
{
    size_t row_bytes = input->width * sizeof(float);
    uint32_t *labels = device_array(rig, input->n_points, sizeof(uint32_t));

    rig.device->assign(rig.queue, labels, to_device(rig, input->points, input->n_points, row_bytes),
                       to_device(rig, input->centroids, input->n_centroids, row_bytes),
                       input->width, input->groups, n_groups);
    return to_host(rig, labels, input->n_points, sizeof(uint32_t));
}

/* Whether the rival is nearer by more than float32 products could hide. */
static bool is_clearly_nearer(const Clustering *input, size_t point, size_t rival, size_t label)
{
    size_t width = input->width;
    const float *own = input->points + point * width;
    const float *chosen = input->centroids + label * width;
    const float *other = input->centroids + rival * width;
    double gain = exact_score(ANN_SCORE_L2, own, chosen, width) -
                  exact_score(ANN_SCORE_L2, own, other, width);

    if (gain <= 0)
        return false;

    double span =
        exact_norm(own, width) + fmax(exact_norm(chosen, width), exact_norm(other, width));

    return gain > ann_sum_error(width) * span * span + ANN_UNDERFLOW;
}

static bool check_label(const Clustering *input, const AnnGroup *group, size_t point,
                        uint32_t label, uint32_t plain)
{
    if (label - group->first_centroid >= group->n_centroids)
        return fail("point %zu has label %u, outside its group", point, label);
    if (is_clearly_nearer(input, point, plain, label))
        return fail("point %zu has label %u, but the reference found %u", point, label, plain);
    for (uint32_t i = 0; i < group->n_centroids; i++)
        if (is_clearly_nearer(input, point, group->first_centroid + i, label))
            return fail("point %zu has label %u, but %u is nearer", point, label,
                        group->first_centroid + i);
    return true;
}

static void assign_case(const void *input)
{
    const KmeansCase *shape = input;
    Clustering clustering = make_clustering(shape);
    const uint32_t *labels = assign_on(tested, &clustering, shape->n_groups);
    const uint32_t *plain = assign_on(reference, &clustering, shape->n_groups);

    for (const AnnGroup *group = clustering.groups; group < clustering.groups + shape->n_groups;
         group++)
        for (size_t i = group->first_point; i < group->first_point + group->n_points; i++)
            if (!check_label(&clustering, group, i, labels[i], plain[i]))
                return;
}

typedef struct Means {
    float *centroids;
    uint32_t *counts;
    uint32_t *members;
} Means;

static Means average_on(Rig rig, const Clustering *input, const uint32_t *labels)
{
    size_t n = input->n_centroids, row_bytes = input->width * sizeof(float);
    Means means = {to_device(rig, input->centroids, n, row_bytes),
                   device_array(rig, n, sizeof(uint32_t)), device_array(rig, n, sizeof(uint32_t))};

    rig.device->average(rig.queue, means.centroids, means.counts, means.members, n,
                        to_device(rig, input->points, input->n_points, row_bytes),
                        to_device(rig, labels, input->n_points, sizeof(uint32_t)), input->n_points,
                        input->width);
    return (Means){to_host(rig, means.centroids, n, row_bytes),
                   to_host(rig, means.counts, n, sizeof(uint32_t)),
                   to_host(rig, means.members, n, sizeof(uint32_t))};
}

static void check_members(const Clustering *input, const uint32_t *labels, Means got)
{
    uint32_t *counts = host_array(input->n_centroids, sizeof(uint32_t));

    for (size_t point = input->n_points; point-- > 0;)
        if (counts[labels[point]]++ == 0)
            EXPECT(got.members[labels[point]] == point, "centroid %u has member %u, not %zu",
                   labels[point], got.members[labels[point]], point);
    for (uint32_t i = 0; i < input->n_centroids; i++)
        EXPECT(got.counts[i] == counts[i], "centroid %u counts %u, not %u", i, got.counts[i],
               counts[i]);
}

static void check_means(const Clustering *input, const uint32_t *labels, Means got, Means plain)
{
    size_t width = input->width, size = input->n_centroids * width;
    double *sums = host_array(size, sizeof(double));
    double *magnitudes = host_array(size, sizeof(double));

    for (size_t i = 0; i < input->n_points * width; i++) {
        sums[labels[i / width] * width + i % width] += input->points[i];
        magnitudes[labels[i / width] * width + i % width] += fabsf(input->points[i]);
    }
    for (size_t i = 0; i < size; i++) {
        uint32_t count = got.counts[i / width];
        double mean = count > 0 ? sums[i] / count : input->centroids[i];
        double tolerance = count > 0 ? ann_sum_error(count) * magnitudes[i] / count : 0;

        EXPECT(fabs(got.centroids[i] - mean) <= tolerance &&
                   fabs((double)got.centroids[i] - plain.centroids[i]) <= 2 * tolerance,
               "element %zu is %.9g, not %.9g; the reference has %.9g", i, got.centroids[i], mean,
               plain.centroids[i]);
    }
}

/* Labels are skewed to low numbers, so some centroids are crowded and some empty. */
static void average_case(const void *input)
{
    Clustering clustering = make_clustering(input);
    uint32_t *labels = host_array(clustering.n_points, sizeof(uint32_t));

    for (size_t i = 0; i < clustering.n_points; i++)
        labels[i] = random_below(1 + random_below(clustering.n_centroids));

    Means got = average_on(tested, &clustering, labels);

    check_members(&clustering, labels, got);
    check_means(&clustering, labels, got, average_on(reference, &clustering, labels));
}

void test_kmeans(void)
{
    /* Its sums outgrow a GPU queue's scratch, so the columns are taken in turns. */
    static const KmeansCase large = {"many wide centroids", 1,          500, 2200,
                                     ANN_MAX_DIMS,          DATA_NORMAL};

    RUN_CASES("assign", assign_case, cases);
    RUN_CASES("average", average_case, cases);
    if (tested.device->is_gpu)
        run_case("average", large.name, average_case, &large);
}
