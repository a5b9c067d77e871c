#include "postgres.h"

#include "access/xloginsert.h"
#include "miscadmin.h"

#include "pg/column.h"
#include "pg/store/meta.h"
#include "protocol/segment.h"

#define META_MAGIC 0x4D4E4E41u

StaticAssertDecl(sizeof(AnnMetaHeader) == 40, "stored layout");
StaticAssertDecl(sizeof(AnnMetaPart) == 40, "stored layout");
StaticAssertDecl(sizeof(AnnExtent) == 12, "stored layout");
StaticAssertDecl(sizeof(AnnMeta) <= ANN_PAGE_PAYLOAD, "ann needs pages of at least 8 kB");

static const AnnPageOwner meta_owner = {.page_id = ANN_PAGE_ID};

uint64 ann_random_id(void)
{
    uint64 id;

    if (!pg_strong_random(&id, sizeof(id)))
        ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR), errmsg("could not make a random id")));
    return id;
}

static size_t stored_bytes(const AnnMetaHeader *header)
{
    return sizeof(*header) + header->n_parts * sizeof(AnnMetaPart) +
           header->n_extents * sizeof(AnnExtent);
}

/* Returns how many bytes that took. */
static size_t encode(char *contents, const AnnMeta *meta)
{
    size_t part_bytes = meta->header.n_parts * sizeof(AnnMetaPart);

    memcpy(contents, meta, sizeof(AnnMetaHeader) + part_bytes);
    memcpy(contents + sizeof(AnnMetaHeader) + part_bytes, meta->extents,
           meta->header.n_extents * sizeof(AnnExtent));
    return stored_bytes(&meta->header);
}

static AnnPageTrailer make_trailer(const char *contents, size_t bytes)
{
    return (AnnPageTrailer){.checksum = ann_page_checksum(0, contents, bytes), .owner = meta_owner};
}

static AnnMetaHeader decode_header(Relation index, Page page)
{
    AnnMetaHeader header = *(const AnnMetaHeader *)PageGetContents(page);

    if (header.magic != META_MAGIC)
        ann_report_damage(index, "Its first page is not a metapage.");
    if (header.format_version != ANN_FORMAT_VERSION)
        ereport(ERROR,
                (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                 errmsg("index \"%s\" has format %u, but this version of ann reads format %d",
                        RelationGetRelationName(index), header.format_version, ANN_FORMAT_VERSION),
                 errhint("Install the version of ann that wrote it, or REINDEX it.")));
    if (header.n_parts > ANN_MAX_PARTS || header.n_extents > ANN_MAX_EXTENTS ||
        header.dims > ANN_MAX_DIMS || header.version == 0 || header.metric < ANN_METRIC_L2 ||
        header.metric > ANN_LAST_METRIC ||
        !ann_page_holds(page, &meta_owner, stored_bytes(&header)))
        ann_report_damage(index, "Its metapage is inconsistent.");
    return header;
}

static void decode(Relation index, Buffer buffer, AnnMeta *meta)
{
    Page page = BufferGetPage(buffer);
    const char *arrays = PageGetContents(page) + sizeof(AnnMetaHeader);

    meta->header = decode_header(index, page);
    ann_page_check(index, buffer);

    size_t part_bytes = meta->header.n_parts * sizeof(AnnMetaPart);

    memcpy(meta->parts, arrays, part_bytes);
    memcpy(meta->extents, arrays + part_bytes, meta->header.n_extents * sizeof(AnnExtent));
    for (uint32 i = 0; i < meta->header.n_parts; i++)
        if (meta->parts[i].state < ANN_PART_PENDING || meta->parts[i].state > ANN_PART_OPEN)
            ann_report_damage(index, "Its metapage lists a part in no known state.");
    for (uint32 i = 0; i < meta->header.n_extents; i++) {
        const AnnExtent *extent = &meta->extents[i];

        if (extent->start == ANN_META_BLOCK || extent->part >= meta->header.n_parts ||
            extent->stream >= ANN_N_STREAMS ||
            (uint64)extent->start + extent->n_pages > MaxBlockNumber)
            ann_report_damage(index, "Its metapage lists impossible pages.");
    }
}

void ann_meta_create(Relation index, ForkNumber fork)
{
    AnnColumn column = ann_column(index);
    uint32 width = ann_column_declared_width(index);
    AnnMeta meta = {.header = {.magic = META_MAGIC,
                               .format_version = ANN_FORMAT_VERSION,
                               .uid = ann_random_id(),
                               .version = 1,
                               .metric = column.metric,
                               .width = width,
                               .dims = width > 0 ? ann_column_dims(&column, width) : 0}};
    Buffer buffer =
        ExtendBufferedRelTo(BMR_REL(index), fork, nullptr, 0, ANN_META_BLOCK + 1, RBM_NORMAL);
    Page page = BufferGetPage(buffer);

    LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
    START_CRIT_SECTION();
    PageInit(page, BLCKSZ, sizeof(AnnPageTrailer));

    size_t bytes = encode(page + ANN_PAGE_START, &meta);

    ((PageHeader)page)->pd_lower = ANN_PAGE_START + bytes;
    *(AnnPageTrailer *)(page + ANN_PAGE_END) = make_trailer(page + ANN_PAGE_START, bytes);
    MarkBufferDirty(buffer);
    if (fork == INIT_FORKNUM || RelationNeedsWAL(index))
        log_newpage_buffer(buffer, true);
    END_CRIT_SECTION();
    UnlockReleaseBuffer(buffer);
}

static Buffer lock_metapage(Relation index, int mode)
{
    return ann_page_lock(index, ANN_META_BLOCK, mode);
}

AnnMetaHeader ann_meta_read_header(Relation index)
{
    Buffer buffer = lock_metapage(index, BUFFER_LOCK_SHARE);
    AnnMetaHeader header = decode_header(index, BufferGetPage(buffer));

    UnlockReleaseBuffer(buffer);
    return header;
}

void ann_meta_read(Relation index, AnnMeta *meta)
{
    Buffer buffer = lock_metapage(index, BUFFER_LOCK_SHARE);

    decode(index, buffer, meta);
    UnlockReleaseBuffer(buffer);
}

Buffer ann_meta_lock(Relation index, AnnMeta *meta)
{
    Buffer buffer = lock_metapage(index, BUFFER_LOCK_EXCLUSIVE);

    decode(index, buffer, meta);
    return buffer;
}

void ann_meta_stage(AnnRecord *record, Buffer buffer, const AnnMeta *meta)
{
    char contents[sizeof(AnnMeta)];
    size_t bytes = encode(contents, meta);
    AnnPageTrailer trailer = make_trailer(contents, bytes);

    ann_record_add_page(record, buffer, false);
    ann_record_rewrite(record, ANN_PAGE_START, contents, bytes);
    ann_record_rewrite(record, ANN_PAGE_END, &trailer, sizeof(trailer));
    ann_record_set_end(record, ANN_PAGE_START + bytes);
}

void ann_meta_commit(Relation index, Buffer buffer, const AnnMeta *meta)
{
    AnnRecord record;

    ann_record_start(&record, index);
    ann_meta_stage(&record, buffer, meta);
    ann_record_commit(&record);
}

int ann_meta_find_part(const AnnMeta *meta, uint64 id)
{
    for (int i = 0; i < (int)meta->header.n_parts; i++)
        if (meta->parts[i].summary.id == id)
            return i;
    return -1;
}

int ann_meta_get_part(Relation index, const AnnMeta *meta, uint64 id)
{
    int part = ann_meta_find_part(meta, id);

    if (part < 0)
        elog(ERROR, "index \"%s\" lost a part while it was locked", RelationGetRelationName(index));
    return part;
}

int ann_meta_find_state(const AnnMeta *meta, AnnPartState state)
{
    for (int i = 0; i < (int)meta->header.n_parts; i++)
        if (meta->parts[i].state == state)
            return i;
    return -1;
}

int ann_meta_add_part(Relation index, AnnMeta *meta, AnnPartKind kind, AnnPartState state)
{
    /* Segments leave room for closed logs and an open one, so that inserts never fail here. */
    if (meta->header.n_parts + (kind == ANN_PART_LOG ? 0 : 4) >= ANN_MAX_PARTS)
        ereport(ERROR,
                (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                 errmsg("index \"%s\" needs too many segments", RelationGetRelationName(index)),
                 errhint("Raise ann.gpu_memory_limit or ann.host_memory_limit, so that each "
                         "segment holds more rows, or partition the table.")));
    meta->parts[meta->header.n_parts] =
        (AnnMetaPart){.summary = {.id = ann_random_id(), .kind = kind}, .state = state};
    return (int)meta->header.n_parts++;
}

void ann_meta_remove_part(AnnMeta *meta, int part)
{
    uint32 n_kept = 0;

    for (uint32 i = 0; i < meta->header.n_extents; i++) {
        AnnExtent extent = meta->extents[i];

        if (extent.part == part)
            continue;
        extent.part -= extent.part > part;
        meta->extents[n_kept++] = extent;
    }
    meta->header.n_extents = n_kept;
    meta->header.n_parts--;
    memmove(&meta->parts[part], &meta->parts[part + 1],
            (meta->header.n_parts - part) * sizeof(AnnMetaPart));
}

void ann_meta_require_width(Relation index, uint32 width)
{
    AnnColumn column = ann_column(index);
    uint32 dims = ann_column_dims(&column, width);
    uint32 expected = ann_meta_read_header(index).width;

    if (expected == 0) {
        AnnMeta meta;
        Buffer buffer = ann_meta_lock(index, &meta);

        if (meta.header.width == 0) {
            meta.header.width = width;
            meta.header.dims = dims;
        }
        expected = meta.header.width;
        ann_meta_commit(index, buffer, &meta);
    }
    if (width != expected)
        ereport(ERROR, (errcode(ERRCODE_DATA_EXCEPTION),
                        errmsg("expected %u dimensions, not %u", expected, width),
                        errdetail("All vectors in index \"%s\" must have the width of its first.",
                                  RelationGetRelationName(index))));
}

AnnIndexKey ann_meta_key(Relation index, const AnnMetaHeader *header)
{
    return (AnnIndexKey){header->uid, MyDatabaseId, index->rd_locator.relNumber};
}
