/* Opening, closing and describing parts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/formulas.h"
#include "engine/part_state.h"
#include "engine/support/scope.h"

static AnnPart *new_part(AnnQueue *queue, AnnPartKind kind, AnnMetric metric, uint32_t dims)
{
    AnnPart *part = ann_host_resize(queue, nullptr, sizeof(*part));

    if (part)
        *part = (AnnPart){.kind = kind,
                          .frame = {metric, dims, .scale = 1},
                          .flat = {.dims = dims, .encoding = ann_precise_encoding(metric)}};
    return part;
}

/* Ranked and wild entries' TIDs and the frame are needed on the host. */
static AnnStatus read_host_copies(AnnQueue *queue, AnnPart *part, const AnnSegment *segment)
{
    size_t tid_bytes = sizeof(AnnTid) * (part->n_ranked + part->n_wild);
    size_t centre_bytes = sizeof(float) * part->frame.dims;

    part->tids = ann_host_resize(queue, nullptr, tid_bytes);
    part->wild = ann_host_resize(queue, nullptr, sizeof(AnnWildRow) * part->n_wild);
    part->frame.centre = ann_host_resize(queue, nullptr, centre_bytes);
    queue->device->download(queue, part->tids, ann_segment_section(segment, segment->layout.tids),
                            tid_bytes);
    if (queue->device->download(queue, part->frame.centre,
                                ann_segment_section(segment, segment->layout.centre), centre_bytes))
        return queue->error.status;

    for (size_t i = 0; i < part->n_wild; i++)
        part->wild[i] = (AnnWildRow){.tid = part->tids[part->n_ranked + i]};
    part->frame.scale = segment->info.scale;
    ann_frame_restore(&part->frame, part->frame.centre);
    return ANN_OK;
}

AnnStatus ann_part_open_segment(AnnQueue *queue, AnnSegmentBytes segment, AnnMetric metric,
                                uint32_t dims, AnnPart **part)
{
    AnnSegment checked;

    *part = nullptr;
    if (ann_segment_read(queue, segment, metric, dims, &checked))
        return queue->error.status;

    AnnPart *opened = new_part(queue, checked.header.kind, metric, dims);

    if (!opened)
        return queue->error.status;
    opened->n_ranked = checked.header.n_ranked;
    opened->n_wild = checked.header.n_wild;
    opened->n_entries = opened->n_ranked + opened->n_wild + checked.header.n_blank;
    if (read_host_copies(queue, opened, &checked)) {
        ann_part_close(queue, opened);
        return queue->error.status;
    }
    opened->segment = checked;
    if (opened->kind == ANN_PART_IVFPQ)
        opened->ivfpq = ann_segment_ivfpq(&checked);
    else
        opened->flat = ann_segment_flat(&checked);
    *part = opened;
    return ANN_OK;
}

AnnStatus ann_part_open_log(AnnQueue *queue, AnnMetric metric, uint32_t dims, AnnPart **part)
{
    *part = new_part(queue, ANN_PART_LOG, metric, dims);
    return queue->error.status;
}

static void release(AnnQueue *queue, void *block)
{
    if (block)
        queue->device->release(queue, block);
}

void ann_part_close(AnnQueue *queue, AnnPart *part)
{
    if (!part)
        return;
    if (part->kind == ANN_PART_LOG) {
        release(queue, part->flat.codes);
        release(queue, part->flat.terms);
    }
    release(queue, part->segment.data);
    release(queue, part->tombstones.device);
    free(part->tombstones.host);
    free(part->address_book);
    free(part->log.places);
    free(part->frame.centre);
    free(part->wild);
    free(part->tids);
    free(part);
}

size_t ann_part_device_bytes(const AnnPart *part)
{
    size_t row_bytes = ann_flat_row_bytes(&part->flat) + sizeof(AnnFlatTerms);

    return part->segment.layout.size + part->log.row_capacity * row_bytes +
           part->tombstones.n_words * sizeof(uint32_t);
}

uint32_t ann_part_live_rows(const AnnPart *part)
{
    return part->n_ranked - part->n_dead_ranked + ann_part_live_wild_rows(part);
}

uint32_t ann_part_live_wild_rows(const AnnPart *part)
{
    return part->n_wild - part->n_dead_wild;
}

static void describe_ivfpq(const AnnPart *part, char *text, size_t size)
{
    static const char *const ROTATIONS[] = {"auto", "pca", "random", "none"};
    const AnnPqShape *shape = &part->segment.info.shape;
    AnnEffort usual =
        ann_part_plan(part, &(AnnSearchParams){.k = 10, .target_recall = 0.95F}, nullptr);

    (void)snprintf(text, size,
                   ", \"n_lists\": %u, \"longest_list\": %u, \"pq_dim\": %u, \"pq_bits\": %u, "
                   "\"codebook_kind\": \"%s\", \"rotation\": \"%s\", \"kmeans_n_iters\": %u, "
                   "\"kmeans_n_rows\": %u, \"usual_n_probes\": %u, \"usual_window\": %u",
                   shape->n_lists, part->ivfpq.longest_list, shape->pq_dim, shape->pq_bits,
                   shape->codebook_kind == ANN_CODEBOOK_CLUSTER ? "cluster" : "subspace",
                   ROTATIONS[shape->rotation], shape->kmeans_n_iters, shape->kmeans_n_rows,
                   usual.probe.n_probes, usual.window);
}

static void describe_graph(const AnnPart *part, char *text, size_t size)
{
    const AnnGraphShape *shape = &part->segment.info.graph;
    AnnEffort usual =
        ann_part_plan(part, &(AnnSearchParams){.k = 10, .target_recall = 0.95F}, nullptr);

    (void)snprintf(text, size,
                   ", \"graph_degree\": %u, \"intermediate_graph_degree\": %u, "
                   "\"usual_itopk_size\": %u, "
                   "\"usual_search_width\": %u, \"usual_window\": %u",
                   shape->degree, shape->intermediate_degree, usual.walk.beam, usual.walk.width,
                   usual.window);
}

void ann_part_describe(const AnnPart *part, char *text, size_t size)
{
    static const char *const KINDS[] = {[ANN_PART_LOG] = "log",
                                        [ANN_PART_FLAT] = "flat",
                                        [ANN_PART_IVFPQ] = "ivfpq",
                                        [ANN_PART_GRAPH] = "graph"};
    static const char *const ENCODINGS[] = {"fp16", "int8", "binary", "none"};
    char details[320] = "";

    if (part->kind == ANN_PART_IVFPQ)
        describe_ivfpq(part, details, sizeof(details));
    else if (part->kind != ANN_PART_LOG)
        (void)snprintf(details, sizeof(details), ", \"quantization\": \"%s\"",
                       ENCODINGS[part->flat.encoding]);
    if (part->kind == ANN_PART_GRAPH)
        describe_graph(part, details + strlen(details), sizeof(details) - strlen(details));
    (void)snprintf(text, size, "{\"kind\": \"%s\", \"entries\": %u, \"live_rows\": %u%s}",
                   KINDS[part->kind], part->n_entries, ann_part_live_rows(part), details);
}
