/* Building a segment: the steps that every kind shares, and all of a flat one. */
#include <string.h>

#include "engine/graph/build.h"
#include "engine/ivfpq/build.h"

static AnnStatus check_input(AnnQueue *queue, const AnnBuildInput *input)
{
    if (input->kind < ANN_PART_FLAT || input->kind > ANN_PART_GRAPH)
        return ann_fail(&queue->error, ANN_INVALID, "no segment has kind %d", input->kind);
    if (input->metric < ANN_METRIC_L2 ||
        input->metric > (input->kind == ANN_PART_IVFPQ ? ANN_METRIC_COSINE : ANN_LAST_METRIC))
        return ann_fail(&queue->error, ANN_INVALID, "no such segment has metric %d", input->metric);
    if (input->dims > ANN_MAX_DIMS || (input->dims == 0 && input->n_ranked > 0))
        return ann_fail(&queue->error, ANN_INVALID, "rows cannot have %u dimensions", input->dims);
    if ((uint64_t)input->n_ranked + input->n_wild + input->n_blank > INT32_MAX)
        return ann_fail(&queue->error, ANN_INVALID, "too many entries for one segment");
    if (input->options.codebook_kind > ANN_CODEBOOK_CLUSTER ||
        input->options.rotation > ANN_ROTATION_NONE ||
        input->options.quantization > ANN_QUANTIZATION_BINARY)
        return ann_fail(&queue->error, ANN_INVALID,
                        "unknown codebook kind, rotation or quantization");
    return ann_poll(queue, input->cancelled);
}

static AnnSegmentHeader make_header(const AnnBuildInput *input)
{
    return (AnnSegmentHeader){
        .magic = ANN_SEGMENT_MAGIC,
        .format_version = ANN_FORMAT_VERSION,
        .kind = input->n_ranked < ANN_MIN_TRAINED_ROWS ? ANN_PART_FLAT : input->kind,
        .metric = input->metric,
        .dims = input->dims,
        .n_ranked = input->n_ranked,
        .n_wild = input->n_wild,
        .n_blank = input->n_blank,
    };
}

static void store_tids(AnnQueue *queue, const AnnBuildInput *input, const AnnSegment *segment,
                       size_t first, size_t count)
{
    AnnTid *stored = ann_segment_section(segment, segment->layout.tids);

    if (count > 0)
        queue->device->upload(queue, stored + first, input->tids + first, count * sizeof(AnnTid));
}

static AnnStatus build_flat(AnnQueue *queue, const AnnBuildInput *input, const AnnFrame *frame,
                            AnnSegment *segment)
{
    if (input->options.quantization == ANN_QUANTIZATION_INT8 && input->kind == ANN_PART_FLAT)
        segment->info.graph.encoding = ANN_ENCODING_BYTES;
    if (ann_segment_allocate(queue, segment))
        return queue->error.status;

    AnnFlat flat = ann_segment_flat(segment);

    return ann_frame_pack(queue, frame, &flat, 0, input->rows, input->n_ranked);
}

static AnnStatus fill_segment(AnnQueue *queue, const AnnBuildInput *input, AnnSegment *segment)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    size_t centre_bytes = sizeof(float) * input->dims;
    AnnFrame frame = {input->metric, input->dims, .scale = 1,
                      .centre = ann_scope_host(&scope, centre_bytes)};

    if (!frame.centre)
        return queue->error.status;
    memset(frame.centre, 0, centre_bytes);
    if (input->n_ranked > 0 && ann_frame_fit(queue, &frame, input->rows, input->n_ranked))
        return queue->error.status;

    if (segment->header.kind == ANN_PART_IVFPQ)
        ann_ivfpq_build(queue, input, &frame, segment);
    else if (segment->header.kind == ANN_PART_GRAPH)
        ann_graph_build(queue, input, &frame, segment);
    else
        build_flat(queue, input, &frame, segment);
    if (ann_poll(queue, input->cancelled))
        return queue->error.status;

    /* Only IVF-PQ reorders its rows. */
    if (segment->header.kind != ANN_PART_IVFPQ)
        store_tids(queue, input, segment, 0, input->n_ranked);
    store_tids(queue, input, segment, input->n_ranked, (size_t)input->n_wild + input->n_blank);
    queue->device->upload(queue, ann_segment_section(segment, segment->layout.centre), frame.centre,
                          centre_bytes);
    segment->info.scale = frame.scale;
    return ann_segment_seal(queue, segment);
}

size_t ann_segment_build_row_bytes(const AnnBuildInput *input)
{
    size_t row_bytes = sizeof(float) * input->dims;

    /* Growing the rows, or training on them, needs as much again. */
    return ANN_MAX(2 * row_bytes, input->kind == ANN_PART_GRAPH
                                      ? row_bytes + ann_graph_build_row_bytes(input)
                                      : 0);
}

AnnStatus ann_segment_build(AnnQueue *queue, const AnnBuildInput *input, AnnSegmentBytes *segment)
{
    AnnSegment built = {.header = make_header(input)};

    *segment = (AnnSegmentBytes){};
    if (!check_input(queue, input) && !fill_segment(queue, input, &built))
        *segment = (AnnSegmentBytes){built.data, built.layout.size};
    else if (built.data)
        queue->device->release(queue, built.data);
    return queue->error.status;
}
