/* Makes parts from tables, as the engine's server does. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "suite.h"

static uint32_t list_tids(const Table *table, AnnRowClass row_class, AnnTid *tids)
{
    uint32_t count = 0;

    for (uint32_t r = 0; r < table->n_rows; r++)
        if (table->classes[r] == row_class)
            tids[count++] = tid_of(r);
    return count;
}

AnnSegmentBytes build_bytes(AnnQueue *queue, const Table *table, Build build)
{
    size_t row_bytes = sizeof(float) * table->dims;
    AnnTid *tids = allocate(table->n_rows, sizeof(AnnTid));
    char *rows = allocate(table->n_rows, row_bytes);
    AnnBuildInput input = {build.kind,  table->metric, build.options,
                           table->dims, .tids = tids,  .cancelled = build.cancelled};
    AnnSegmentBytes bytes = {};

    input.n_ranked = list_tids(table, ANN_ROW_RANKED, tids);
    input.n_wild = list_tids(table, ANN_ROW_WILD, tids + input.n_ranked);
    input.n_blank = list_tids(table, ANN_ROW_BLANK, tids + input.n_ranked + input.n_wild);
    for (size_t i = 0; i < input.n_ranked; i++)
        memcpy(rows + i * row_bytes, table->prepared + (size_t)row_of(tids[i]) * table->dims,
               row_bytes);
    input.rows = queue->device->alloc(queue, input.n_ranked * row_bytes + 1);
    if (input.rows) {
        queue->device->upload(queue, input.rows, rows, input.n_ranked * row_bytes);
        ann_segment_build(queue, &input, &bytes);
        queue->device->release(queue, input.rows);
    }
    free(rows);
    free(tids);
    return bytes;
}

AnnPart *open_bytes(AnnQueue *queue, const Table *table, AnnSegmentBytes bytes)
{
    AnnPart *part = nullptr;

    if (bytes.data && ann_part_open_segment(queue, bytes, table->metric, table->dims, &part))
        queue->device->release(queue, bytes.data);
    return part;
}

AnnStatus append_rows(AnnQueue *queue, AnnPart *log, Table *table, uint32_t first, uint32_t count)
{
    char *entries = allocate(count, sizeof(AnnEntry) + sizeof(float) * table->dims);
    size_t size = 0;

    for (uint32_t r = first; r < first + count; r++) {
        AnnEntry entry = {tid_of(r), (uint16_t)table->classes[r]};
        size_t bytes = ann_entry_bytes(&entry, table->dims);

        memcpy(entries + size, &entry, sizeof(entry));
        memcpy(entries + size + sizeof(entry), table->prepared + (size_t)r * table->dims,
               bytes - sizeof(entry));
        size += bytes;
    }

    AnnStatus status = ann_part_append(queue, log, entries, size);

    for (uint32_t r = first; r < first + count; r++)
        table->hidden[r] = status != ANN_OK;
    free(entries);
    return status;
}

AnnPart *make_part(AnnQueue *queue, Table *table, Build build)
{
    AnnPart *part = nullptr;

    if (build.kind != ANN_PART_LOG)
        part = open_bytes(queue, table, build_bytes(queue, table, build));
    else if (!ann_part_open_log(queue, table->metric, table->dims, &part))
        append_rows(queue, part, table, 0, table->n_rows);
    if (EXPECT(queue, ANN_OK))
        return part;
    ann_part_close(queue, part);
    return nullptr;
}

void check_description(const AnnPart *part, const char *format, ...)
{
    char text[512];
    char expected[256];
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(expected, sizeof(expected), format, arguments);
    va_end(arguments);
    ann_part_describe(part, text, sizeof(text));
    CHECK(strstr(text, expected), "%s lacks %s", text, expected);
}
