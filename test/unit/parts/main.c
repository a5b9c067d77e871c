/* Runs every case on the CPU device, and on the GPU when given its library. */
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/gpu.h"
#include "suite.h"

const AnnMetric METRICS[3] = {ANN_METRIC_L2, ANN_METRIC_INNER_PRODUCT, ANN_METRIC_COSINE};

static const char *filter = "*";
static const char *device_name;
static char case_name[160];
static bool case_failed;
static int n_cases;
static int n_failed;

const char *metric_name(AnnMetric metric)
{
    static const char *const NAMES[] = {"l2", "ip", "cosine", "l1"};

    return NAMES[metric - ANN_METRIC_L2];
}

void *allocate(size_t count, size_t item_bytes)
{
    void *block = calloc(count + 1, item_bytes);

    if (!block) {
        perror("calloc");
        exit(2);
    }
    return block;
}

bool begin_case(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(case_name, sizeof(case_name), format, arguments);
    va_end(arguments);
    if (fnmatch(filter, case_name, 0) != 0)
        return false;
    n_cases++;
    case_failed = false;
    return true;
}

bool fail_case(const char *file, int line, const char *format, ...)
{
    va_list arguments;

    if (case_failed)
        return false;
    case_failed = true;
    n_failed++;
    printf("FAILED on %s: %s\n    %s:%d: ", device_name, case_name, file, line);
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n");
    return false;
}

bool expect_status(AnnQueue *queue, AnnStatus expected, const char *file, int line)
{
    AnnError error = queue->error;

    queue->error = (AnnError){};
    return error.status == expected ||
           fail_case(file, line, "status %u, not %u: %s", error.status, expected, error.message);
}

static void fail_to_open(const char *reason)
{
    printf("FAILED to open a device: %s\n", reason);
    n_cases++;
    n_failed++;
}

static void test_device(const AnnDevice *device)
{
    AnnError error = {};
    AnnQueue *queue = device->queue_open(device, &error);

    if (!queue) {
        fail_to_open(error.message);
        return;
    }
    device_name = device->name;
    printf("parts on %s\n", device_name);
    test_bounds(queue);
    test_recall(queue);
    test_kmeans(queue);
    test_graphs(queue);
    test_options(queue);
    test_changes(queue);
    test_failures(queue);
    device->queue_close(queue);
}

static void test_gpu(const char *path)
{
    AnnError error = {};
    const AnnDevice *device = ann_gpu_open(path, &error);

    if (device)
        test_device(device);
    else
        fail_to_open(error.message);
}

int main(int argc, char **argv)
{
    const char *gpu_library = nullptr;

    for (int i = 1; i < argc; i += 2) {
        if (i + 1 < argc && strcmp(argv[i], "--gpu") == 0) {
            gpu_library = argv[i + 1];
        } else if (i + 1 < argc && strcmp(argv[i], "--only") == 0) {
            filter = argv[i + 1];
        } else {
            (void)fprintf(stderr, "usage: %s [--gpu ann-cuda.so] [--only GLOB]\n", argv[0]);
            return 2;
        }
    }

    (void)setvbuf(stdout, nullptr, _IOLBF, 0);
    test_device(ann_cpu_open(ann_cpu_best_simd()));
    if (gpu_library)
        test_gpu(gpu_library);
    else
        printf("skipped the GPU: no --gpu was given\n");
    printf("%d passed, %d failed, %d skipped\n", n_cases - n_failed, n_failed, gpu_library ? 0 : 1);
    return n_failed > 0 || n_cases == 0;
}
