#include "postgres.h"

#include "utils/memutils.h"

#include "pg/interrupts.h"
#include "pg/store/stream.h"

/* Longer streams are read through a ring of buffers, so that they do not displace the table. */
#define MAX_CACHED_BYTES ((uint64)16 << 20)

/* The share of a transfer that falls on one page. */
typedef struct Piece {
    AnnPageOwner owner;
    BlockNumber block;
    BlockNumber n_adjacent; /* this page and those that follow it in its extent */
    size_t start;
    size_t bytes;
} Piece;

static Piece find_piece(Relation index, const AnnMeta *meta, int part, AnnStream stream,
                        uint64 offset, size_t bytes_left)
{
    uint64 position = offset / ANN_PAGE_PAYLOAD;
    size_t start = offset % ANN_PAGE_PAYLOAD;
    AnnExtent rest = ann_space_locate(index, meta, part, stream, position);

    return (Piece){{meta->parts[part].summary.id, position, stream, ANN_PAGE_ID},
                   rest.start,
                   rest.n_pages,
                   start,
                   Min(bytes_left, ANN_PAGE_PAYLOAD - start)};
}

static BufferAccessStrategy choose_strategy(uint64 stream_bytes)
{
    static BufferAccessStrategy ring;

    if (stream_bytes <= MAX_CACHED_BYTES)
        return nullptr;
    if (!ring) {
        MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

        ring = GetAccessStrategy(BAS_BULKREAD);
        MemoryContextSwitchTo(caller);
    }
    return ring;
}

static void report_wrong_page(Relation index, BlockNumber block)
{
    ann_report_damage(index, psprintf("Block %u does not hold what the metapage says.", block));
}

/* Pages only move toward the start of the file, so one that has left cannot be back. */
static void require_gone(Relation index, const Piece *piece)
{
    AnnMeta now;

    ann_meta_read(index, &now);

    int part = ann_meta_find_part(&now, piece->owner.part_id);

    if (part >= 0 &&
        ann_space_locate(index, &now, part, piece->owner.stream, piece->owner.position).start ==
            piece->block)
        report_wrong_page(index, piece->block);
}

static bool read_piece(AnnPageRun *run, const Piece *piece, char *data)
{
    Buffer buffer = ann_page_run_next(run);
    Page page = BufferGetPage(buffer);
    bool is_there = ann_page_holds(page, &piece->owner, piece->start + piece->bytes);

    if (is_there) {
        ann_page_check(run->index, buffer);
        memcpy(data, page + ANN_PAGE_START + piece->start, piece->bytes);
    }
    UnlockReleaseBuffer(buffer);
    if (!is_there)
        require_gone(run->index, piece);
    return is_there;
}

bool ann_stream_read(Relation index, const AnnMeta *meta, int part, AnnStream stream, uint64 offset,
                     void *data, size_t bytes)
{
    BufferAccessStrategy strategy = choose_strategy(meta->parts[part].summary.bytes[stream]);
    bool is_whole = true;

    for (size_t done = 0; done < bytes && is_whole;) {
        Piece piece = find_piece(index, meta, part, stream, offset + done, bytes - done);
        BlockNumber n_pages =
            Min(piece.n_adjacent, ANN_DIV_CEIL(piece.start + bytes - done, ANN_PAGE_PAYLOAD));
        AnnPageRun run;

        ann_page_run_start(&run, index, piece.block, n_pages, strategy);
        for (; n_pages > 0 && is_whole; n_pages--) {
            ann_check_for_interrupts();
            piece = find_piece(index, meta, part, stream, offset + done, bytes - done);
            is_whole = read_piece(&run, &piece, (char *)data + done);
            done += piece.bytes;
        }
        ann_page_run_end(&run);
    }
    return is_whole;
}

/* Adds the piece's page to the record, and returns the checksum of what the piece follows. */
static uint32 add_page(AnnRecord *record, const Piece *piece)
{
    Relation index = record->index;

    if (piece->start == 0) {
        ann_record_add_page(
            record,
            ReadBufferExtended(index, MAIN_FORKNUM, piece->block, RBM_ZERO_AND_LOCK, nullptr),
            true);
        return 0;
    }

    Buffer buffer = ann_page_lock(index, piece->block, BUFFER_LOCK_EXCLUSIVE);
    Page page = BufferGetPage(buffer);

    if (!ann_page_holds(page, &piece->owner, piece->start))
        report_wrong_page(index, piece->block);
    ann_record_add_page(record, buffer, false);
    if (ann_page_bytes(page) == piece->start)
        return ann_page_trailer(page)->checksum;
    /* An append that never reached the metapage has left bytes here. */
    ann_page_check(index, buffer);
    return ann_page_checksum(0, page + ANN_PAGE_START, piece->start);
}

static void stage_piece(AnnRecord *record, const Piece *piece, const char *data)
{
    AnnPageTrailer trailer = {.checksum =
                                  ann_page_checksum(add_page(record, piece), data, piece->bytes),
                              .owner = piece->owner};

    ann_record_write(record, ANN_PAGE_START + piece->start, data, piece->bytes);
    ann_record_write(record, ANN_PAGE_END, &trailer,
                     piece->start == 0 ? sizeof(trailer) : sizeof(trailer.checksum));
    ann_record_set_end(record, ANN_PAGE_START + piece->start + piece->bytes);
}

void ann_stream_append(Relation index, Buffer meta_buffer, AnnMeta *meta, int part,
                       AnnStream stream, const void *data, size_t bytes)
{
    uint64 offset = meta->parts[part].summary.bytes[stream];
    AnnRecord record;

    ann_space_reserve(index, meta, part, stream, ANN_DIV_CEIL(offset + bytes, ANN_PAGE_PAYLOAD),
                      true);
    meta->parts[part].summary.bytes[stream] += bytes;
    meta->header.version++;
    ann_record_start(&record, index);
    for (size_t done = 0; done < bytes;) {
        Piece piece = find_piece(index, meta, part, stream, offset + done, bytes - done);

        if (record.n_pages == MAX_GENERIC_XLOG_PAGES - 1) {
            ann_record_commit(&record);
            ann_record_start(&record, index);
        }
        if (piece.start == 0)
            ann_space_extend_file(index, piece.block + 1);
        stage_piece(&record, &piece, (const char *)data + done);
        done += piece.bytes;
    }
    ann_meta_stage(&record, meta_buffer, meta);
    ann_record_commit(&record);
}

void ann_stream_fill(Relation index, const AnnMeta *meta, int part, AnnStream stream, uint64 offset,
                     const void *data, size_t bytes)
{
    AnnRecord record;

    for (size_t done = 0; done < bytes;) {
        ann_check_for_interrupts();
        ann_record_start(&record, index);
        while (done < bytes && record.n_pages < MAX_GENERIC_XLOG_PAGES) {
            Piece piece = find_piece(index, meta, part, stream, offset + done, bytes - done);

            stage_piece(&record, &piece, (const char *)data + done);
            done += piece.bytes;
        }
        ann_record_commit(&record);
    }
}

void ann_stream_copy(Relation index, const AnnMeta *meta, const AnnMove *move)
{
    uint64 length = meta->parts[move->part].summary.bytes[move->stream];
    char contents[ANN_PAGE_PAYLOAD];
    AnnRecord record;

    for (BlockNumber i = 0; i < move->n_pages; i++) {
        uint64 offset = (move->position + i) * ANN_PAGE_PAYLOAD;
        Piece piece = find_piece(index, meta, move->part, move->stream, offset, length - offset);

        if (!ann_stream_read(index, meta, move->part, move->stream, offset, contents, piece.bytes))
            report_wrong_page(index, piece.block);
        piece.block = move->to + i;
        ann_record_start(&record, index);
        stage_piece(&record, &piece, contents);
        ann_record_commit(&record);
    }
}
