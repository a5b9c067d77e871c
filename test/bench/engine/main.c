/*
 * Builds one segment and searches it, with no PostgreSQL. It works in a folder that holds rows.fbin
 * and queries.fbin, prints a line for the build and one for each target recall, and appends each
 * target's answers to the file `answers`.
 *
 *     bench-engine cpu|path/to/ann-cuda.so KIND QUANTIZATION TARGET...
 */
#include <err.h>
#include <fcntl.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/gpu.h"
#include "engine/part.h"
#include "engine/support/sampling.h"
#include "protocol/clock.h"

enum {
    K = 10,
    BLOCK_QUERIES = 1024, /* the most that a backend sends */
    BLOCK_SIZES = 4,
    MOST_THREADS = 16,
    BATCH_RUNS = 3,
    LONE_QUERIES = 301,
    LIFETIME_MS = 100,
};

typedef struct Matrix {
    uint32_t count;
    uint32_t dims;
    float values[];
} Matrix;

static const Matrix *rows;
static const Matrix *queries;
static AnnQueue *queues[MOST_THREADS];
static AnnPart *part;
static bool is_coarse;
static uint32_t (*answers)[K];

static void require(bool is_met, const char *otherwise)
{
    if (!is_met) {
        (void)fprintf(stderr, "bench-engine: %s\n", otherwise);
        exit(1);
    }
}

static void *allocate(size_t count, size_t bytes)
{
    void *block = calloc(count, bytes);

    require(block, "out of memory");
    return block;
}

static const Matrix *map_matrix(const char *path)
{
    int file = open(path, O_RDONLY);

    require(file >= 0, path);

    const Matrix *matrix = mmap(nullptr, (size_t)lseek(file, 0, SEEK_END), PROT_READ,
                                MAP_SHARED | MAP_POPULATE, file, 0);

    close(file);
    require(matrix != MAP_FAILED, path);
    return matrix;
}

static const float *vector_of(const Matrix *matrix, size_t number)
{
    return matrix->values + number * matrix->dims;
}

static double seconds_since(int64_t start_ns)
{
    return (double)(ann_clock_ns() - start_ns) / ANN_NS_PER_S;
}

/* A row's number stands in for its block. The clock starts with the rows on the device. */
static double build(AnnPartKind kind, AnnQuantization quantization)
{
    AnnQueue *queue = queues[0];
    size_t bytes = sizeof(float) * rows->count * rows->dims;
    AnnTid *tids = allocate(rows->count, sizeof(AnnTid));
    AnnBuildInput input = {kind,        ANN_METRIC_L2, {.quantization = quantization},
                           rows->dims,  rows->count,   .rows = queue->device->alloc(queue, bytes),
                           .tids = tids};
    AnnSegmentBytes segment;

    for (uint32_t row = 0; row < rows->count; row++)
        tids[row] = (AnnTid){(uint16_t)(row >> 16), (uint16_t)row, 1};
    is_coarse = kind == ANN_PART_IVFPQ || quantization > ANN_QUANTIZATION_FP16;
    ann_part_close(queue, part);
    queue->device->upload(queue, input.rows, rows->values, bytes);

    int64_t start_ns = ann_clock_ns();

    require(!ann_segment_build(queue, &input, &segment) &&
                !ann_part_open_segment(queue, segment, input.metric, input.dims, &part),
            queue->error.message);

    double seconds = seconds_since(start_ns);

    queue->device->release(queue, input.rows);
    free(tids);
    return seconds;
}

static float distance2(const float *a, const float *b)
{
    float sum = 0;

#pragma omp simd reduction(+ : sum) simdlen(16)
    for (size_t i = 0; i < rows->dims; i++)
        sum += (a[i] - b[i]) * (a[i] - b[i]);
    return sum;
}

/* Like a backend, it settles coarse codes against the float32 rows on the host. */
static void answer(size_t query, const AnnCandidate *candidates, uint32_t count)
{
    float keys[K + 1] = {};
    uint32_t nearest[K + 1] = {};

    for (uint32_t i = 0; i < count; i++) {
        const AnnCandidate *candidate = &candidates[i];
        uint32_t row = (uint32_t)candidate->tid.block_high << 16 | candidate->tid.block_low;
        uint32_t hole = ANN_MIN(i, K);

        if (i >= K && candidate->kind == ANN_CANDIDATE_BOUNDED && candidate->lower > keys[K - 1])
            break;

        float key = is_coarse ? sqrtf(distance2(vector_of(queries, query), vector_of(rows, row)))
                              : (candidate->lower + candidate->upper) / 2;

        for (; hole > 0 && keys[hole - 1] > key; hole--) {
            keys[hole] = keys[hole - 1];
            nearest[hole] = nearest[hole - 1];
        }
        keys[hole] = key;
        nearest[hole] = row;
    }
    memcpy(answers[query], nearest, sizeof(answers[query]));
}

static void search_block(AnnQueue *queue, const AnnEffort *effort, size_t first, uint32_t count)
{
    AnnCandidate *candidates = allocate((size_t)count * effort->window, sizeof(AnnCandidate));
    const float *block[BLOCK_QUERIES] = {};
    uint32_t n_found[BLOCK_QUERIES];

    for (size_t i = 0; i < count; i++)
        block[i] = vector_of(queries, first + i);
    require(
        !ann_part_search(queue, part, effort, block, count, effort->window, candidates, n_found),
        queue->error.message);
    for (size_t i = 0; i < count; i++)
        answer(first + i, candidates + i * effort->window, n_found[i]);
    free(candidates);
}

/* Large blocks suit a scan, and small ones let the host work while the device does. */
static double batch_seconds(const AnnEffort *effort, int n_threads)
{
    double least = INFINITY;

    for (int run = 0; run < BLOCK_SIZES * BATCH_RUNS; run++) {
        size_t block = BLOCK_QUERIES >> run / BATCH_RUNS;
        int64_t start_ns = ann_clock_ns();

#pragma omp parallel for schedule(static, 1) num_threads(n_threads)
        for (size_t first = 0; first < queries->count; first += block)
            search_block(queues[omp_get_thread_num()], effort, first,
                         (uint32_t)ANN_MIN(queries->count - first, block));
        least = fmin(least, seconds_since(start_ns));
    }
    return least;
}

/* False if the device refuses it. */
static bool run_errand(AnnQueue *queue, const AnnEffort *effort, size_t query)
{
    AnnPartErrand errand = {.part = part, .effort = *effort, .n_wanted = effort->window};
    AnnCandidate candidates[ANN_MAX_BEAM];
    AnnProgress progress;
    uint32_t n_found;

    while ((progress = ann_part_post(queue, &errand, vector_of(queries, query), LIFETIME_MS)) ==
           ANN_PROGRESS_LATER) {
    }
    while (progress != ANN_PROGRESS_REFUSED &&
           (progress = ann_part_collect(queue, &errand, candidates, &n_found)) ==
               ANN_PROGRESS_LATER) {
    }
    if (progress == ANN_PROGRESS_MADE)
        answer(query, candidates, n_found);
    return progress == ANN_PROGRESS_MADE;
}

/* Sorted. */
static void time_lone_queries(const AnnEffort *effort, float *seconds)
{
    AnnQueue *queue = queues[0];
    bool has_errands = ann_part_suits_errands(part, effort) && effort->window <= ANN_MAX_BEAM;

    queue->stands_in = has_errands;
    for (size_t i = 0; i < LONE_QUERIES; i++) {
        int64_t start_ns = ann_clock_ns();

        if (!has_errands || !run_errand(queue, effort, i % queries->count))
            search_block(queue, effort, i % queries->count, 1);
        seconds[i] = (float)seconds_since(start_ns);
    }
    queue->stands_in = false;
    ann_sort_floats(seconds, LONE_QUERIES);
}

static void measure(float target_recall, int n_threads, FILE *output)
{
    AnnEffort effort =
        ann_part_plan(part, &(AnnSearchParams){K, .target_recall = target_recall}, nullptr);
    double seconds = batch_seconds(&effort, n_threads);
    float lone[LONE_QUERIES];

    time_lone_queries(&effort, lone);
    require(fwrite(answers, sizeof(*answers), queries->count, output) == queries->count, "answers");
    printf("%u %u %g %g %g\n", effort.exact ? 0U : effort.probe.n_probes + effort.walk.beam,
           effort.window, queries->count / seconds, 1e3 * lone[LONE_QUERIES / 2],
           1e3 * lone[LONE_QUERIES * 99 / 100]);
}

int main(int argc, char **argv)
{
    require(argc >= 4, "needs a device, a kind of part and a quantization");

    AnnError error = {};
    const AnnDevice *device = strcmp(argv[1], "cpu") == 0 ? ann_cpu_open(ann_cpu_best_simd())
                                                          : ann_gpu_open(argv[1], &error);
    AnnPartKind kind = (AnnPartKind)strtol(argv[2], nullptr, 10);
    AnnQuantization quantization = (AnnQuantization)strtol(argv[3], nullptr, 10);
    int n_threads = ANN_MIN(omp_get_max_threads(), MOST_THREADS);
    FILE *output = fopen("answers", "wb");

    require(device, error.message);
    if (!output)
        err(1, "answers");
    for (int i = 0; i < n_threads; i++)
        require((queues[i] = device->queue_open(device, &error)), error.message);
    rows = map_matrix("rows.fbin");
    queries = map_matrix("queries.fbin");
    answers = allocate(queries->count, sizeof(*answers));
    /* A GPU's first build also loads its kernels. */
    if (device->is_gpu)
        build(kind, quantization);
    printf("%g %s\n", build(kind, quantization), device->name);
    for (int i = 4; i < argc; i++)
        measure(strtof(argv[i], nullptr), n_threads, output);
    return fclose(output) != 0;
}
