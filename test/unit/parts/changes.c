/* Appends and tombstones. */
#include <stdlib.h>
#include <string.h>

#include "protocol/segment.h"
#include "suite.h"

static void bury_log_rows(AnnQueue *queue, AnnPart *log, Table *table, uint32_t end)
{
    uint32_t entries[] = {end - 1, end / 2, end / 3, end / 2};

    ann_part_bury(queue, log, entries, 4);
    EXPECT(queue, ANN_OK);
    for (size_t i = 0; i < 4; i++)
        table->hidden[entries[i]] = true;
}

/* Rows of every size and class follow whatever came first. */
static void test_growing_log(AnnQueue *queue, AnnMetric metric)
{
    if (!begin_case("changes: a log grows between burials, %s", metric_name(metric)))
        return;

    Table table = make_table((Recipe){metric, SHAPE_ALL_SCALES, 19, 1500, .n_queries = 4});
    AnnPart *log = nullptr;

    memset(table.hidden, true, table.n_rows);
    ann_part_open_log(queue, metric, table.dims, &log);
    if (EXPECT(queue, ANN_OK)) {
        CHECK(ann_part_device_bytes(log) == 0, "an empty log holds device memory");
        check_exact(queue, log, &table, 5);
        for (uint32_t end = 0, count = 1; end + count <= table.n_rows; count += count / 2 + 1) {
            append_rows(queue, log, &table, end, count);
            EXPECT(queue, ANN_OK);
            end += count;
            check_exact(queue, log, &table, end);
            bury_log_rows(queue, log, &table, end);
            check_exact(queue, log, &table, 20);
        }
    }
    ann_part_close(queue, log);
    free_table(&table);
}

/* Long enough for several chunks of staging, and for tombstones to be sent a word at a time. */
static void test_long_log(AnnQueue *queue)
{
    if (!begin_case("changes: a long log"))
        return;

    Table table = make_table((Recipe){ANN_METRIC_L2, SHAPE_NOISE, 30, 150000, .n_queries = 1});
    uint32_t last = table.n_rows - 1;

    memcpy(table.values + (size_t)table.n_rows * table.dims,
           table.values + (size_t)last * table.dims, sizeof(float) * table.dims);
    prepare_table(&table);

    AnnPart *log = make_part(queue, &table, (Build){.kind = ANN_PART_LOG});

    if (log) {
        check_exact(queue, log, &table, 5);
        ann_part_bury(queue, log, &last, 1);
        table.hidden[last] = true;
        check_exact(queue, log, &table, 5);
    }
    ann_part_close(queue, log);
    free_table(&table);
}

static void test_bad_changes(AnnQueue *queue)
{
    if (!begin_case("changes: bad ones change nothing"))
        return;

    Table table = make_table((Recipe){ANN_METRIC_L2, SHAPE_NOISE, 4, 50, .n_queries = 2});
    AnnPart *log = make_part(queue, &table, (Build){.kind = ANN_PART_LOG});
    AnnPart *flat = make_part(queue, &table, (Build){.kind = ANN_PART_FLAT});
    const AnnEntry no_floats[] = {{tid_of(1), ANN_ROW_WILD}, {tid_of(2), ANN_ROW_RANKED}};
    const AnnEntry no_class[] = {{tid_of(1), ANN_ROW_WILD}, {tid_of(2), 9}};
    const uint32_t too_far[] = {3, 50};

    if (log && flat) {
        ann_part_append(queue, log, no_floats, sizeof(no_floats));
        EXPECT(queue, ANN_CORRUPT);
        ann_part_append(queue, log, no_floats, sizeof(AnnEntry) + 3);
        EXPECT(queue, ANN_CORRUPT);
        ann_part_append(queue, log, no_class, sizeof(no_class));
        EXPECT(queue, ANN_CORRUPT);
        ann_part_append(queue, flat, no_class, sizeof(AnnEntry));
        EXPECT(queue, ANN_INVALID);
        ann_part_bury(queue, log, too_far, 2);
        EXPECT(queue, ANN_CORRUPT);
        ann_part_bury(queue, flat, too_far, 2);
        EXPECT(queue, ANN_CORRUPT);
        check_exact(queue, log, &table, 60);
        check_exact(queue, flat, &table, 60);
    }
    ann_part_close(queue, log);
    ann_part_close(queue, flat);
    free_table(&table);
}

/* Finds the entries as VACUUM does, from the TIDs after the header. Keeps one row in `keep`. */
static void bury_most(AnnQueue *queue, AnnPart *part, Table *table, const AnnTid *tids,
                      uint32_t keep)
{
    uint32_t *entries = allocate(table->n_rows, sizeof(uint32_t));
    size_t count = 0;

    for (uint32_t entry = 0; entry < table->n_rows; entry++) {
        uint32_t row = row_of(tids[entry]);

        if (CHECK(row < table->n_rows, "a stored TID is wrong") && row % keep != keep - 1) {
            entries[count++] = entry;
            table->hidden[row] = true;
        }
    }
    ann_part_bury(queue, part, entries, count);
    EXPECT(queue, ANN_OK);
    free(entries);
}

static void test_segment_tombstones(AnnQueue *queue, AnnPartKind kind)
{
    if (!begin_case("changes: tombstones in a segment of kind %d", kind))
        return;

    Table table =
        make_table((Recipe){ANN_METRIC_COSINE, SHAPE_TOPICS, 24, 12000, .n_queries = 200});
    AnnTid *tids = allocate(table.n_rows, sizeof(AnnTid));

    /* Rows 0 to 19 are blank, and 20 to 27 wild. */
    for (size_t i = 0; i < (size_t)28 * table.dims; i++)
        table.values[i] *= i < (size_t)20 * table.dims ? 0 : 1e25F;
    prepare_table(&table);

    AnnSegmentBytes bytes = build_bytes(queue, &table, (Build){.kind = kind});
    AnnPart *part = open_bytes(queue, &table, bytes);

    if (EXPECT(queue, ANN_OK)) {
        queue->device->download(queue, tids, (char *)bytes.data + sizeof(AnnSegmentHeader),
                                sizeof(AnnTid) * table.n_rows);
        CHECK(ann_part_live_wild_rows(part) == 8, "wild rows were lost");
        bury_most(queue, part, &table, tids, 10);
        CHECK(ann_part_live_wild_rows(part) == 0, "wild rows outlived their tombstones");
        if (kind == ANN_PART_IVFPQ)
            check_recall(queue, part, &table, (AnnSearchParams){.k = 10, .target_recall = 0.95F});
        table.n_queries = 3;
        check_exact(queue, part, &table, 2000);
        bury_most(queue, part, &table, tids, UINT32_MAX);
        check_exact(queue, part, &table, 10);
    }
    ann_part_close(queue, part);
    free(tids);
    free_table(&table);
}

void test_changes(AnnQueue *queue)
{
    for (size_t m = 0; m < 3; m++)
        test_growing_log(queue, METRICS[m]);
    test_long_log(queue);
    test_bad_changes(queue);
    test_segment_tombstones(queue, ANN_PART_FLAT);
    test_segment_tombstones(queue, ANN_PART_IVFPQ);
}
