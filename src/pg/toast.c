#include "postgres.h"

#include "access/detoast.h"
#include "access/genam.h"
#include "access/heapam.h"
#include "access/toast_internals.h"
#include "utils/fmgroids.h"
#include "varatt.h"

#include "pg/compat.h"
#include "pg/toast.h"

enum {
    CHUNK_ID = 1,
    CHUNK_SEQ = 2,
    CHUNK_DATA = 3
};

struct AnnToastReader {
    MemoryContext context;
    Relation table;
    Relation index;
    IndexScanDesc scan;
    TupleTableSlot *slot;
    ScanKeyData key;
#if PG_VERSION_NUM < 180000
    SnapshotData snapshot;
#endif
    struct varlena *value;
    size_t capacity;
};

AnnToastReader *ann_toast_open(void)
{
    AnnToastReader *reader = palloc0(sizeof(*reader));

    reader->context = CurrentMemoryContext;
    return reader;
}

static void open_table(AnnToastReader *reader, Oid table)
{
    Relation *indexes;
    int n_indexes;

    reader->table = table_open(table, AccessShareLock);

    int valid = toast_open_indexes(reader->table, AccessShareLock, &indexes, &n_indexes);

    reader->index = indexes[valid];
    for (int i = 0; i < n_indexes; i++)
        if (i != valid)
            index_close(indexes[i], AccessShareLock);
    reader->slot = table_slot_create(reader->table, NULL);
    ScanKeyInit(&reader->key, CHUNK_ID, BTEqualStrategyNumber, F_OIDEQ, 0);
#if PG_VERSION_NUM >= 180000
    Snapshot snapshot = get_toast_snapshot();
#else
    Snapshot snapshot = &reader->snapshot;

    init_toast_snapshot(snapshot);
#endif
    reader->scan = ann_index_scan_begin(reader->table, reader->index, snapshot, 1, 0);
}

static void make_room(AnnToastReader *reader, size_t bytes)
{
    if (bytes <= reader->capacity)
        return;
    if (reader->value)
        pfree(reader->value);
    reader->value = palloc(bytes);
    reader->capacity = bytes;
}

static bool read_chunks(AnnToastReader *reader, Oid value_id, size_t bytes)
{
    size_t filled = 0;

    make_room(reader, VARHDRSZ + bytes);
    SET_VARSIZE(reader->value, VARHDRSZ + bytes);
    reader->key.sk_argument = ObjectIdGetDatum(value_id);
    index_rescan(reader->scan, &reader->key, 1, NULL, 0);
    for (int32 sequence = 0; filled < bytes; sequence++) {
        if (!index_getnext_slot(reader->scan, ForwardScanDirection, reader->slot))
            return false;
        slot_getallattrs(reader->slot);

        const Datum *values = reader->slot->tts_values;
        Pointer chunk = DatumGetPointer(values[CHUNK_DATA - 1]);

        if (reader->slot->tts_isnull[CHUNK_DATA - 1] ||
            DatumGetInt32(values[CHUNK_SEQ - 1]) != sequence || VARATT_IS_EXTERNAL(chunk) ||
            VARSIZE_ANY_EXHDR(chunk) > bytes - filled)
            return false;
        memcpy(VARDATA(reader->value) + filled, VARDATA_ANY(chunk), VARSIZE_ANY_EXHDR(chunk));
        filled += VARSIZE_ANY_EXHDR(chunk);
    }
    return true;
}

/* PostgreSQL does the rare forms, and words the error for damaged chunks. */
static void read_slowly(AnnToastReader *reader, struct varlena *stored)
{
    struct varlena *value = detoast_attr(stored);

    if (reader->value)
        pfree(reader->value);
    reader->value = value;
    reader->capacity = VARSIZE(value);
}

typedef enum Reading {
    READ_WHOLE,
    READ_MISSING,
    READ_UNSUPPORTED,
} Reading;

static Reading read_external(AnnToastReader *reader, struct varlena *stored)
{
    struct varatt_external pointer;

    if (!VARATT_IS_EXTERNAL_ONDISK(stored))
        return READ_UNSUPPORTED;
    VARATT_EXTERNAL_GET_POINTER(pointer, stored);
    if (!reader->table)
        open_table(reader, pointer.va_toastrelid);
    if (pointer.va_toastrelid != RelationGetRelid(reader->table) ||
        reader->table->rd_tableam != GetHeapamTableAmRoutine())
        return READ_UNSUPPORTED;
    if (!read_chunks(reader, pointer.va_valueid, VARATT_EXTERNAL_GET_EXTSIZE(pointer)))
        return READ_MISSING;
    return VARATT_EXTERNAL_IS_COMPRESSED(pointer) ? READ_UNSUPPORTED : READ_WHOLE;
}

const AnnVector *ann_toast_read(AnnToastReader *reader, Datum datum, bool missing_ok)
{
    struct varlena *stored = (struct varlena *)DatumGetPointer(datum);

    if (!VARATT_IS_EXTENDED(stored))
        return (const AnnVector *)stored;

    MemoryContext caller = MemoryContextSwitchTo(reader->context);
    Reading reading = read_external(reader, stored);
    bool is_missing = reading == READ_MISSING && missing_ok;

    if (reading != READ_WHOLE && !is_missing)
        read_slowly(reader, stored);
    MemoryContextSwitchTo(caller);
    return is_missing ? NULL : (const AnnVector *)reader->value;
}

bool ann_toast_is_intact(AnnToastReader *reader, Datum datum)
{
    MemoryContext caller = MemoryContextSwitchTo(reader->context);
    Reading reading = read_external(reader, (struct varlena *)DatumGetPointer(datum));

    MemoryContextSwitchTo(caller);
    return reading != READ_MISSING;
}

void ann_toast_close(AnnToastReader *reader)
{
    if (reader->table) {
        index_endscan(reader->scan);
        ExecDropSingleTupleTableSlot(reader->slot);
        index_close(reader->index, AccessShareLock);
        table_close(reader->table, AccessShareLock);
    }
    if (reader->value)
        pfree(reader->value);
    pfree(reader);
}
