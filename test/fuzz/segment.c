/*
 * Damages a real segment or log as the input says, opens it, and searches whatever was accepted.
 * Random bytes would never get past the header.
 */
#include <stdlib.h>

#include "engine/format.h"
#include "engine/mask.h"
#include "input.h"

#define DIMS 12
#define N_ROWS 2100
#define N_WILD 3
#define N_ENTRIES (N_ROWS + N_WILD + 2)
#define N_LOG_ENTRIES 40
#define MAX_WANTED 300

typedef struct Original {
    AnnPartKind kind;
    AnnMetric metric;
    AnnBuildOptions options;
    AnnSegmentBytes bytes;
    AnnLayout layout;
} Original;

static Original originals[] = {
    {.kind = ANN_PART_LOG, .metric = ANN_METRIC_L2},
    {.kind = ANN_PART_FLAT, .metric = ANN_METRIC_COSINE},
    {.kind = ANN_PART_FLAT,
     .metric = ANN_METRIC_INNER_PRODUCT,
     .options = {.quantization = ANN_QUANTIZATION_INT8}},
    {.kind = ANN_PART_IVFPQ, .metric = ANN_METRIC_L2, .options = {.pq_dim = 5}},
    {.kind = ANN_PART_IVFPQ,
     .metric = ANN_METRIC_INNER_PRODUCT,
     .options = {.n_lists = 8, .pq_bits = 5, .codebook_kind = ANN_CODEBOOK_CLUSTER}},
    {.kind = ANN_PART_GRAPH, .metric = ANN_METRIC_L2, .options = {.graph_degree = 16}},
    {.kind = ANN_PART_GRAPH, .metric = ANN_METRIC_L1, .options = {.graph_degree = 16}},
    {.kind = ANN_PART_GRAPH,
     .metric = ANN_METRIC_COSINE,
     .options = {.graph_degree = 16, .quantization = ANN_QUANTIZATION_BINARY}},
};

#define N_ORIGINALS (sizeof(originals) / sizeof(originals[0]))

static AnnQueue *queue;
static AnnTid tids[N_ENTRIES];

static void make_log(Original *original)
{
    char *end = original->bytes.data =
        malloc(N_LOG_ENTRIES * (sizeof(AnnEntry) + sizeof(float[DIMS])));

    for (size_t i = 0; i < N_LOG_ENTRIES; i++) {
        struct {
            AnnEntry entry;
            float row[DIMS];
        } logged = {.entry = {tids[i], i % 10 < 8 ? ANN_ROW_RANKED : i % 10 - 7}};

        for (size_t d = 0; d < DIMS; d++)
            logged.row[d] = sample_value(i * DIMS + d);
        end = mempcpy(end, &logged, ann_entry_bytes(&logged.entry, DIMS));
    }
    original->bytes.size = (size_t)(end - (char *)original->bytes.data);
}

static void make_segment(Original *original)
{
    static atomic_bool never;
    float *rows = queue->device->alloc(queue, sizeof(float[N_ROWS][DIMS]));
    AnnBuildInput input = {.kind = original->kind,
                           .metric = original->metric,
                           .options = original->options,
                           .dims = DIMS,
                           .n_ranked = N_ROWS,
                           .n_wild = N_WILD,
                           .n_blank = N_ENTRIES - N_ROWS - N_WILD,
                           .rows = rows,
                           .tids = tids,
                           .cancelled = &never};
    AnnSegment segment;

    for (size_t i = 0; i < (size_t)N_ROWS * DIMS; i++)
        rows[i] = sample_value(i);
    if (ann_segment_build(queue, &input, &original->bytes) ||
        ann_segment_read(queue, original->bytes, original->metric, DIMS, &segment) ||
        segment.header.kind != original->kind)
        abort();
    original->layout = segment.layout;
    queue->device->release(queue, rows);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature */
int LLVMFuzzerInitialize(int *, char ***)
{
    const AnnDevice *cpu = ann_cpu_open(ann_cpu_best_simd());

    queue = cpu->queue_open(cpu, &(AnnError){});
    for (int i = 0; i < N_ENTRIES; i++)
        tids[i] = (AnnTid){0, i / 100, i % 100 + 1};
    for (Original *original = originals; original < originals + N_ORIGINALS; original++)
        (original->kind == ANN_PART_LOG ? make_log : make_segment)(original);
    return 0;
}

/* Places count from the start of a section, or else the small sections would seldom be hit. */
static void damage(Input *input, const AnnLayout *layout, char *data, size_t size)
{
    size_t starts[sizeof(*layout) / sizeof(size_t)];

    memcpy(starts, layout, sizeof(starts));
    while (input->left > 0 && size >= sizeof(uint32_t)) {
        size_t start = starts[take_number(input, 1) % (sizeof(starts) / sizeof(size_t))];
        size_t word =
            (start / sizeof(uint32_t) + take_number(input, 2)) % (size / sizeof(uint32_t));

        take_bytes(input, data + word * sizeof(uint32_t), sizeof(uint32_t));
    }
}

static AnnPart *open_damaged(Input *input, const Original *original)
{
    bool is_cut = take_number(input, 1) >= 240;
    size_t size = original->bytes.size - (is_cut ? take_number(input, 1) : 0);
    AnnSegmentBytes copy = {queue->device->alloc(queue, size), size};
    AnnPart *part = nullptr;

    memcpy(copy.data, original->bytes.data, size);
    damage(input, &original->layout, copy.data, size);
    if (original->kind == ANN_PART_LOG) {
        ann_part_open_log(queue, original->metric, DIMS, &part);
        ann_part_append(queue, part, copy.data, size);
    } else if (ann_part_open_segment(queue, copy, original->metric, DIMS, &part) == ANN_OK) {
        return part;
    }
    queue->device->release(queue, copy.data);
    return part;
}

static void search(AnnPart *part, const AnnSearchParams *params, size_t n_shown)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnMask mask = n_shown > 0 ? ann_part_mask(&scope, part, tids, n_shown) : (AnnMask){};
    AnnEffort effort = ann_part_plan(part, params, n_shown > 0 ? &mask : nullptr);
    uint32_t n_wanted = ANN_MIN(ANN_MIN(effort.window, MAX_WANTED), ann_part_live_rows(part));
    AnnCandidate candidates[MAX_WANTED];
    float query[DIMS];
    uint32_t n_found = 0;

    for (size_t d = 0; d < DIMS; d++)
        query[d] = sample_value(d + params->k);
    if (n_wanted > 0 &&
        ann_part_search(queue, part, &effort, (const float *[]){query}, 1, n_wanted, candidates,
                        &n_found) == ANN_OK &&
        n_found > n_wanted)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Input input = {data, size};
    const Original *original = &originals[take_number(&input, 1) % N_ORIGINALS];
    AnnSearchParams params = {.k = 1 + take_number(&input, 1)};
    uint32_t tombstone = take_number(&input, 2);
    size_t n_shown = take_number(&input, 2) % N_ENTRIES;

    params.target_recall = (float)(1 + take_number(&input, 1) % 100) / 100;
    queue->error.status = ANN_OK;

    AnnPart *part = open_damaged(&input, original);
    char description[512];

    if (queue->error.status == ANN_OK) {
        ann_part_describe(part, description, sizeof(description));
        ann_part_bury(queue, part, &tombstone, 1);
        queue->error.status = ANN_OK;
        search(part, &params, n_shown);
    }
    ann_part_close(queue, part);
    return 0;
}
