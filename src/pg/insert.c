/* An insert appends to the log. It never needs the engine. */
#include "postgres.h"

#include "pg/build/worker.h"
#include "pg/fetch.h"
#include "pg/handler.h"
#include "pg/store/entries.h"

void ann_insert_vector(Relation index, const ItemPointerData *tid, const AnnVector *vector)
{
    uint32 dims = vector ? (uint16)vector->dims : 0;
    AnnEntry *entry = palloc(sizeof(AnnEntry) + dims * sizeof(float));
    AnnMeta meta;

    *entry = (AnnEntry){ann_tid_pack(tid), ANN_ROW_BLANK};
    if (vector) {
        AnnColumn column = ann_column(index);

        entry->row_class = ann_column_read(&column, vector, (float *)(entry + 1));
        if (TupleDescAttr(RelationGetDescr(index), 0)->atttypmod != (int32)dims)
            ann_meta_require_dims(index, dims);
    }
    ann_entries_append(index, entry, ann_entry_bytes(entry, dims), 1, &meta);
    pfree(entry);
    ann_worker_request_if_due(index, &meta);
}

bool ann_insert(Relation index, Datum *values, bool *is_null, ItemPointer tid, Relation table,
                IndexUniqueCheck unique_check, bool is_unchanged, IndexInfo *info)
{
    AnnVector *vector = is_null[0] ? NULL : (AnnVector *)PG_DETOAST_DATUM(values[0]);

    ann_insert_vector(index, tid, vector);
    if (vector && PointerGetDatum(vector) != values[0])
        pfree(vector);
    return false;
}
