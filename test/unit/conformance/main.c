#include <stdio.h>
#include <string.h>

#include "engine/gpu.h"
#include "suite.h"

static void test_device(const AnnDevice *device)
{
    printf("%s\n", device->name);
    tested.device = device;
    reference.device = ann_cpu_open(ANN_SIMD_PLAIN);
    test_memory();
    test_matrices();
    test_kmeans();
    test_flat();
    test_pq();
    test_codes();
    test_edges();
    test_walks();
}

static void skip(const char *what, const char *reason)
{
    printf("%s skipped: %s\n", what, reason);
    tally.skipped++;
}

static void test_cpu(void)
{
    static const char *const levels[] = {"plain C", "AVX2", "AVX-512"};

    for (AnnSimd simd = ANN_SIMD_PLAIN; simd <= ANN_SIMD_AVX512; simd++)
        if (simd <= ann_cpu_best_simd())
            test_device(ann_cpu_open(simd));
        else
            skip(levels[simd], "this processor lacks it");
    skip("GPU", "pass --gpu path/to/ann-cuda.so to test it");
}

static void test_gpu(const char *path)
{
    AnnError error = {};
    const AnnDevice *device = ann_gpu_open(path, &error);

    if (device) {
        test_device(device);
    } else {
        printf("FAILED to open the GPU: %s\n", error.message);
        tally.failed++;
    }
}

int main(int argc, char **argv)
{
    const char *gpu_library = nullptr;

    for (int i = 1; i < argc; i += 2) {
        if (i + 1 < argc && strcmp(argv[i], "--gpu") == 0) {
            gpu_library = argv[i + 1];
        } else if (i + 1 < argc && strcmp(argv[i], "--only") == 0) {
            case_filter = argv[i + 1];
        } else {
            (void)fprintf(stderr, "usage: %s [--gpu ann-cuda.so] [--only GLOB]\n", argv[0]);
            return 2;
        }
    }
    (void)setvbuf(stdout, nullptr, _IOLBF, 0);
    if (gpu_library)
        test_gpu(gpu_library);
    else
        test_cpu();
    printf("%u passed, %u failed, %u skipped\n", tally.passed, tally.failed, tally.skipped);
    return tally.failed > 0 || tally.passed == 0;
}
