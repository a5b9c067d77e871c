/* An insert appends to the log. It never needs the engine. */
#include "postgres.h"

#include "pg/build/worker.h"
#include "pg/fetch.h"
#include "pg/handler.h"
#include "pg/store/entries.h"

void ann_insert_vector(Relation index, const ItemPointerData *tid, const AnnVector *vector)
{
    AnnColumn column = ann_column(index);
    uint32 width = vector ? ann_column_width(&column, vector) : 0;
    uint32 dims = vector ? ann_column_dims(&column, width) : 0;
    AnnEntry *entry = palloc(sizeof(AnnEntry) + dims * sizeof(float));
    AnnMeta meta;

    *entry = (AnnEntry){ann_tid_pack(tid), ANN_ROW_BLANK};
    if (vector) {
        entry->row_class = ann_column_read(&column, vector, (float *)(entry + 1));
        if (ann_column_declared_width(index) != width)
            ann_meta_require_width(index, width);
    }
    ann_entries_append(index, entry, ann_entry_bytes(entry, dims), &meta);
    pfree(entry);
    ann_worker_request_if_due(index, &meta);
}

bool ann_insert(Relation index, Datum *values, bool *is_null, ItemPointer tid, Relation table,
                IndexUniqueCheck unique_check, bool is_unchanged, IndexInfo *info)
{
    AnnVector *vector = is_null[0] ? nullptr : (AnnVector *)PG_DETOAST_DATUM(values[0]);

    ann_insert_vector(index, tid, vector);
    if (vector && PointerGetDatum(vector) != values[0])
        pfree(vector);
    return false;
}
