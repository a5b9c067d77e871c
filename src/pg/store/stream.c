#include "postgres.h"

#include "access/xloginsert.h"
#include "miscadmin.h"

#include "pg/interrupts.h"
#include "pg/store/space.h"
#include "pg/store/stream.h"

#define PAGE_ID 0xFF8A
#define PAYLOAD_START MAXALIGN(SizeOfPageHeaderData)

StaticAssertDecl(sizeof(AnnPageOwner) == 16, "stored layout");

/* The share of a transfer that falls on one page. */
typedef struct Piece {
    AnnPageOwner owner;
    BlockNumber block;
    size_t start;
    size_t bytes;
} Piece;

static Piece find_piece(Relation index, const AnnMeta *meta, int part, AnnStream stream,
                        uint64 offset, size_t bytes_left)
{
    uint64 position = offset / ANN_PAGE_PAYLOAD;
    size_t start = offset % ANN_PAGE_PAYLOAD;

    return (Piece){{meta->parts[part].summary.id, position, stream, PAGE_ID},
                   ann_space_locate(index, meta, part, stream, position),
                   start,
                   Min(bytes_left, ANN_PAGE_PAYLOAD - start)};
}

static bool holds(Page page, const AnnPageOwner *owner, size_t payload_bytes)
{
    const PageHeaderData *header = (const PageHeaderData *)page;

    return header->pd_special == BLCKSZ - sizeof(*owner) &&
           memcmp(page + header->pd_special, owner, sizeof(*owner)) == 0 &&
           header->pd_lower >= PAYLOAD_START + payload_bytes;
}

static void put_piece(Page page, const Piece *piece, const char *data)
{
    if (piece->start == 0) {
        PageInit(page, BLCKSZ, sizeof(AnnPageOwner));
        memcpy(PageGetSpecialPointer(page), &piece->owner, sizeof(AnnPageOwner));
    }
    memcpy(page + PAYLOAD_START + piece->start, data, piece->bytes);
    ((PageHeader)page)->pd_lower = PAYLOAD_START + piece->start + piece->bytes;
}

static void report_wrong_page(Relation index, BlockNumber block)
{
    ann_report_damage(index, psprintf("Block %u does not hold what the metapage says.", block));
}

static void require_removed(Relation index, const Piece *piece)
{
    AnnMeta now;

    ann_meta_read(index, &now);
    if (ann_meta_find_part(&now, piece->owner.part_id) >= 0)
        report_wrong_page(index, piece->block);
}

bool ann_stream_read(Relation index, const AnnMeta *meta, int part, AnnStream stream, uint64 offset,
                     void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        ann_check_for_interrupts();

        Piece piece = find_piece(index, meta, part, stream, offset + done, bytes - done);
        Buffer buffer = ReadBuffer(index, piece.block);
        Page page = BufferGetPage(buffer);

        LockBuffer(buffer, BUFFER_LOCK_SHARE);

        bool is_ours = holds(page, &piece.owner, piece.start + piece.bytes);

        if (is_ours)
            memcpy((char *)data + done, page + PAYLOAD_START + piece.start, piece.bytes);
        UnlockReleaseBuffer(buffer);
        if (!is_ours) {
            require_removed(index, &piece);
            return false;
        }
        done += piece.bytes;
    }
    return true;
}

static Buffer lock_for_writing(Relation index, const Piece *piece)
{
    Buffer buffer;

    if (piece->start == 0)
        return ReadBufferExtended(index, MAIN_FORKNUM, piece->block, RBM_ZERO_AND_LOCK, NULL);
    buffer = ReadBuffer(index, piece->block);
    LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
    if (!holds(BufferGetPage(buffer), &piece->owner, piece->start))
        report_wrong_page(index, piece->block);
    return buffer;
}

void ann_stream_append(Relation index, Buffer meta_buffer, AnnMeta *meta, int part,
                       AnnStream stream, const void *data, size_t bytes)
{
    uint64 offset = meta->parts[part].summary.bytes[stream];
    size_t done = 0;

    ann_space_reserve(index, meta, part, stream, ANN_DIV_CEIL(offset + bytes, ANN_PAGE_PAYLOAD),
                      true);
    meta->parts[part].summary.bytes[stream] += bytes;
    meta->header.version++;
    while (done < bytes) {
        GenericXLogState *record = GenericXLogStart(index);
        Buffer buffers[MAX_GENERIC_XLOG_PAGES - 1];
        int n_buffers = 0;

        for (; done < bytes && n_buffers < (int)lengthof(buffers); n_buffers++) {
            Piece piece = find_piece(index, meta, part, stream, offset + done, bytes - done);

            if (piece.start == 0)
                ann_space_extend_file(index, piece.block + 1);
            buffers[n_buffers] = lock_for_writing(index, &piece);
            put_piece(GenericXLogRegisterBuffer(record, buffers[n_buffers],
                                                piece.start == 0 ? GENERIC_XLOG_FULL_IMAGE : 0),
                      &piece, (const char *)data + done);
            done += piece.bytes;
        }
        if (done == bytes)
            ann_meta_stage(record, meta_buffer, meta);
        GenericXLogFinish(record);
        while (n_buffers > 0)
            UnlockReleaseBuffer(buffers[--n_buffers]);
    }
    UnlockReleaseBuffer(meta_buffer);
}

void ann_stream_fill(Relation index, const AnnMeta *meta, int part, AnnStream stream, uint64 offset,
                     const void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        ann_check_for_interrupts();

        Piece piece = find_piece(index, meta, part, stream, offset + done, bytes - done);
        Buffer buffer = lock_for_writing(index, &piece);

        START_CRIT_SECTION();
        put_piece(BufferGetPage(buffer), &piece, (const char *)data + done);
        MarkBufferDirty(buffer);
        if (RelationNeedsWAL(index))
            log_newpage_buffer(buffer, true);
        END_CRIT_SECTION();
        UnlockReleaseBuffer(buffer);
        done += piece.bytes;
    }
}
