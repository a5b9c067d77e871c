#include "engine/graph/build.h"

#include "device/formulas.h"

#define SEED 0x6772617068
#define MIN_CELL_ROWS 128
/* From here on, more edges find the same neighbours in fewer steps. */
#define LARGE_ROWS 200000
#define SMALL_DEGREE 32
#define LARGE_DEGREE 48
#define PIECE_POINTS 1024

static AnnEncoding choose_encoding(AnnMetric metric, AnnQuantization wanted)
{
    if (ann_metric_is_bitwise(metric) || wanted <= ANN_QUANTIZATION_FP16)
        return ann_precise_encoding(metric);
    return wanted == ANN_QUANTIZATION_BINARY && metric != ANN_METRIC_L1 ? ANN_ENCODING_SIGNS
                                                                        : ANN_ENCODING_BYTES;
}

static uint32_t clamp(uint32_t value, uint32_t least, uint32_t most)
{
    return ANN_MIN(ANN_MAX(value, least), most);
}

static AnnGraphShape choose_shape(const AnnBuildInput *input, uint32_t n_rows)
{
    const AnnBuildOptions *options = &input->options;
    AnnGraphShape shape = {.encoding = choose_encoding(input->metric, options->quantization)};
    uint32_t wanted = options->intermediate_graph_degree;
    /* Edges would be most of an index whose rows are bits. */
    bool is_large = n_rows >= LARGE_ROWS && shape.encoding < ANN_ENCODING_SIGNS;
    uint32_t automatic = is_large ? LARGE_DEGREE : SMALL_DEGREE;

    shape.degree = clamp(options->graph_degree ? options->graph_degree
                                               : ANN_MIN(automatic, wanted ? wanted : automatic),
                         ANN_MIN_DEGREE, ANN_MAX_DEGREE);
    shape.intermediate_degree =
        clamp(wanted ? wanted : 2 * shape.degree, shape.degree, ANN_MAX_NEIGHBOURS);
    shape.n_cells = (uint32_t)fmin(4 * sqrt(n_rows), (double)n_rows / MIN_CELL_ROWS);
    shape.n_roots = (uint32_t)fmin(sqrt(ANN_OPENED_ROOTS * shape.n_cells), ANN_MAX_ROOTS);
    shape.max_entries = shape.n_roots + shape.n_cells + n_rows / 16;
    return shape;
}

size_t ann_graph_build_row_bytes(const AnnBuildInput *input)
{
    AnnGraphShape shape = choose_shape(input, LARGE_ROWS);
    AnnFlat stored = {.dims = input->dims, .encoding = shape.encoding};
    AnnFlat precise = {.dims = input->dims, .encoding = ann_precise_encoding(input->metric)};
    size_t n_numbers =
        shape.degree + ANN_MAX_FANOUT + ANN_MAX(ANN_MAX_FANOUT, shape.intermediate_degree);

    return ann_flat_row_bytes(&stored) + 3 * sizeof(AnnFlatTerms) + sizeof(uint32_t) * n_numbers +
           (ann_encoding_is_coarse(stored.encoding) ? ann_flat_row_bytes(&precise) : 0);
}

AnnStatus ann_graph_pair(const AnnGraphBuild *build, uint32_t *nearest, AnnPairing pairing)
{
    AnnQueue *queue = build->queue;
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t n_pieces = ann_cut_groups(nullptr, pairing.groups, pairing.n_groups, PIECE_POINTS);
    AnnGroup *pieces = ann_scope_host(&scope, sizeof(AnnGroup) * n_pieces);
    size_t most_pairs = ann_work_per_poll(queue) / ANN_MAX(pairing.points.dims, 128);

    if (!pieces)
        return queue->error.status;
    ann_cut_groups(pieces, pairing.groups, pairing.n_groups, PIECE_POINTS);
    pairing.score = build->space_score;
    for (size_t next = 0; next < n_pieces && !ann_poll(queue, build->sample.cancelled);) {
        pairing.groups = pieces + next;
        pairing.n_groups = 0;
        for (size_t n_pairs = 0; next < n_pieces && n_pairs < most_pairs;
             pairing.n_groups++, next++)
            n_pairs += pieces[next].n_points * pieces[next].n_centroids;
        queue->device->pair(queue, nearest, &pairing);
    }
    return queue->error.status;
}

/* The nearest rows by L2 after y becomes y / |y|^2 make a graph that suits inner product. */
static AnnFlatTerms *invert_terms(AnnScope *scope, const AnnFlat *flat)
{
    ANN_SCOPED AnnScope inner = {.queue = scope->queue};
    size_t bytes = sizeof(AnnFlatTerms) * flat->n_rows;
    AnnFlatTerms *terms = ann_scope_download(&inner, flat->terms, bytes);

    for (size_t i = 0; terms && i < flat->n_rows; i++) {
        double factor = ann_graph_inversion(terms[i].norm2);

        terms[i].scale = (float)(terms[i].scale * factor);
        terms[i].norm2 = (float)(terms[i].norm2 * factor * factor);
    }
    return ann_scope_upload(scope, terms, bytes);
}

static AnnStatus pack_rows(AnnScope *scope, AnnGraphBuild *build)
{
    const AnnSample *sample = &build->sample;
    AnnFlat stored = ann_segment_flat(build->segment);
    AnnScore score = ann_frame_score(sample->frame);

    ann_frame_pack(build->queue, sample->frame, &stored, 0, sample->rows, sample->n_rows);
    build->precise =
        ann_encoding_is_coarse(stored.encoding) ? ann_sample_pack(scope, sample) : stored;
    build->space = build->precise;
    /* Rows that are near by L2 are near enough by L1 to walk between, and tensor cores find them.
     */
    build->space_score = stored.encoding == ANN_ENCODING_BITS ? score : ANN_SCORE_L2;
    if (score == ANN_SCORE_DOT)
        build->space.terms = invert_terms(scope, &build->precise);
    return build->queue->error.status;
}

AnnStatus ann_graph_build(AnnQueue *queue, const AnnBuildInput *input, const AnnFrame *frame,
                          AnnSegment *segment)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    uint32_t n_rows = input->n_ranked;
    AnnGraphShape shape = choose_shape(input, n_rows);
    uint32_t *shuffled = ann_scope_host(&scope, sizeof(uint32_t) * n_rows);
    AnnGraphBuild build = {
        .queue = queue,
        .sample = {queue, input->cancelled, frame, input->rows, n_rows, shuffled},
        .random = {SEED},
        .segment = segment,
        .shape = &segment->info.graph,
        .shuffled = shuffled,
        .leaders = ann_scope_host(&scope, sizeof(uint32_t) * shape.n_cells),
        .entries = ann_scope_host(&scope, sizeof(uint32_t) * shape.max_entries),
        .edges = ann_scope_pinned(&scope, sizeof(uint32_t) * n_rows * shape.degree),
    };

    segment->info.graph = shape;
    if (ann_segment_allocate(queue, segment))
        return queue->error.status;
    ann_random_permutation(&build.random, shuffled, n_rows);
    if (pack_rows(&scope, &build) || ann_graph_make_edges(&build) || ann_graph_connect(&build))
        return queue->error.status;
    return ann_graph_calibrate(&build);
}
