#include "engine/format.h"

#include "device/formulas.h"
#include "engine/frame.h"
#include "engine/support/scope.h"

#define SECTION_ALIGNMENT 256

const uint32_t ann_calibrated_ks[ANN_CALIBRATED_KS] = {1, 2, 5, 10, 20, 50, 100, 200, 500, 1000};
const float ann_calibrated_recalls[ANN_CALIBRATED_RECALLS] = {0.5F,  0.7F,  0.8F,   0.9F,  0.95F,
                                                              0.98F, 0.99F, 0.995F, 0.999F};

void ann_calibration_fill_gaps(AnnCalibration *calibration, const float *best_recalls)
{
    for (size_t i = calibration->n_ks - 1; i-- > 0;)
        for (size_t r = 0; r < ANN_CALIBRATED_RECALLS; r++)
            if (calibration->settings[i][r].breadth == 0 &&
                best_recalls[i] >= ann_calibrated_recalls[r])
                calibration->settings[i][r] = calibration->settings[i + 1][r];
}

static uint64_t count_entries(const AnnSegmentHeader *header)
{
    return (uint64_t)header->n_ranked + header->n_wild + header->n_blank;
}

static size_t add_section(AnnLayout *layout, size_t bytes)
{
    size_t offset = ANN_ROUND_UP(layout->size, SECTION_ALIGNMENT);

    layout->size = offset + bytes;
    return offset;
}

static void add_ivfpq(AnnLayout *layout, const AnnSegmentHeader *header, const AnnPqShape *shape)
{
    size_t n_lists = shape->n_lists;
    size_t n_books = shape->codebook_kind == ANN_CODEBOOK_CLUSTER ? n_lists : shape->pq_dim;
    size_t n_groups = ANN_DIV_CEIL((size_t)header->n_ranked, ANN_PQ_GROUP_ROWS);
    size_t n_words = n_groups * ANN_PQ_GROUP_ROWS * ann_pq_words(shape->pq_dim, shape->pq_bits);

    layout->centroids = add_section(layout, sizeof(float) * n_lists * header->dims);
    layout->rotation =
        add_section(layout, sizeof(float) * shape->pq_dim * shape->pq_len * shape->rot_block);
    layout->codebooks =
        add_section(layout, sizeof(float) * (n_books << shape->pq_bits) * shape->pq_len);
    layout->list_starts = add_section(layout, sizeof(uint32_t) * (n_lists + 1));
    layout->list_reach = add_section(layout, sizeof(float) * n_lists);
    layout->terms = add_section(layout, sizeof(AnnPqTerms) * header->n_ranked);
    layout->rows = add_section(layout, sizeof(uint32_t) * n_words);
}

static void add_graph(AnnLayout *layout, const AnnSegmentHeader *header, const AnnGraphShape *shape)
{
    layout->list_starts = add_section(layout, sizeof(uint32_t) * (shape->n_roots + 2));
    layout->entries = add_section(layout, sizeof(uint32_t) * shape->max_entries);
    layout->edges = add_section(layout, sizeof(uint32_t) * header->n_ranked * shape->degree);
}

static AnnFlat shape_flat(const AnnSegmentHeader *header, const AnnSegmentInfo *info)
{
    return (AnnFlat){.dims = header->dims,
                     .n_rows = header->n_ranked,
                     .encoding = ann_metric_is_bitwise(header->metric) ? ANN_ENCODING_BITS
                                                                       : info->graph.encoding};
}

static AnnLayout lay_out(const AnnSegmentHeader *header, const AnnSegmentInfo *info)
{
    AnnLayout layout = {.tids = sizeof(AnnSegmentHeader)};

    layout.size = layout.tids + sizeof(AnnTid) * count_entries(header);
    layout.info = add_section(&layout, sizeof(AnnSegmentInfo));
    layout.centre = add_section(&layout, sizeof(float) * header->dims);
    if (header->kind == ANN_PART_IVFPQ) {
        add_ivfpq(&layout, header, &info->shape);
    } else {
        AnnFlat flat = shape_flat(header, info);

        if (header->kind == ANN_PART_GRAPH)
            add_graph(&layout, header, &info->graph);
        layout.terms = add_section(&layout, sizeof(AnnFlatTerms) * header->n_ranked);
        layout.rows = add_section(&layout, (size_t)flat.n_rows * ann_flat_row_bytes(&flat));
    }
    layout.size = ANN_ROUND_UP(layout.size, SECTION_ALIGNMENT);
    return layout;
}

AnnStatus ann_segment_allocate(AnnQueue *queue, AnnSegment *segment)
{
    segment->layout = lay_out(&segment->header, &segment->info);
    segment->header.size_bytes = segment->layout.size;
    segment->data = queue->device->alloc(queue, segment->layout.size);
    queue->device->zero(queue, segment->data, segment->layout.size);
    return queue->error.status;
}

AnnStatus ann_segment_seal(AnnQueue *queue, const AnnSegment *segment)
{
    const AnnDevice *device = queue->device;

    device->upload(queue, segment->data, &segment->header, sizeof(segment->header));
    device->upload(queue, ann_segment_section(segment, segment->layout.info), &segment->info,
                   sizeof(segment->info));
    return device->finish(queue);
}

static AnnStatus damaged(AnnQueue *queue, const char *what)
{
    return ann_fail(&queue->error, ANN_CORRUPT, "a segment has %s", what);
}

static bool within(uint32_t value, uint32_t least, uint32_t most)
{
    return value >= least && value <= most;
}

static AnnStatus read_header(AnnQueue *queue, AnnSegmentBytes bytes, AnnMetric metric,
                             uint32_t dims, AnnSegmentHeader *header)
{
    if (bytes.size < sizeof(*header))
        return damaged(queue, "no header");
    if (queue->device->download(queue, header, bytes.data, sizeof(*header)))
        return queue->error.status;
    if (header->magic != ANN_SEGMENT_MAGIC)
        return damaged(queue, "the wrong magic number");
    if (header->format_version != ANN_FORMAT_VERSION)
        return ann_fail(&queue->error, ANN_CORRUPT, "a segment has format version %u, not %d",
                        header->format_version, ANN_FORMAT_VERSION);
    if (header->kind < ANN_PART_FLAT || header->kind > ANN_PART_GRAPH)
        return damaged(queue, "an unknown kind");
    if (header->metric != metric || !within(metric, ANN_METRIC_L2, ANN_LAST_METRIC) ||
        header->dims != dims || dims > ANN_MAX_DIMS)
        return damaged(queue, "another metric or width than its index");
    if (header->size_bytes != bytes.size || count_entries(header) >= ANN_NO_ROW)
        return damaged(queue, "the wrong size");
    return ANN_OK;
}

static bool is_valid_ivfpq(const AnnSegmentInfo *info, uint32_t dims)
{
    const AnnPqShape *shape = &info->shape;
    bool rotates = shape->rotation != ANN_ROTATION_NONE;

    return within(shape->n_lists, 1, ANN_MAX_LISTS) && within(shape->pq_dim, 1, dims) &&
           shape->pq_len == ANN_DIV_CEIL(dims, shape->pq_dim) &&
           within(shape->pq_bits, ANN_MIN_PQ_BITS, ANN_MAX_PQ_BITS) &&
           within(shape->codebook_kind, ANN_CODEBOOK_SUBSPACE, ANN_CODEBOOK_CLUSTER) &&
           within(shape->rotation, ANN_ROTATION_PCA, ANN_ROTATION_NONE) &&
           within(shape->rot_block, rotates, rotates ? shape->pq_dim * shape->pq_len : 0) &&
           within(info->calibration.n_ks, 1, ANN_CALIBRATED_KS) &&
           info->calibration.lut_dtype <= ANN_DTYPE_FP8;
}

static bool is_valid_graph(const AnnSegmentInfo *info, const AnnSegmentHeader *header)
{
    const AnnGraphShape *shape = &info->graph;
    AnnEncoding last = header->metric == ANN_METRIC_L1 ? ANN_ENCODING_BYTES : ANN_ENCODING_SIGNS;

    return within(shape->degree, ANN_MIN_DEGREE, ANN_MAX_DEGREE) &&
           within(shape->n_roots, 1, ANN_MAX_ROOTS) && within(header->n_ranked, 1, INT32_MAX) &&
           (ann_metric_is_bitwise(header->metric) ? shape->encoding == ANN_ENCODING_BITS
                                                  : shape->encoding <= last) &&
           within(info->calibration.n_ks, 1, ANN_CALIBRATED_KS);
}

static AnnStatus read_info(AnnQueue *queue, AnnSegment *segment)
{
    const AnnSegmentHeader *header = &segment->header;
    AnnSegmentInfo *info = &segment->info;
    AnnLayout start = lay_out(header, &(AnnSegmentInfo){});

    if (start.centre > header->size_bytes)
        return damaged(queue, "more entries than room for them");
    if (queue->device->download(queue, info, ann_segment_section(segment, start.info),
                                sizeof(*info)))
        return queue->error.status;
    if (!(isnormal(info->scale) && info->scale > 0) ||
        (header->kind == ANN_PART_IVFPQ &&
         (header->metric > ANN_METRIC_COSINE || !is_valid_ivfpq(info, header->dims))) ||
        (header->kind == ANN_PART_FLAT && info->graph.encoding > ANN_ENCODING_BYTES) ||
        (header->kind == ANN_PART_GRAPH && !is_valid_graph(info, header)))
        return damaged(queue, "impossible parameters");
    segment->layout = lay_out(header, info);
    if (segment->layout.size != header->size_bytes)
        return damaged(queue, "sections that do not add up to its size");
    return ANN_OK;
}

static AnnStatus read_lists(AnnQueue *queue, AnnSegment *segment)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    const AnnGraphShape *graph = &segment->info.graph;
    bool is_graph = segment->header.kind == ANN_PART_GRAPH;
    size_t n_lists = is_graph ? graph->n_roots + 1 : segment->info.shape.n_lists;
    const uint32_t *starts =
        ann_scope_download(&scope, ann_segment_section(segment, segment->layout.list_starts),
                           sizeof(uint32_t) * (n_lists + 1));

    if (!starts)
        return queue->error.status;
    if (starts[0] != 0 ||
        (is_graph ? starts[1] != graph->n_roots || starts[n_lists] > graph->max_entries
                  : starts[n_lists] != segment->header.n_ranked))
        return damaged(queue, "lists that do not cover its rows");
    for (size_t list = 0; list < n_lists; list++) {
        if (starts[list] > starts[list + 1])
            return damaged(queue, "lists out of order");
        segment->longest_list = ANN_MAX(segment->longest_list, starts[list + 1] - starts[list]);
    }
    return ANN_OK;
}

AnnStatus ann_segment_read(AnnQueue *queue, AnnSegmentBytes bytes, AnnMetric metric, uint32_t dims,
                           AnnSegment *segment)
{
    *segment = (AnnSegment){.data = bytes.data};
    if (!read_header(queue, bytes, metric, dims, &segment->header) && !read_info(queue, segment) &&
        segment->header.kind != ANN_PART_FLAT)
        read_lists(queue, segment);
    return queue->error.status;
}

AnnFlat ann_segment_flat(const AnnSegment *segment)
{
    AnnFlat flat = shape_flat(&segment->header, &segment->info);

    flat.codes = ann_segment_section(segment, segment->layout.rows);
    flat.terms = ann_segment_section(segment, segment->layout.terms);
    return flat;
}

AnnGraph ann_segment_graph(const AnnSegment *segment)
{
    return (AnnGraph){
        .flat = ann_segment_flat(segment),
        .degree = segment->info.graph.degree,
        .n_roots = segment->info.graph.n_roots,
        .edges = ann_segment_section(segment, segment->layout.edges),
        .entries = ann_segment_section(segment, segment->layout.entries),
        .entry_starts = ann_segment_section(segment, segment->layout.list_starts),
    };
}

AnnIvfPq ann_segment_ivfpq(const AnnSegment *segment)
{
    const AnnPqShape *shape = &segment->info.shape;
    const AnnLayout *layout = &segment->layout;

    return (AnnIvfPq){
        .dims = segment->header.dims,
        .n_rows = segment->header.n_ranked,
        .n_lists = shape->n_lists,
        .pq_dim = shape->pq_dim,
        .pq_len = shape->pq_len,
        .pq_bits = shape->pq_bits,
        .rot_block = shape->rot_block,
        .longest_list = segment->longest_list,
        .codebook_kind = shape->codebook_kind,
        .centroids = ann_segment_section(segment, layout->centroids),
        .rotation = shape->rot_block ? ann_segment_section(segment, layout->rotation) : nullptr,
        .codebooks = ann_segment_section(segment, layout->codebooks),
        .list_starts = ann_segment_section(segment, layout->list_starts),
        .list_reach = ann_segment_section(segment, layout->list_reach),
        .codes = ann_segment_section(segment, layout->rows),
        .terms = ann_segment_section(segment, layout->terms),
    };
}
