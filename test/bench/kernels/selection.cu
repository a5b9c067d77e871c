/*
 * Times three ways to select and sort the k lowest of n keys: the heap and the radix selection that
 * cuda/select.cuh chooses between, and a bitonic selection. Prints a Markdown table.
 */
#include <algorithm>
#include <random>
#include <stdio.h>
#include <string.h>
#include <vector>

#include "../../../cuda/select.cuh"

constexpr uint32_t MOST_K = 2048;
constexpr uint32_t MOST_KEYS = 32768;
constexpr uint32_t MOST_QUERIES = 1000;
constexpr uint32_t SHARED_CANDIDATES = 5120;
constexpr int LAUNCHES = 10;

struct Problem {
    const uint32_t *keys; /* [n_queries][n] */
    uint64_t *results;    /* [n_queries][k] */
    uint32_t n_queries;
    uint32_t n;
    uint32_t k;
};

static __device__ uint64_t candidate_at(const Problem &problem, uint32_t i)
{
    return i < problem.n ? ann_candidate(problem.keys[blockIdx.x * problem.n + i], i) : UINT64_MAX;
}

static __device__ void store_results(const Problem &problem, const uint64_t *picks)
{
    for (uint32_t i = threadIdx.x; i < problem.k; i += blockDim.x)
        problem.results[blockIdx.x * problem.k + i] = picks[i];
}

static __global__ void heap_kernel(Problem problem)
{
    extern __shared__ uint64_t heaps[];
    auto source = [&](uint32_t i) { return candidate_at(problem, i); };

    ann_heap_select(heaps, source, problem.n, problem.k);
    ann_sort(heaps, problem.k);
    store_results(problem, heaps);
}

/* Candidates that beat the k-th so far queue up behind it, and a sort keeps the best k. */
static __global__ void bitonic_kernel(Problem problem)
{
    extern __shared__ uint64_t picks[];
    __shared__ uint32_t count;
    uint64_t limit = UINT64_MAX, next = candidate_at(problem, threadIdx.x);
    uint32_t filled = 0;

    if (threadIdx.x == 0)
        count = 0;
    __syncthreads();
    for (uint32_t done = blockDim.x; done < problem.n + blockDim.x; done += blockDim.x) {
        uint64_t candidate = next;

        next = candidate_at(problem, done + threadIdx.x);
        if (candidate < limit)
            picks[atomicAdd(&count, 1)] = candidate;
        filled += __syncthreads_count(candidate < limit);
        if (filled < 2 * problem.k && done < problem.n)
            continue;
        ann_bitonic_sort(picks, filled);
        limit = picks[problem.k - 1];
        filled = problem.k;
        if (threadIdx.x == 0)
            count = filled;
        __syncthreads();
    }
    store_results(problem, picks);
}

static __global__ void __launch_bounds__(ANN_RADIX_THREADS, 2) radix_kernel(Problem problem)
{
    extern __shared__ uint64_t picks[];
    auto source = [&](uint32_t i) { return candidate_at(problem, i); };
    uint64_t threshold = ann_radix_threshold(source, problem.n, problem.k, ANN_SELECT_SPARE);

    ann_sort(picks, ann_radix_gather(picks, source, problem.n, threshold));
    store_results(problem, picks);
}

static void check(cudaError_t result)
{
    if (result != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(result));
        exit(1);
    }
}

/* A method that is wrong must not win. */
static void check_first_query(const Problem &problem, const std::vector<uint32_t> &keys)
{
    std::vector<uint64_t> sorted(problem.n), results(problem.k);

    for (uint32_t i = 0; i < problem.n; i++)
        sorted[i] = (uint64_t)keys[i] << 32 | i;
    std::partial_sort(sorted.begin(), sorted.begin() + problem.k, sorted.end());
    check(cudaMemcpy(results.data(), problem.results, problem.k * sizeof(uint64_t),
                     cudaMemcpyDeviceToHost));
    if (!std::equal(results.begin(), results.end(), sorted.begin())) {
        fprintf(stderr, "wrong selection of %u among %u\n", problem.k, problem.n);
        exit(1);
    }
}

/* The mean of a run of launches, or infinity if the method's shared memory is too much. */
static float microseconds(void (*kernel)(Problem), uint32_t threads, uint32_t n_shared,
                          const Problem &problem, const std::vector<uint32_t> &keys)
{
    cudaEvent_t start, stop;
    float milliseconds;

    if (n_shared > SHARED_CANDIDATES)
        return INFINITY;
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&stop));
    check(cudaMemset(problem.results, 0, problem.k * sizeof(uint64_t)));
    for (int launch = -1; launch < LAUNCHES; launch++) {
        if (launch == 0)
            check(cudaEventRecord(start));
        kernel<<<problem.n_queries, threads, n_shared * sizeof(uint64_t)>>>(problem);
        check(cudaGetLastError());
    }
    check(cudaEventRecord(stop));
    check_first_query(problem, keys);
    check(cudaEventElapsedTime(&milliseconds, start, stop));
    check(cudaEventDestroy(start));
    check(cudaEventDestroy(stop));
    return milliseconds * 1000 / LAUNCHES;
}

/* The heap and the bitonic selection each get their best block size. */
static void print_cell(const Problem &problem, const std::vector<uint32_t> &keys)
{
    uint32_t k = problem.k;
    float heap = INFINITY, bitonic = INFINITY;

    for (uint32_t threads : {32, 128, 256, 1024}) {
        heap =
            fminf(heap, microseconds(heap_kernel, threads, threads / ANN_WARP * k, problem, keys));
        bitonic =
            fminf(bitonic, microseconds(bitonic_kernel, threads, 2 * k + threads, problem, keys));
    }
    printf(" %.1f / %.1f / %.1f |", heap, bitonic,
           microseconds(radix_kernel, ANN_RADIX_THREADS, k + ANN_SELECT_SPARE, problem, keys));
}

/* Positive scores in a bell curve, as distances are. */
static std::vector<uint32_t> make_keys()
{
    std::vector<uint32_t> keys((size_t)MOST_QUERIES * MOST_KEYS);
    std::mt19937 random(1);
    std::normal_distribution<float> scores(1, 0.1F);

    for (uint32_t &key : keys) {
        float score = fabsf(scores(random));

        memcpy(&key, &score, sizeof(key));
    }
    return keys;
}

int main()
{
    std::vector<uint32_t> keys = make_keys();
    uint32_t *device_keys;
    uint64_t *results;

    check(cudaMalloc(&device_keys, keys.size() * sizeof(uint32_t)));
    check(cudaMalloc(&results, MOST_QUERIES * MOST_K * sizeof(uint64_t)));
    check(cudaMemcpy(device_keys, keys.data(), keys.size() * sizeof(uint32_t),
                     cudaMemcpyHostToDevice));
    printf(
        "Microseconds a launch: heap / bitonic / radix, for queries x keys.\n\n"
        "| k | 1 x 2,048 | 1 x 32,768 | 1,000 x 2,048 | 1,000 x 32,768 |\n|---|---|---|---|---|\n");
    for (uint32_t k = 1; k <= MOST_K; k *= 2) {
        printf("| %u |", k);
        for (uint32_t n_queries : {1U, MOST_QUERIES})
            for (uint32_t n : {MOST_K, MOST_KEYS})
                print_cell({device_keys, results, n_queries, n, k}, keys);
        printf("\n");
    }
    return 0;
}
