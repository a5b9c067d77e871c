/* graph_search, post and collect, on random graphs. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "codes.h"

typedef struct WalkCase {
    const char *name;
    uint32_t n_rows;
    uint32_t dims;
    uint32_t degree;
    uint32_t n_roots;
    uint32_t n_children; /* of all roots together */
    uint32_t beam;
    uint32_t width;
    uint32_t k;
    uint32_t dead_percent;
    uint32_t n_queries;
    float margin;
} WalkCase;

static const WalkCase model_cases[] = {
    {"smallest", 3, 1, 4, 1, 0, 4, 1, 4, 0, 3, 0},
    {"narrow", 3000, 4, 5, 2, 9, 7, 1, 5, 0, 40, 0},
    {"usual", 20000, 24, 32, 100, 900, 100, 13, 20, 30, 9, 0},
    {"nearly all dead", 5000, 8, 16, 9, 50, 700, 9, 30, 99, 3, 0},
    {"long lists of entries", 9000, 8, 8, 5, 8000, 30, 4, 30, 0, 3, 0},
    {"largest", 40000, 6, 128, ANN_MAX_ROOTS, 999, ANN_MAX_BEAM, 8, ANN_MAX_BEAM, 5, 2, 0},
    {"widest steps", 30000, 6, 16, 20, 99, 900, ANN_MAX_SEARCH_WIDTH, 600, 0, 2, 0},
    {"widest rows", 2500, ANN_MAX_DIMS, 32, 20, 99, ANN_MAX_BEAM, 32, 10, 0, 1, 0},
    {"several passes", 300, 2, 4, 3, 9, 8, 2, 3, 10, 2100, 0},
    {"stretched a little", 20000, 24, 32, 100, 900, 20, 5, 12, 30, 40, 0.02F},
    {"stretched in full", 20000, 24, 16, 9, 90, 20, 5, 100, 30, 9, 0.5F},
    {"stretched to the largest", 9000, 6, 32, 20, 99, 600, 32, 1500, 5, 2, 0.2F},
};

/* The beam holds every row, so the walk must find what a flat search does. */
static const WalkCase whole_case = {"whole", 500, 150, 32, 7, 40, 512, 8, 400, 10, 4, 0};
static const WalkCase errand_case = {"errands", 2500, 400, 32, 20, 200, 60, 16, 25, 10, 40, 0.02F};

/* Arrays on the host and, in `graph` and `batch`, on the tested device. */
typedef struct Scene {
    const WalkCase *shape;
    const float *rows;
    const uint32_t *dead;
    uint32_t *edges;
    uint32_t *entries;
    uint32_t starts[ANN_MAX_ROOTS + 2];
    AnnGraph graph;
    AnnWalk walk;
    AnnBatch batch;
} Scene;

static void make_graph(Scene *scene)
{
    const WalkCase *shape = scene->shape;
    size_t n_edges = (size_t)shape->n_rows * shape->degree;
    uint32_t n_entries = shape->n_roots + shape->n_children;

    scene->edges = host_array(n_edges, sizeof(uint32_t));
    scene->entries = host_array(n_entries, sizeof(uint32_t));
    for (size_t i = 0; i < n_edges; i++)
        scene->edges[i] = random_below(20) == 0 ? ANN_NO_ROW : random_below(shape->n_rows);
    for (uint32_t i = 0; i < n_entries; i++)
        scene->entries[i] = shape->n_rows - 1 - i;
    for (size_t root = 0; root <= shape->n_roots; root++)
        scene->starts[root + 1] =
            shape->n_roots + shape->n_children * root * root / shape->n_roots / shape->n_roots;
    scene->graph.degree = shape->degree;
    scene->graph.n_roots = shape->n_roots;
    scene->graph.edges = to_device(tested, scene->edges, n_edges, sizeof(uint32_t));
    scene->graph.entries = to_device(tested, scene->entries, n_entries, sizeof(uint32_t));
    scene->graph.entry_starts =
        to_device(tested, scene->starts, shape->n_roots + 2, sizeof(uint32_t));
}

static Scene make_scene(const WalkCase *shape, Coding coding)
{
    Scene scene = {.shape = shape,
                   .walk = {shape->beam, shape->width, nullptr, shape->margin, shape->beam / 3}};

    scene.rows = random_rows(coding, DATA_NORMAL, shape->n_rows, shape->dims);
    scene.dead = random_bitmap(shape->n_rows, shape->dead_percent);
    scene.graph.flat = pack_codes(tested, coding.encoding, scene.rows, shape->n_rows, shape->dims);
    make_graph(&scene);
    scene.batch =
        (AnnBatch){coding.score,
                   random_rows(coding, DATA_NORMAL, shape->n_queries, shape->dims),
                   shape->n_queries,
                   shape->k,
                   to_device(tested, scene.dead, ANN_DIV_CEIL(shape->n_rows, 32), sizeof(uint32_t)),
                   host_array((size_t)shape->n_queries * shape->k, sizeof(AnnHit)),
                   ann_encoding_is_coarse(coding.encoding)};
    return scene;
}

/* The contract, as plainly as it can be written. Hamming distances leave nothing to rounding. */
typedef struct Model {
    const Scene *scene;
    const float *query;
    AnnHit *scored;
    size_t n_scored;
    bool *is_seen;
    bool *is_taken;
} Model;

static void model_score(Model *model, const uint32_t *rows, size_t count)
{
    size_t dims = model->scene->shape->dims;

    for (const uint32_t *row = rows; row < rows + count; row++) {
        if (*row == ANN_NO_ROW || model->is_seen[*row])
            continue;
        model->is_seen[*row] = true;
        model->scored[model->n_scored++] =
            (AnnHit){(float)true_score(ANN_SCORE_HAMMING, model->query,
                                       model->scene->rows + *row * dims, dims),
                     0, *row};
    }
}

static int compare_hits(const void *left, const void *right)
{
    const AnnHit *a = left, *b = right;

    return a->key != b->key ? (a->key < b->key ? -1 : 1) : (a->row > b->row) - (a->row < b->row);
}

static size_t model_sort(Model *model)
{
    const AnnWalk *walk = &model->scene->walk;
    size_t count = ANN_MIN(model->n_scored, walk->beam);

    qsort(model->scored, model->n_scored, sizeof(AnnHit), compare_hits);
    while (count < ANN_MIN(model->n_scored, ann_walk_most(walk)) &&
           model->scored[count].key <= ann_stretch_limit(ANN_SCORE_HAMMING,
                                                         model->scored[walk->anchor].key, 0,
                                                         walk->margin))
        count++;
    return model->n_scored = count;
}

static void model_walk(Model *model)
{
    const Scene *scene = model->scene;
    size_t degree = scene->graph.degree;

    model_score(model, scene->entries, scene->graph.n_roots);
    for (size_t i = 0, count = model_sort(model); i < ANN_MIN(count, ANN_OPENED_ROOTS); i++) {
        const uint32_t *starts = scene->starts + (scene->shape->n_rows - model->scored[i].row);

        model_score(model, scene->entries + starts[0], starts[1] - starts[0]);
    }
    for (size_t left = ann_walk_steps(&scene->walk), n_taken = 1; left > 0 && n_taken > 0; left--) {
        n_taken = 0;
        for (size_t i = 0, count = model_sort(model); i < count && n_taken < scene->walk.width;
             i++) {
            uint32_t row = model->scored[i].row;

            n_taken += !model->is_taken[row];
            if (!model->is_taken[row])
                model_score(model, scene->edges + row * degree, degree);
            model->is_taken[row] = true;
        }
    }
    model_sort(model);
}

static void model_case(const void *input)
{
    const WalkCase *shape = input;
    Scene scene = make_scene(shape, CODINGS[8]);
    uint32_t *avoided = host_array(shape->n_queries, sizeof(uint32_t));

    for (size_t q = 0; q < shape->n_queries; q++)
        avoided[q] = random_below(shape->n_rows);
    scene.walk.avoided = avoided;
    tested.device->graph_search(tested.queue, &scene.graph, &scene.walk, &scene.batch);
    for (size_t q = 0; q < shape->n_queries; q++) {
        Model model = {&scene,
                       scene.batch.queries + q * shape->dims,
                       host_array(shape->n_rows, sizeof(AnnHit)),
                       0,
                       host_array(shape->n_rows, sizeof(bool)),
                       host_array(shape->n_rows, sizeof(bool))};
        const AnnHit *hit = scene.batch.hits + q * shape->k, *end = hit + shape->k;

        model.is_seen[avoided[q]] = true;
        model_walk(&model);
        for (size_t i = 0; i < model.n_scored && hit < end; i++)
            if (!bit_is_set(scene.dead, model.scored[i].row))
                EXPECT(compare_hits(hit++, &model.scored[i]) == 0, "query %zu lacks row %u", q,
                       model.scored[i].row);
        for (; hit < end; hit++)
            EXPECT(hit->row == ANN_NO_ROW, "query %zu has row %u too", q, hit->row);
    }
}

/* Rounding may differ, and tensor cores add to the slack. */
static void check_like_flat(const Scene *scene, const AnnHit *hits)
{
    AnnBatch batch = scene->batch;

    batch.hits = host_array((size_t)batch.n_queries * batch.k, sizeof(AnnHit));
    tested.device->flat_search(tested.queue, &scene->graph.flat, &batch);
    for (size_t i = 0; i < (size_t)batch.n_queries * batch.k; i++) {
        const float *query = batch.queries + i / batch.k * scene->shape->dims;
        AnnHit hit = hits[i], flat = batch.hits[i];

        if (!EXPECT(hit.row < scene->shape->n_rows && !bit_is_set(scene->dead, hit.row),
                    "hit %zu is absent or dead", i))
            return;

        double score =
            true_score(batch.score, query, scene->rows + (size_t)hit.row * scene->shape->dims,
                       scene->shape->dims);

        EXPECT(fabsf(hit.key - flat.key) <= (batch.estimates ? 1e-3F : 2 * flat.slack),
               "key %zu is %g, not %g", i, hit.key, flat.key);
        EXPECT(batch.estimates ? hit.slack == INFINITY
                               : score >= hit.key && score <= (double)hit.key + hit.slack,
               "row %u is at %g, outside its bounds", hit.row, score);
    }
}

static void whole_walk_case(const void *input)
{
    const Variant *variant = input;
    Scene scene = make_scene(variant->shape, variant->coding);

    tested.device->graph_search(tested.queue, &scene.graph, &scene.walk, &scene.batch);
    check_like_flat(&scene, scene.batch.hits);
}

enum {
    MOST_AT_ONCE = 600
};

/* Keeps so many errands in flight until `total` are done, and gives the hits of each query's last.
 */
static AnnHit *run_errands(const Scene *scene, size_t at_once, size_t total)
{
    const AnnBatch *batch = &scene->batch;
    AnnHit *hits = host_array((size_t)batch->n_queries * batch->k, sizeof(AnnHit));
    AnnErrand errand = {scene->graph, scene->walk, *batch, 5};
    void *tickets[MOST_AT_ONCE];

    errand.batch.n_queries = 1;
    tested.device->finish(tested.queue);
    for (size_t n_posted = 0, n_done = 0; n_done < total; sched_yield()) {
        AnnHit own[ANN_MAX_BEAM], *kept = hits + n_done % batch->n_queries * batch->k;

        errand.batch.queries = batch->queries + n_posted % batch->n_queries * scene->shape->dims;
        if (n_posted < ANN_MIN(total, n_done + at_once) &&
            tested.device->post(tested.queue, &errand, &tickets[n_posted % at_once]) ==
                ANN_PROGRESS_MADE) {
            n_posted++;
        } else if (n_done < n_posted) {
            AnnProgress progress =
                tested.device->collect(tested.queue, tickets[n_done % at_once], own);

            if (progress == ANN_PROGRESS_LATER)
                continue;
            EXPECT(progress == ANN_PROGRESS_MADE, "errand %zu was dropped", n_done);
            EXPECT(n_done < batch->n_queries ||
                       memcmp((char *)kept, own, batch->k * sizeof(AnnHit)) == 0,
                   "errand %zu has other hits than the same query had before", n_done);
            memcpy(kept, own, batch->k * sizeof(AnnHit));
            n_done++;
        }
    }
    return hits;
}

static void check_same_hits(const Scene *scene, const AnnHit *hits)
{
    for (size_t i = 0; i < (size_t)scene->batch.n_queries * scene->batch.k; i++)
        EXPECT(compare_hits(&hits[i], &scene->batch.hits[i]) == 0, "hit %zu is row %u, not %u", i,
               hits[i].row, scene->batch.hits[i].row);
}

/* However many blocks share a walk, it finds the same. */
static void errands_case(const void *input)
{
    const Variant *variant = input;
    Scene scene = make_scene(variant->shape, variant->coding);
    size_t n = scene.batch.n_queries = tested.device->is_gpu ? scene.batch.n_queries : 3;

    tested.device->graph_search(tested.queue, &scene.graph, &scene.walk, &scene.batch);
    check_same_hits(&scene, run_errands(&scene, 1, n));
    check_same_hits(&scene, run_errands(&scene, MOST_AT_ONCE, tested.device->is_gpu ? 20 * n : n));
    scene.graph.degree = 0;
    check_like_flat(&scene, run_errands(&scene, 2, n));
}

static void model_errands_case(const void *input)
{
    Scene scene = make_scene(input, CODINGS[8]);

    tested.device->graph_search(tested.queue, &scene.graph, &scene.walk, &scene.batch);
    check_same_hits(&scene, run_errands(&scene, 3, scene.batch.n_queries));
}

static atomic_bool errands_are_over;

/* Calls that wait for every kernel on a card. */
static void *disturb(void *host)
{
    const size_t bytes = 1 << 20;
    AnnError error = {};

    while (!atomic_load(&errands_are_over) && error.status == ANN_OK) {
        AnnQueue *queue = tested.device->queue_open(tested.device, &error);

        if (!queue)
            break;

        float *block = tested.device->alloc(queue, bytes);

        tested.device->pin(queue, host, bytes);
        tested.device->upload(queue, block, host, bytes);
        usleep(2000);
        tested.device->norms(queue, block, (AnnRows){block + 64, 64, nullptr}, 64, 64);
        tested.device->release(queue, block);
        tested.device->finish(queue);
        usleep(2000);
        tested.device->unpin(queue, host);
        error = queue->error;
        tested.device->queue_close(queue);
        usleep(2000);
    }
    return error.status == ANN_OK ? host : nullptr;
}

static void disturbed_case(const void *input)
{
    Scene scene = make_scene(input, CODINGS[0]);
    pthread_t thread;
    void *outcome = nullptr;

    tested.device->graph_search(tested.queue, &scene.graph, &scene.walk, &scene.batch);
    atomic_store(&errands_are_over, false);
    if (!EXPECT(pthread_create(&thread, nullptr, disturb, host_array(1 << 20, 1)) == 0,
                "no thread"))
        return;
    check_same_hits(&scene, run_errands(&scene, 20, tested.device->is_gpu ? 4000 : 50));
    atomic_store(&errands_are_over, true);
    pthread_join(thread, &outcome);
    EXPECT(outcome, "the other queue failed");
    /* The device has long stopped waiting for errands, and must start again. */
    usleep(30000);
    check_same_hits(&scene, run_errands(&scene, 1, scene.batch.n_queries));
}

void test_walks(void)
{
    RUN_CASES("walk", model_case, model_cases);
    run_codings("walk", "every row", whole_walk_case, &whole_case);
    RUN_CASES("errands", model_errands_case, model_cases);
    run_codings("errands", "alone and in crowds", errands_case, &errand_case);
    run_case("errands", "beside other work", disturbed_case, &errand_case);
}
