#include "engine/support/kmeans.h"

/* Bounds the memory for points in halves. */
#define MAX_STEP_ELEMENTS ((size_t)1 << 27)
#define MIN_STEP_POINTS 8192
/* Below this, products take less time than comparing them. */
#define MIN_ROUGH_WIDTH 32
/* The share of centroids that may be mistaken for others. Copies of one row make a few the same. */
#define MAX_MISTAKEN_SHARE 0.01
/* In a balanced run, a cluster gives up its centroid to one that is this many times larger. */
#define MAX_IMBALANCE 5
/* How far a moved centroid starts from its new neighbour, as a share of the way to a point. */
#define SPLIT_OFFSET 0.0625F
#define TAKEN UINT32_MAX

static size_t count_points(const AnnKmeans *kmeans)
{
    const AnnGroup *last = &kmeans->groups[kmeans->n_groups - 1];

    return last->first_point + last->n_points;
}

static uint32_t count_centroids(const AnnKmeans *kmeans)
{
    const AnnGroup *last = &kmeans->groups[kmeans->n_groups - 1];

    return last->first_centroid + last->n_centroids;
}

/* A point from the centroid's own slice of the group, so that no two start at the same one. */
static uint32_t pick_point(const AnnGroup *group, size_t centroid, AnnRandom *random)
{
    size_t first = centroid * group->n_points / group->n_centroids;
    size_t end = (centroid + 1) * group->n_points / group->n_centroids;

    if (group->n_points == 0)
        return 0;
    return (uint32_t)(group->first_point + first) + ann_random_below(random, end - first);
}

AnnStatus ann_kmeans_seed(AnnQueue *queue, const AnnKmeans *kmeans, AnnRandom *random)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t n_centroids = count_centroids(kmeans);
    uint32_t *picks = ann_scope_host(&scope, sizeof(uint32_t) * n_centroids);

    for (size_t g = 0; picks && g < kmeans->n_groups; g++)
        for (size_t c = 0; c < kmeans->groups[g].n_centroids; c++)
            picks[kmeans->groups[g].first_centroid + c] = pick_point(&kmeans->groups[g], c, random);

    const uint32_t *index = ann_scope_upload(&scope, picks, sizeof(uint32_t) * n_centroids);

    ann_copy_rows(queue, ann_rows(kmeans->centroids, kmeans->width, nullptr),
                  ann_rows(kmeans->points, kmeans->width, index), n_centroids, kmeans->width);
    return queue->error.status;
}

static void assign_roughly(AnnQueue *queue, const AnnKmeans *kmeans, AnnGroup piece)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t width = kmeans->width;
    AnnPairing pairing = {
        .points = ann_scope_pack(&scope, kmeans->points + piece.first_point * width, width,
                                 (uint32_t)piece.n_points, ANN_ENCODING_HALVES),
        .targets = ann_scope_pack(&scope, kmeans->centroids, width, piece.n_centroids,
                                  ANN_ENCODING_HALVES),
        .groups = &(AnnGroup){0, piece.n_points, 0, piece.n_centroids},
        .n_groups = 1,
        .k = 1,
    };

    queue->device->pair(queue, kmeans->labels + piece.first_point, &pairing);
}

AnnStatus ann_kmeans_assign(AnnQueue *queue, const AnnKmeans *kmeans)
{
    const AnnDevice *device = queue->device;

    if (kmeans->n_groups > 1) {
        device->assign(queue, kmeans->labels, kmeans->points, kmeans->centroids, kmeans->width,
                       kmeans->groups, kmeans->n_groups);
        return ann_poll(queue, kmeans->cancelled);
    }

    AnnGroup piece = kmeans->groups[0];
    size_t n_points = piece.n_points;
    size_t n_elements = ANN_MIN(ann_work_per_poll(queue) / piece.n_centroids, MAX_STEP_ELEMENTS);
    size_t step = ANN_MAX(n_elements / kmeans->width, MIN_STEP_POINTS);

    for (; piece.first_point < n_points && !ann_poll(queue, kmeans->cancelled);
         piece.first_point += step) {
        piece.n_points = ANN_MIN(step, n_points - piece.first_point);
        if (kmeans->is_rough)
            assign_roughly(queue, kmeans, piece);
        else
            device->assign(queue, kmeans->labels, kmeans->points, kmeans->centroids, kmeans->width,
                           &piece, 1);
    }
    return queue->error.status;
}

bool ann_kmeans_may_be_rough(AnnQueue *queue, const AnnKmeans *kmeans)
{
    if (kmeans->width < MIN_ROUGH_WIDTH)
        return false;

    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t count = count_centroids(kmeans);
    uint32_t n_mistaken = 0;
    AnnKmeans own = *kmeans;

    own.points = kmeans->centroids;
    if (!(own.labels = ann_scope_device(&scope, sizeof(uint32_t) * count)))
        return false;
    assign_roughly(queue, &own, (AnnGroup){0, count, 0, count});

    const uint32_t *labels = ann_scope_download(&scope, own.labels, sizeof(uint32_t) * count);

    for (uint32_t c = 0; labels && c < count; c++)
        n_mistaken += labels[c] != c;
    return n_mistaken <= MAX_MISTAKEN_SHARE * count;
}

/* Centroid moved[i] goes next to centroid split[i], on the side of point towards[i]. */
typedef struct Moves {
    uint32_t *moved;
    uint32_t *split;
    uint32_t *towards;
    size_t count;
} Moves;

static bool find_extremes(const AnnGroup *group, const uint32_t *counts, uint32_t *smallest,
                          uint32_t *largest)
{
    uint32_t least = TAKEN;
    uint32_t most = 0;

    for (uint32_t c = group->first_centroid; c < group->first_centroid + group->n_centroids; c++) {
        if (counts[c] < least) {
            least = counts[c];
            *smallest = c;
        }
        if (counts[c] > most && counts[c] != TAKEN) {
            most = counts[c];
            *largest = c;
        }
    }
    return most > 1;
}

/*
 * Pairs the smallest clusters with the largest. Each is used once, so a cluster of identical
 * points, which no move can split, wastes only one centroid.
 */
static void plan_moves(const AnnGroup *group, bool balanced, uint32_t *counts,
                       const uint32_t *members, Moves *moves)
{
    uint32_t smallest = 0;
    uint32_t largest = 0;

    while (find_extremes(group, counts, &smallest, &largest) &&
           (balanced ? counts[smallest] < counts[largest] / MAX_IMBALANCE || counts[smallest] == 0
                     : counts[smallest] == 0)) {
        moves->moved[moves->count] = smallest;
        moves->split[moves->count] = largest;
        moves->towards[moves->count++] = members[largest];
        counts[smallest] = counts[largest] = TAKEN;
    }
}

/* tallies holds the counts and then the members that `average` gave. */
static void rebalance(AnnQueue *queue, const AnnKmeans *kmeans, const uint32_t *tallies)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t n_centroids = count_centroids(kmeans);
    size_t most = n_centroids / 2;
    uint32_t width = kmeans->width;
    uint32_t *counts = ann_scope_download(&scope, tallies, sizeof(uint32_t) * 2 * n_centroids);
    uint32_t *columns = ann_scope_host(&scope, sizeof(uint32_t) * 3 * most);

    if (queue->error.status)
        return;

    Moves moves = {columns, columns + most, columns + 2 * most, 0};

    for (size_t g = 0; g < kmeans->n_groups; g++)
        plan_moves(&kmeans->groups[g], kmeans->balanced, counts, counts + n_centroids, &moves);
    if (moves.count == 0)
        return;

    const uint32_t *index = ann_scope_upload(&scope, columns, sizeof(uint32_t) * 3 * most);

    if (index)
        queue->device->combine(queue, ann_rows(kmeans->centroids, width, index),
                               ann_rows(kmeans->centroids, width, index + most), 1 - SPLIT_OFFSET,
                               ann_rows(kmeans->points, width, index + 2 * most), SPLIT_OFFSET,
                               moves.count, width);
}

AnnStatus ann_kmeans_iterate(AnnQueue *queue, const AnnKmeans *kmeans, uint32_t n_iters)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t n_centroids = count_centroids(kmeans);
    uint32_t *tallies = ann_scope_device(&scope, sizeof(uint32_t) * 2 * n_centroids);

    for (uint32_t left = n_iters; left > 0 && !ann_kmeans_assign(queue, kmeans); left--) {
        queue->device->average(queue, kmeans->centroids, tallies, tallies + n_centroids,
                               n_centroids, kmeans->points, kmeans->labels, count_points(kmeans),
                               kmeans->width);
        /* A moved centroid needs another step to settle. */
        if (left > 1)
            rebalance(queue, kmeans, tallies);
    }
    return queue->error.status;
}
