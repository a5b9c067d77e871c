/* Halves may assign points only where they do about as well as float32. */
#include "engine/support/kmeans.h"
#include "suite.h"

enum {
    WIDTH = 64,
    N_POINTS = 4000,
    N_CENTROIDS = 100,
};

static double measure_loss(AnnScope *scope, const AnnKmeans *kmeans, const float *points)
{
    ann_kmeans_assign(scope->queue, kmeans);

    const uint32_t *labels = ann_scope_download(scope, kmeans->labels, sizeof(uint32_t[N_POINTS]));
    double loss = 0;

    for (size_t i = 0; labels && i < (size_t)N_POINTS * WIDTH; i++) {
        double apart = points[i] - points[(size_t)labels[i / WIDTH] * WIDTH + i % WIDTH];

        loss += apart * apart;
    }
    return loss;
}

/* Two clouds of unit spread, so far from the origin. The first points are the centroids. */
static void test_clouds(AnnQueue *queue, float distance, bool suits_halves)
{
    if (!begin_case("k-means: clouds %g from the origin", distance))
        return;

    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t bytes = sizeof(float[N_POINTS][WIDTH]);
    float *points = ann_scope_host(&scope, bytes);
    AnnRandom random = {};

    for (size_t i = 0; i < (size_t)N_POINTS * WIDTH; i++)
        points[i] = ann_random_normal(&random) + (i / WIDTH % 2 ? distance : -distance);

    AnnKmeans kmeans = {
        .centroids = ann_scope_upload(&scope, points, bytes),
        .points = ann_scope_upload(&scope, points, bytes),
        .labels = ann_scope_device(&scope, sizeof(uint32_t[N_POINTS])),
        .width = WIDTH,
        .groups = &(AnnGroup){0, N_POINTS, 0, N_CENTROIDS},
        .n_groups = 1,
    };
    double loss = measure_loss(&scope, &kmeans, points);

    CHECK(ann_kmeans_may_be_rough(queue, &kmeans) == suits_halves, "halves are misjudged");
    kmeans.is_rough = true;

    double ratio = measure_loss(&scope, &kmeans, points) / loss;

    CHECK((ratio < 1.01) == suits_halves, "halves lose %g times as much", ratio);
    EXPECT(queue, ANN_OK);
}

void test_kmeans(AnnQueue *queue)
{
    test_clouds(queue, 0, true);
    test_clouds(queue, 5, true);
    test_clouds(queue, 200, false);
}
