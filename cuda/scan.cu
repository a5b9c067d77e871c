/* What flat.cu leaves: packing codes other than halves, and search by L1, bits or estimates. */
#include <float.h>

#include "batch.cuh"
#include "codes.cuh"

constexpr uint32_t PACK_THREADS = 128;
constexpr uint32_t SCAN_THREADS = 256;
constexpr uint32_t SCAN_ROWS = 1024; /* for each block */

/* These two return the scale, and add what the thread's elements lose to error2. */
static __device__ float encode_bytes(int8_t *codes, AnnPlanes row, uint32_t width, double *error2)
{
    float peak = 0;

    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
        peak = fmaxf(peak, fabsf(row[i]));

    float scale = fmaxf(ann_block_peak(peak) / INT8_MAX, FLT_MIN);

    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
        int code = __float2int_rn(row[i] / scale);
        double lost = row[i] - (double)scale * code;

        codes[i] = (int8_t)code;
        *error2 += lost * lost;
    }
    return scale;
}

static __device__ float encode_signs(uint32_t *codes, AnnPlanes row, uint32_t width, double norm2,
                                     double *error2)
{
    double along = 0;

    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
        along += fabsf(row[i]);
    along = ann_block_sum(along);

    float scale = along > 0 ? (float)(norm2 / along) : 0;

    for (uint32_t i = threadIdx.x; i < width; i += blockDim.x) {
        uint32_t signs = __ballot_sync(ANN_ALL_LANES, row[i] < 0);
        double lost = (double)fabsf(row[i]) - scale;

        if (ann_lane() == 0)
            codes[i / ANN_WARP] = signs;
        *error2 += lost * lost;
    }
    return scale;
}

static __global__ void pack_codes_kernel(AnnFlat flat, uint32_t first_row, const float *rows)
{
    extern __shared__ uint4 shared[];
    AnnPlanes row = ann_planes(shared, flat);
    uint32_t width = ann_flat_width(&flat);
    void *codes = ann_flat_row(&flat, first_row + blockIdx.x);
    double norm2 = ann_load_planes(row, flat, rows + (size_t)blockIdx.x * flat.dims), error2 = 0;
    float scale = 1;

    if (flat.encoding == ANN_ENCODING_BYTES)
        scale = encode_bytes((int8_t *)codes, row, width, &error2);
    else if (flat.encoding == ANN_ENCODING_SIGNS)
        scale = encode_signs((uint32_t *)codes, row, width, norm2, &error2);
    else
        for (uint32_t i = threadIdx.x; i < width; i += blockDim.x)
            ((float *)codes)[i] = row[i];

    float error = ann_root_above(ann_block_sum(error2));

    if (flat.encoding == ANN_ENCODING_SIGNS)
        error = ann_signs_error(error, ann_root_above(norm2));
    if (threadIdx.x == 0)
        flat.terms[first_row + blockIdx.x] = {(float)norm2, scale, error};
}

static uint32_t query_bytes(const AnnFlat &flat)
{
    return ann_flat_width(&flat) * sizeof(float);
}

void ann_cuda_scan_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                        uint32_t n_rows)
{
    ann_launch(queue, pack_codes_kernel, {n_rows, PACK_THREADS, query_bytes(*flat)}, *flat,
               first_row, rows);
}

struct Scan {
    AnnPass pass;
    AnnFlat flat;
    bool estimates;
    uint32_t n_quads;
    float4 *planes; /* [n_queries][n_quads] */
    float *norms;   /* [n_queries] */
    uint32_t *keys; /* [n_queries][n_rows] */
    uint64_t *overflow;
};

static __device__ AnnScoring scoring_of(const Scan &scan, uint32_t query)
{
    return {scan.pass.score, scan.estimates, scan.flat.dims, scan.norms[query]};
}

static __global__ void prepare_queries_kernel(Scan scan)
{
    extern __shared__ uint4 shared[];
    AnnPlanes query = ann_planes(shared, scan.flat);
    double norm2 =
        ann_load_planes(query, scan.flat, scan.pass.queries + (size_t)blockIdx.x * scan.flat.dims);

    for (uint32_t i = threadIdx.x; i < scan.n_quads; i += blockDim.x)
        scan.planes[(size_t)blockIdx.x * scan.n_quads + i] = query.quads[i];
    if (threadIdx.x == 0)
        scan.norms[blockIdx.x] = ann_query_norm(scan.flat, norm2);
}

/* Neighbouring blocks share their rows, so that only the first reads them from memory. */
static __global__ void __launch_bounds__(SCAN_THREADS, 3) scan_kernel(Scan scan)
{
    extern __shared__ uint4 shared[];
    AnnPlanes planes = ann_planes(shared, scan.flat);
    size_t query = blockIdx.x % scan.pass.n_queries;
    uint32_t first = blockIdx.x / scan.pass.n_queries * SCAN_ROWS;
    uint32_t count = min(SCAN_ROWS, scan.flat.n_rows - first);
    AnnScoring scoring = scoring_of(scan, query);

    for (uint32_t i = threadIdx.x; i < scan.n_quads; i += blockDim.x)
        planes.quads[i] = scan.planes[query * scan.n_quads + i];
    __syncthreads();
    ann_narrow_planes(&planes, scan.flat, scan.pass.score, scan.estimates);
    ann_sum_rows(
        scan.flat, scan.pass.score, planes, [=](uint32_t i) { return first + i; }, count,
        [&](uint32_t row, float sum, AnnFlatTerms terms) {
            float key = ann_flat_hit(scoring, sum, terms, row).key;

            scan.keys[query * scan.flat.n_rows + row] =
                ann_row_is_dead(scan.pass, row) ? ANN_NO_KEY : ann_key(key);
        });
}

static __global__ void __launch_bounds__(ANN_SELECT_THREADS, 1) scan_hits_kernel(Scan scan)
{
    const uint32_t *keys = scan.keys + (size_t)blockIdx.x * scan.flat.n_rows;
    auto rows = [=](uint32_t row) { return ann_candidate(keys[row], row); };
    auto slack = [&](uint32_t row) {
        return ann_flat_hit(scoring_of(scan, blockIdx.x), 0, scan.flat.terms[row], 0).slack;
    };

    ann_write_hits(scan.pass, scan.overflow, rows, scan.flat.n_rows, slack);
}

static void lay_out(Scan *scan, AnnArena *arena)
{
    size_t n = scan->pass.n_queries;

    scan->planes = ann_arena_take<float4>(arena, n * scan->n_quads);
    scan->norms = ann_arena_take<float>(arena, n);
    scan->keys = ann_arena_take<uint32_t>(arena, n * scan->flat.n_rows);
    scan->overflow = ann_arena_take<uint64_t>(arena, n * ann_select_overflow(scan->pass.k));
}

static void launch_search(AnnQueue *queue, const Scan &scan)
{
    uint32_t n = scan.pass.n_queries;

    ann_launch(queue, prepare_queries_kernel, {n, SCAN_THREADS, query_bytes(scan.flat)}, scan);
    ann_launch(
        queue, scan_kernel,
        {n * ANN_DIV_CEIL(scan.flat.n_rows, SCAN_ROWS), SCAN_THREADS, query_bytes(scan.flat)},
        scan);
    ann_launch(queue, scan_hits_kernel, {n, ann_select_threads(n, scan.pass.k)}, scan);
}

AnnStatus ann_cuda_scan_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch)
{
    Scan scan = {};

    scan.flat = *flat;
    scan.estimates = batch->estimates;
    scan.n_quads = ann_flat_width(flat) / 4;
    return ann_run_batch(queue, scan, batch, flat->dims, flat->n_rows);
}
