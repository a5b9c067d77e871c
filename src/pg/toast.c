#include "postgres.h"

#include "access/detoast.h"
#include "access/genam.h"
#include "access/heapam.h"
#include "access/heaptoast.h"
#include "access/toast_internals.h"
#include "utils/fmgroids.h"
#include "varatt.h"

#include "pg/compat.h"
#include "pg/toast.h"
#include "pg/toast_index.h"

/* Of the widest vector. */
#define MAX_CHUNKS (ANN_MAX_DIMS * sizeof(float) / TOAST_MAX_CHUNK_SIZE + 2)
/* Well above a group's size, since values that collide are searched for again. */
#define N_PLACES 251

enum {
    CHUNK_ID = 1,
    CHUNK_SEQ = 2,
    CHUNK_DATA = 3
};

struct AnnToastReader {
    MemoryContext context;
    Relation table;
    Relation index;
    IndexFetchTableData *fetch;
    IndexScanDesc scan; /* begun on first use */
    TupleTableSlot *slot;
    Snapshot snapshot;
#if PG_VERSION_NUM < 180000
    SnapshotData own_snapshot;
#endif
    AnnToastPlace places[N_PLACES]; /* of values that were prefetched, by their ids */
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
    reader->slot = table_slot_create(reader->table, nullptr);
    reader->fetch = table_index_fetch_begin(reader->table);
#if PG_VERSION_NUM >= 180000
    reader->snapshot = get_toast_snapshot();
#else
    reader->snapshot = &reader->own_snapshot;
    init_toast_snapshot(reader->snapshot);
#endif
}

/* A reader serves the first TOAST table that it meets. */
static bool serves(AnnToastReader *reader, const varatt_external *pointer)
{
    if (!reader->table) {
        MemoryContext caller = MemoryContextSwitchTo(reader->context);

        open_table(reader, pointer->va_toastrelid);
        MemoryContextSwitchTo(caller);
    }
    return pointer->va_toastrelid == RelationGetRelid(reader->table) &&
           reader->table->rd_tableam == GetHeapamTableAmRoutine();
}

static uint32 count_chunks(const varatt_external *pointer)
{
    return ANN_DIV_CEIL(VARATT_EXTERNAL_GET_EXTSIZE(*pointer), TOAST_MAX_CHUNK_SIZE);
}

bool ann_toast_pointer(Datum datum, varatt_external *pointer)
{
    if (!VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(datum)))
        return false;
    VARATT_EXTERNAL_GET_POINTER(*pointer, DatumGetPointer(datum));
    return true;
}

void ann_toast_prefetch(AnnToastReader *reader, const varatt_external *pointers, uint32 count)
{
    AnnToastPlace places[ANN_PEEK_GROUP];
    ItemPointerData tids[ANN_PEEK_GROUP];
    Buffer buffers[ANN_PEEK_GROUP];
    uint32 n_places = 0;
    uint32 n_tids = 0;

    while (n_places < count && serves(reader, &pointers[n_places])) {
        places[n_places].value_id = pointers[n_places].va_valueid;
        n_places++;
    }
    if (n_places == 0)
        return;
    ann_toast_index_search(reader->index, places, n_places);
    for (uint32 i = 0; i < n_places; i++) {
        reader->places[places[i].value_id % N_PLACES] = places[i];
        for (uint32 chunk = 0; chunk < Min(count_chunks(&pointers[i]), MAX_CHUNKS); chunk++) {
            if (n_tids == ANN_PEEK_GROUP) {
                ann_peek_tuples(reader->table, tids, n_tids, BLCKSZ, buffers);
                n_tids = 0;
            }
            tids[n_tids++] = ann_toast_index_peek(&places[i], chunk);
        }
    }
    /* cppcheck-suppress uninitvar ; an empty array is not read */
    ann_peek_tuples(reader->table, tids, n_tids, BLCKSZ, buffers);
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

/* Appends the chunk in the slot, unless it is another's, as at an address that has been reused. */
static bool take_chunk(AnnToastReader *reader, const varatt_external *pointer, uint32 sequence)
{
    slot_getallattrs(reader->slot);

    const Datum *values = reader->slot->tts_values;
    Pointer chunk = DatumGetPointer(values[CHUNK_DATA - 1]);
    size_t filled = VARSIZE(reader->value);

    if (reader->slot->tts_isnull[CHUNK_DATA - 1] ||
        DatumGetObjectId(values[CHUNK_ID - 1]) != pointer->va_valueid ||
        DatumGetUInt32(values[CHUNK_SEQ - 1]) != sequence || VARATT_IS_EXTERNAL(chunk) ||
        VARSIZE_ANY_EXHDR(chunk) > VARHDRSZ + VARATT_EXTERNAL_GET_EXTSIZE(*pointer) - filled)
        return false;
    memcpy((char *)reader->value + filled, VARDATA_ANY(chunk), VARSIZE_ANY_EXHDR(chunk));
    SET_VARSIZE(reader->value, filled + VARSIZE_ANY_EXHDR(chunk));
    return true;
}

static bool is_whole(const AnnToastReader *reader, const varatt_external *pointer)
{
    return VARSIZE(reader->value) == VARHDRSZ + VARATT_EXTERNAL_GET_EXTSIZE(*pointer);
}

/* Fails where the index's pages are not in shared buffers or have changed, among other things. */
static bool read_from_place(AnnToastReader *reader, const varatt_external *pointer)
{
    const AnnToastPlace *place = &reader->places[pointer->va_valueid % N_PLACES];
    uint32 n_chunks = count_chunks(pointer);
    ItemPointerData tids[MAX_CHUNKS];

    if (place->value_id != pointer->va_valueid)
        ann_toast_prefetch(reader, pointer, 1);
    if (n_chunks > MAX_CHUNKS || !ann_toast_index_read(reader->index, place, n_chunks, tids))
        return false;
    SET_VARSIZE(reader->value, VARHDRSZ);
    for (uint32 i = 0; i < n_chunks; i++)
        if (!table_index_fetch_tuple(reader->fetch, &tids[i], reader->snapshot, reader->slot,
                                     &(bool){false}, nullptr) ||
            !take_chunk(reader, pointer, i))
            return false;
    return is_whole(reader, pointer);
}

static bool read_by_scan(AnnToastReader *reader, const varatt_external *pointer)
{
    ScanKeyData key;

    if (!reader->scan)
        reader->scan = ann_index_scan_begin(reader->table, reader->index, reader->snapshot, 1, 0);
    ScanKeyInit(&key, CHUNK_ID, BTEqualStrategyNumber, F_OIDEQ,
                ObjectIdGetDatum(pointer->va_valueid));
    index_rescan(reader->scan, &key, 1, nullptr, 0);
    SET_VARSIZE(reader->value, VARHDRSZ);
    for (uint32 i = 0; !is_whole(reader, pointer); i++)
        if (!index_getnext_slot(reader->scan, ForwardScanDirection, reader->slot) ||
            !take_chunk(reader, pointer, i))
            return false;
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
    varatt_external pointer;

    if (!ann_toast_pointer(PointerGetDatum(stored), &pointer) || !serves(reader, &pointer))
        return READ_UNSUPPORTED;
    make_room(reader, VARHDRSZ + VARATT_EXTERNAL_GET_EXTSIZE(pointer));
    if (!read_from_place(reader, &pointer) && !read_by_scan(reader, &pointer))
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
    return is_missing ? nullptr : (const AnnVector *)reader->value;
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
    if (reader->scan)
        index_endscan(reader->scan);
    if (reader->table) {
        table_index_fetch_end(reader->fetch);
        ExecDropSingleTupleTableSlot(reader->slot);
        index_close(reader->index, AccessShareLock);
        table_close(reader->table, AccessShareLock);
    }
    if (reader->value)
        pfree(reader->value);
    pfree(reader);
}
