/* Damaged segments, cancellation and failed allocations. */
#include <stdlib.h>
#include <string.h>

#include "engine/format.h"
#include "suite.h"

/* Steps between checks for cancellation, on tables as small as these. */
#define MAX_OPERATIONS_AFTER_CANCEL 80

static const Recipe SMALL = {ANN_METRIC_INNER_PRODUCT, SHAPE_TOPICS, 6, 2048, .n_queries = 2};
static const AnnBuildOptions QUICK = {
    .pq_dim = 3, .pq_bits = 4, .kmeans_n_iters = 2, .graph_degree = 8};

/* Each copy has a block of its own size, so that a sanitizer sees any read beyond it. */
static void check_refused(AnnQueue *queue, const Table *table, const char *stored, size_t size)
{
    AnnSegmentBytes copy = {queue->device->alloc(queue, ANN_MAX(size, 1)), size};

    queue->device->upload(queue, copy.data, stored, size);
    ann_part_close(queue, open_bytes(queue, table, copy));
    EXPECT(queue, ANN_CORRUPT);
}

static void check_flips(AnnQueue *queue, const Table *table, char *stored, size_t size,
                        size_t first, size_t end)
{
    for (size_t bit = first * 8; bit < end * 8; bit++) {
        stored[bit / 8] ^= (char)(1 << bit % 8);
        check_refused(queue, table, stored, size);
        stored[bit / 8] ^= (char)(1 << bit % 8);
    }
}

/* Whatever says where other bytes are. test/fuzz searches segments that are damaged elsewhere. */
static void check_damage(AnnQueue *queue, const Table *table, char *stored, const AnnLayout *layout)
{
    size_t counts = offsetof(AnnSegmentHeader, n_ranked);
    size_t counts_end = offsetof(AnnSegmentHeader, size_bytes);

    check_flips(queue, table, stored, layout->size, 0, counts);
    /* A few more entries may fit in the padding. */
    for (size_t count = counts; count < counts_end; count += sizeof(uint32_t))
        check_flips(queue, table, stored, layout->size, count + 1, count + sizeof(uint32_t));
    check_flips(queue, table, stored, layout->size, counts_end, layout->tids);
    if (layout->list_starts > 0) {
        check_flips(queue, table, stored, layout->size, layout->list_starts,
                    layout->list_starts + 4);
        check_flips(queue, table, stored, layout->size, layout->list_starts + 6,
                    layout->list_starts + 8);
    }
    for (size_t size = 0; size < layout->size; size += size / 2 + 1) {
        check_refused(queue, table, stored, size);
        ((AnnSegmentHeader *)stored)->size_bytes = size;
        check_refused(queue, table, stored, size);
        ((AnnSegmentHeader *)stored)->size_bytes = layout->size;
    }
}

static void test_damage(AnnQueue *queue, AnnPartKind kind)
{
    if (!begin_case("failures: a damaged segment of kind %d", kind))
        return;

    Table table = make_table(SMALL);
    AnnSegmentBytes bytes = build_bytes(queue, &table, (Build){kind, .options = QUICK});
    char *stored = allocate(bytes.size, 1);
    AnnSegment intact;

    ann_segment_read(queue, bytes, table.metric, table.dims, &intact);
    queue->device->download(queue, stored, bytes.data, bytes.size);
    if (EXPECT(queue, ANN_OK)) {
        Table other = table;

        check_damage(queue, &table, stored, &intact.layout);
        other.dims++;
        check_refused(queue, &other, stored, bytes.size);
        other = table;
        other.metric = ANN_METRIC_L2;
        check_refused(queue, &other, stored, bytes.size);
    }
    queue->device->release(queue, bytes.data);
    free(stored);
    free_table(&table);
}

static void test_cancellation(AnnQueue *queue, AnnPartKind kind)
{
    if (!begin_case("failures: a build of kind %d can be cancelled at any point", kind))
        return;

    Table table = make_table(SMALL);
    AnnSegmentBytes bytes = {};

    for (long step = 0; !bytes.data; step += 17) {
        Faults *faults = start_faults(queue);

        faults->operations_left = step;
        bytes = build_bytes(queue, &table, (Build){kind, QUICK, &faults->cancelled});
        CHECK(faults->n_operations <= step + MAX_OPERATIONS_AFTER_CANCEL,
              "%ld operations ran, though cancelled after %ld", faults->n_operations, step);
        queue->device->release(queue, bytes.data);
        stop_faults(queue);
        if (!EXPECT(queue, bytes.data ? ANN_OK : ANN_CANCELLED))
            break;
    }
    free_table(&table);
}

static void test_build_without_memory(AnnQueue *queue, AnnPartKind kind, AnnCodebookKind codebooks)
{
    if (!begin_case("failures: no memory for a build of kind %d, codebooks %d", kind, codebooks))
        return;

    Table table = make_table(SMALL);
    Build build = {kind, .options = QUICK};
    bool failed = true;

    build.options.codebook_kind = codebooks;
    for (long allowed = 0; failed; allowed++) {
        Faults *faults = start_faults(queue);

        faults->allocations_left = allowed;
        ann_part_close(queue, open_bytes(queue, &table, build_bytes(queue, &table, build)));
        failed = faults->allocations_left < 0;
        stop_faults(queue);
        if (!EXPECT(queue, failed ? ANN_NO_MEMORY : ANN_OK))
            break;
    }
    free_table(&table);
}

static void append_despite_failures(AnnQueue *queue, Faults *faults, AnnPart *log, Table *table,
                                    uint32_t first, uint32_t count)
{
    for (long allowed = 0;; allowed++) {
        faults->allocations_left = allowed;

        AnnStatus status = append_rows(queue, log, table, first, count);
        bool as_expected = EXPECT(queue, faults->allocations_left < 0 ? ANN_NO_MEMORY : ANN_OK);

        faults->allocations_left = -1;
        check_exact(queue, log, table, table->n_rows);
        if (status == ANN_OK || !as_expected)
            return;
    }
}

static void test_log_without_memory(AnnQueue *queue)
{
    if (!begin_case("failures: an append without memory adds nothing"))
        return;

    Table table = make_table((Recipe){ANN_METRIC_L2, SHAPE_NOISE, 9, 300, .n_queries = 2});
    Faults *faults = start_faults(queue);
    AnnPart *log = nullptr;
    const uint32_t entry = 3;

    memset(table.hidden, true, table.n_rows);
    ann_part_open_log(queue, table.metric, table.dims, &log);
    if (EXPECT(queue, ANN_OK)) {
        append_despite_failures(queue, faults, log, &table, 0, 20);
        faults->allocations_left = 0;
        ann_part_bury(queue, log, &entry, 1);
        EXPECT(queue, ANN_NO_MEMORY);
        check_exact(queue, log, &table, 20);
        ann_part_bury(queue, log, &entry, 1);
        table.hidden[entry] = true;
        append_despite_failures(queue, faults, log, &table, 20, 280);
    }
    ann_part_close(queue, log);
    stop_faults(queue);
    free_table(&table);
}

void test_failures(AnnQueue *queue)
{
    test_damage(queue, ANN_PART_FLAT);
    test_damage(queue, ANN_PART_IVFPQ);
    test_damage(queue, ANN_PART_GRAPH);
    test_cancellation(queue, ANN_PART_IVFPQ);
    test_cancellation(queue, ANN_PART_GRAPH);
    test_build_without_memory(queue, ANN_PART_GRAPH, ANN_CODEBOOK_AUTO);
    test_build_without_memory(queue, ANN_PART_FLAT, ANN_CODEBOOK_AUTO);
    test_build_without_memory(queue, ANN_PART_IVFPQ, ANN_CODEBOOK_SUBSPACE);
    test_build_without_memory(queue, ANN_PART_IVFPQ, ANN_CODEBOOK_CLUSTER);
    test_log_without_memory(queue);
}
