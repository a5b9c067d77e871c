/*
 * Times each device operation, host to host, on a million rows of 768 dimensions.
 *
 *     kernels path/to/ann-cuda.so [GLOB]
 *
 * The data is random and the index untrained, so this says nothing about recall.
 */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "device/formulas.h"
#include "engine/gpu.h"

enum {
    N_ROWS = 1000000,
    DIMS = 768,
    N_LISTS = 2048,
    N_SEED_ROWS = 16384, /* drawn on the host; rows are sums of two, and queries are among them */
    SAMPLE_ROWS = 65536,
    N_SUBSPACES = 192,
    N_CODEWORDS = 256,
    MOST_HITS = 1 << 16,
    MOST_RUNS = 200,
};

static const double SECONDS_PER_LINE = 0.1;

static const AnnDevice *device;
static AnnQueue *queue;
static const char *filter = "*";

static float host_rows[(size_t)N_SEED_ROWS * DIMS];
static AnnHit hits[MOST_HITS];
static float *rows;
static float *outputs;
static float *centroids;
static uint32_t *labels;
static uint32_t *counts;
static AnnFlat flat;
static AnnIvfPq pq;
static AnnProbe probe;
static AnnBatch batch = {.score = ANN_SCORE_L2, .queries = host_rows, .hits = hits};

static void finish(void)
{
    if (device->finish(queue) != ANN_OK) {
        (void)fprintf(stderr, "%s\n", queue->error.message);
        exit(1);
    }
}

static double now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints the median time, after a first run that loads kernels and grows the scratch. */
static void measure(const char *name, void (*operation)(void), double n_items, const char *unit)
{
    double seconds[MOST_RUNS] = {}, total = 0;
    int n_runs = 0;

    if (fnmatch(filter, name, FNM_EXTMATCH) != 0)
        return;
    operation();
    finish();
    while (n_runs < 3 || (n_runs < MOST_RUNS && total < SECONDS_PER_LINE)) {
        double start = now();

        operation();
        finish();
        seconds[n_runs] = now() - start;
        total += seconds[n_runs++];
    }
    qsort(seconds, n_runs, sizeof(double), compare_doubles);
    printf("%-64s %10.1f us %10.0f %s/s\n", name, seconds[n_runs / 2] * 1e6,
           n_items / seconds[n_runs / 2], unit);
}

static uint32_t random_below(uint32_t limit)
{
    static uint64_t state = 1;

    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((state >> 32) * limit >> 32);
}

static void *allocate(size_t count, size_t size)
{
    void *block = device->alloc(queue, count * size);

    finish();
    return block;
}

static void *upload(const void *host, size_t count, size_t size)
{
    void *block = allocate(count, size);

    device->upload(queue, block, host, count * size);
    return block;
}

static uint32_t *random_numbers(uint32_t limit)
{
    static uint32_t numbers[N_ROWS];

    for (size_t i = 0; i < N_ROWS; i++)
        numbers[i] = random_below(limit);
    return upload(numbers, N_ROWS, sizeof(uint32_t));
}

static AnnRows dense(float *data)
{
    return (AnnRows){data, DIMS, nullptr};
}

static void make_rows(void)
{
    for (size_t i = 0; i < (size_t)N_SEED_ROWS * DIMS; i++)
        host_rows[i] = (float)random_below(1 << 24) * 0x1p-23F - 1;

    float *seeds = upload(host_rows, N_SEED_ROWS, DIMS * sizeof(float));

    rows = allocate(N_ROWS, DIMS * sizeof(float));
    outputs = allocate(N_ROWS, DIMS * sizeof(float));
    centroids = upload(host_rows, N_LISTS, DIMS * sizeof(float));
    labels = allocate((size_t)N_SUBSPACES * SAMPLE_ROWS, sizeof(uint32_t));
    counts = allocate((size_t)2 * N_SUBSPACES * N_CODEWORDS, sizeof(uint32_t));
    device->combine(queue, dense(rows), (AnnRows){seeds, DIMS, random_numbers(N_SEED_ROWS)}, 0.8F,
                    (AnnRows){seeds, DIMS, random_numbers(N_SEED_ROWS)}, 0.6F, N_ROWS, DIMS);
}

static void allocate_rows(void)
{
    device->release(queue, allocate(N_ROWS, DIMS * sizeof(float)));
}

static void upload_seeds(void)
{
    device->upload(queue, outputs, host_rows, sizeof(host_rows));
}

static void measure_memory(void)
{
    measure("alloc and release of 3 GB", allocate_rows, 4e-9 * N_ROWS * DIMS, "GB");
    measure("upload", upload_seeds, 1e-9 * sizeof(host_rows), "GB");
    device->pin(queue, host_rows, sizeof(host_rows));
    measure("upload, pinned", upload_seeds, 1e-9 * sizeof(host_rows), "GB");
    device->unpin(queue, host_rows);
}

static void combine(void)
{
    device->combine(queue, dense(outputs), dense(rows), 1, (AnnRows){centroids, 0, nullptr}, -1,
                    N_ROWS, DIMS);
}

static void norms(void)
{
    device->norms(queue, outputs, dense(rows), N_ROWS, DIMS);
}

static void rotate(void)
{
    device->products(queue, dense(outputs), dense(rows), N_ROWS, dense(centroids), DIMS, DIMS);
}

static void gram(void)
{
    device->gram(queue, outputs, dense(rows), SAMPLE_ROWS, DIMS);
}

static void assign_lists(void)
{
    device->assign(queue, labels, rows, centroids, DIMS, &(AnnGroup){0, N_ROWS, 0, N_LISTS}, 1);
}

static void average_lists(void)
{
    device->average(queue, outputs, counts, counts + N_LISTS, N_LISTS, rows, labels, N_ROWS, DIMS);
}

static void assign_codewords(void)
{
    AnnGroup groups[N_SUBSPACES];

    for (uint32_t i = 0; i < N_SUBSPACES; i++)
        groups[i] = (AnnGroup){(size_t)i * SAMPLE_ROWS, SAMPLE_ROWS, i * N_CODEWORDS, N_CODEWORDS};
    device->assign(queue, labels, rows, centroids, DIMS / N_SUBSPACES, groups, N_SUBSPACES);
}

static void average_codewords(void)
{
    uint32_t n = N_SUBSPACES * N_CODEWORDS;

    device->average(queue, outputs, counts, counts + n, n, rows, labels,
                    (size_t)N_SUBSPACES * SAMPLE_ROWS, DIMS / N_SUBSPACES);
}

static void measure_training(void)
{
    double gigabytes = 4e-9 * N_ROWS * DIMS, gigaflops = 2e-9 * N_ROWS * DIMS;
    double million_points = 1e-6 * N_SUBSPACES * SAMPLE_ROWS;

    measure("combine", combine, 2 * gigabytes, "GB");
    measure("norms", norms, gigabytes, "GB");
    measure("products with 768 rows", rotate, gigaflops * DIMS, "GFLOP");
    measure("gram of 65,536 rows", gram, 2e-9 * SAMPLE_ROWS * DIMS * DIMS, "GFLOP");
    assign_lists();
    measure("assign to 2,048 centroids", assign_lists, gigaflops * N_LISTS, "GFLOP");
    measure("average into 2,048 centroids", average_lists, gigabytes, "GB");
    assign_codewords();
    measure("assign 192 x 65,536 x 4 to 256 each", assign_codewords, million_points, "Mpoints");
    measure("average 192 x 65,536 x 4 into 256 each", average_codewords, million_points, "Mpoints");
}

/* Each search takes other queries, so that it does not find its lists in the cache. */
static const AnnBatch *next_batch(void)
{
    batch.queries = host_rows + (size_t)random_below(N_SEED_ROWS - batch.n_queries) * DIMS;
    return &batch;
}

static void measure_search(const char *title, void (*search)(void), uint32_t n_queries, uint32_t k)
{
    char name[128];

    batch.n_queries = n_queries;
    batch.k = k;
    (void)snprintf(name, sizeof(name), "%s, k %u, batch %u", title, k, n_queries);
    measure(name, search, n_queries, "queries");
}

static void measure_batches(const char *title, void (*search)(void))
{
    static const uint32_t sizes[] = {1, 8, 64, 1000};

    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++)
        measure_search(title, search, sizes[i], 32);
    measure_search(title, search, 1000, 8);
}

static void flat_pack(void)
{
    device->flat_pack(queue, &flat, 0, rows, N_ROWS);
}

static void flat_search(void)
{
    device->flat_search(queue, &flat, next_batch());
}

static void measure_flat(void)
{
    flat = (AnnFlat){DIMS, N_ROWS, allocate(N_ROWS, ann_flat_stride(DIMS) * sizeof(uint16_t)),
                     allocate(N_ROWS, sizeof(AnnFlatTerms)), ANN_ENCODING_HALVES};
    flat_pack();
    measure("flat_pack", flat_pack, 6e-9 * N_ROWS * DIMS, "GB");
    measure_batches("flat_search", flat_search);
    measure_search("flat_search", flat_search, 1, 50000);
    flat.n_rows = 2000;
    measure_search("flat_search of 2,000 rows", flat_search, 1, 32);
}

/* Lists hold from half to one and a half times the mean. Each row's list goes into labels. */
static void make_lists(void)
{
    static uint32_t starts[N_LISTS + 1], lists[N_ROWS];
    static float reach[N_LISTS];
    uint32_t mean = N_ROWS / N_LISTS;

    for (uint32_t list = 0; list < N_LISTS; list++) {
        starts[list + 1] = list + 1 < N_LISTS ? (list + 1) * mean + random_below(mean / 2) : N_ROWS;
        pq.longest_list = ANN_MAX(pq.longest_list, starts[list + 1] - starts[list]);
        reach[list] = 3 * sqrtf(DIMS);
        for (uint32_t row = starts[list]; row < starts[list + 1]; row++)
            lists[row] = list;
    }
    pq.list_starts = upload(starts, N_LISTS + 1, sizeof(uint32_t));
    pq.list_reach = upload(reach, N_LISTS, sizeof(float));
    device->upload(queue, labels, lists, sizeof(lists));
}

static void pq_encode(void)
{
    device->pq_encode(queue, &pq, 0, rows, labels, N_ROWS, centroids);
}

static void pq_search(void)
{
    device->pq_search(queue, &pq, &probe, next_batch());
}

static void measure_probe(const char *variant, AnnProbe settings)
{
    char title[96];

    probe = settings;
    (void)snprintf(title, sizeof(title), "pq_search, pq_dim %u, %s", pq.pq_dim, variant);
    measure_batches(title, pq_search);
}

static void measure_pq(uint32_t pq_dim)
{
    char name[64];

    pq = (AnnIvfPq){.dims = DIMS,
                    .n_rows = N_ROWS,
                    .n_lists = N_LISTS,
                    .pq_dim = pq_dim,
                    .pq_len = DIMS / pq_dim,
                    .pq_bits = 8,
                    .rot_block = DIMS,
                    .codebook_kind = ANN_CODEBOOK_SUBSPACE,
                    .centroids = centroids,
                    .rotation = centroids + (size_t)DIMS * DIMS,
                    .codebooks = rows,
                    .codes = allocate(N_ROWS, ann_pq_words(pq_dim, 8) * sizeof(uint32_t)),
                    .terms = allocate(N_ROWS, sizeof(AnnPqTerms))};
    make_lists();
    pq_encode();
    (void)snprintf(name, sizeof(name), "pq_encode, pq_dim %u", pq_dim);
    measure(name, pq_encode, 1e-6 * N_ROWS, "Mrows");
    measure_probe("100 probes", (AnnProbe){.n_probes = 100});
    measure_probe("100 probes, fp32", (AnnProbe){false, 100, ANN_DTYPE_FP32, ANN_DTYPE_FP32, 0});
    measure_probe("100 probes, fp8", (AnnProbe){false, 100, ANN_DTYPE_FP8, ANN_DTYPE_FP16, 0});
    probe = (AnnProbe){.exact = true};
    (void)snprintf(name, sizeof(name), "pq_search, pq_dim %u, exact", pq_dim);
    measure_search(name, pq_search, 1, 32);
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        (void)fprintf(stderr, "usage: %s path/to/ann-cuda.so [GLOB]\n", argv[0]);
        return 2;
    }

    AnnError error = {};

    device = ann_gpu_open(argv[1], &error);
    queue = device ? device->queue_open(device, &error) : nullptr;
    if (!queue) {
        (void)fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    if (argc == 3)
        filter = argv[2];
    printf("%s\n", device->name);
    make_rows();
    measure_memory();
    measure_training();
    measure_flat();
    measure_pq(96);
    measure_pq(192);
    device->queue_close(queue);
    return 0;
}
