#include "postgres.h"

#include "port/pg_crc32c.h"

#include "pg/store/page.h"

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

Buffer ann_page_lock(Relation index, BlockNumber block, int mode, BufferAccessStrategy strategy)
{
    ErrorContextCallback advice = {error_context_stack, advise_reindex, index};

    error_context_stack = &advice;

    Buffer buffer = ReadBufferExtended(index, MAIN_FORKNUM, block, RBM_NORMAL, strategy);

    error_context_stack = advice.previous;
    LockBuffer(buffer, mode);
    return buffer;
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
