#include "postgres.h"

#include "port/pg_crc32c.h"
#if PG_VERSION_NUM >= 170000
#include "storage/read_stream.h"
#endif

#include "pg/store/page.h"

/* Catching up with a few inserts is not worth setting up a read stream. */
#define MIN_STREAMED_PAGES 32

StaticAssertDecl(sizeof(AnnPageTrailer) == 24, "stored layout");

void ann_report_damage(Relation index, const char *detail)
{
    ereport(ERROR, (errcode(ERRCODE_INDEX_CORRUPTED),
                    errmsg("index \"%s\" is damaged", RelationGetRelationName(index)),
                    errdetail_internal("%s", detail), errhint("REINDEX it.")));
    pg_unreachable();
}

/* PostgreSQL's own errors for a bad or missing page name only a file. */
static void advise_reindex(void *index)
{
    if (geterrcode() == ERRCODE_DATA_CORRUPTED)
        errhint("REINDEX index \"%s\".", RelationGetRelationName((Relation)index));
}

#if PG_VERSION_NUM >= 170000
static BlockNumber next_block(ReadStream *stream, void *context, void *unused)
{
    AnnPageRun *run = context;

    return run->next < run->end ? run->next++ : InvalidBlockNumber;
}
#endif

void ann_page_run_start(AnnPageRun *run, Relation index, BlockNumber first, BlockNumber n_pages,
                        BufferAccessStrategy strategy)
{
    *run = (AnnPageRun){index, strategy, first, first + n_pages, nullptr};
#if PG_VERSION_NUM >= 170000
    if (n_pages >= MIN_STREAMED_PAGES)
        run->stream = read_stream_begin_relation(READ_STREAM_SEQUENTIAL | READ_STREAM_FULL,
                                                 strategy, index, MAIN_FORKNUM, next_block, run, 0);
#endif
}

static Buffer pin_next(AnnPageRun *run)
{
#if PG_VERSION_NUM >= 170000
    if (run->stream)
        return read_stream_next_buffer(run->stream, nullptr);
#endif
    return ReadBufferExtended(run->index, MAIN_FORKNUM, run->next++, RBM_NORMAL, run->strategy);
}

static Buffer lock_next(AnnPageRun *run, int mode)
{
    ErrorContextCallback advice = {error_context_stack, advise_reindex, run->index};

    error_context_stack = &advice;

    Buffer buffer = pin_next(run);

    error_context_stack = advice.previous;
    LockBuffer(buffer, mode);
    return buffer;
}

Buffer ann_page_run_next(AnnPageRun *run)
{
    return lock_next(run, BUFFER_LOCK_SHARE);
}

void ann_page_run_end(AnnPageRun *run)
{
#if PG_VERSION_NUM >= 170000
    if (run->stream)
        read_stream_end(run->stream);
#endif
}

Buffer ann_page_lock(Relation index, BlockNumber block, int mode)
{
    return lock_next(&(AnnPageRun){.index = index, .next = block}, mode);
}

bool ann_page_holds(Page page, const AnnPageOwner *owner, size_t bytes)
{
    const PageHeaderData *header = (const PageHeaderData *)page;

    return header->pd_special == ANN_PAGE_END && header->pd_upper == ANN_PAGE_END &&
           header->pd_lower >= ANN_PAGE_START + bytes && header->pd_lower <= ANN_PAGE_END &&
           memcmp(&ann_page_trailer(page)->owner, owner, sizeof(*owner)) == 0;
}

uint32 ann_page_checksum(uint32 before, const void *data, size_t bytes)
{
    pg_crc32c state = ~before;

    COMP_CRC32C(state, data, bytes);
    return ~state;
}

void ann_page_check(Relation index, Buffer buffer)
{
    Page page = BufferGetPage(buffer);

    if (ann_page_checksum(0, page + ANN_PAGE_START, ann_page_bytes(page)) !=
        ann_page_trailer(page)->checksum)
        ann_report_damage(
            index, psprintf("Block %u has the wrong checksum.", BufferGetBlockNumber(buffer)));
}
