/* What all of an index's pages have in common. */
#ifndef ANN_PAGE_H
#define ANN_PAGE_H

#include "storage/bufmgr.h"
#include "utils/rel.h"

#define ANN_PAGE_ID 0xFF8A

typedef struct AnnPageOwner {
    uint64 part_id;  /* 0 on the metapage */
    uint32 position; /* in the stream, in pages */
    uint16 stream;
    uint16 page_id; /* tells page inspection tools that this is ann's */
} AnnPageOwner;

typedef struct AnnPageTrailer {
    /*
     * CRC-32C of the contents. A b-tree's damage shows in its order, but a wrong vector or address
     * looks like any other, and data checksums may be off.
     */
    uint32 checksum;
    uint32 unused;
    AnnPageOwner owner;
} AnnPageTrailer;

#define ANN_PAGE_START MAXALIGN(SizeOfPageHeaderData)
#define ANN_PAGE_END (BLCKSZ - sizeof(AnnPageTrailer))
#define ANN_PAGE_PAYLOAD (ANN_PAGE_END - ANN_PAGE_START)

/* Reads consecutive blocks, in large and early requests where PostgreSQL can. */
typedef struct AnnPageRun {
    Relation index;
    BufferAccessStrategy strategy;
    BlockNumber next; /* that has not been asked for */
    BlockNumber end;
    struct ReadStream *stream; /* NULL to read one by one */
} AnnPageRun;

/* strategy may be NULL. */
void ann_page_run_start(AnnPageRun *run, Relation index, BlockNumber first, BlockNumber n_pages,
                        BufferAccessStrategy strategy);
/* Gives the page pinned and share-locked. */
Buffer ann_page_run_next(AnnPageRun *run);
void ann_page_run_end(AnnPageRun *run);

/* Pins and locks. */
Buffer ann_page_lock(Relation index, BlockNumber block, int mode);
/* Whether the page is this owner's, and has at least so many bytes of contents. */
bool ann_page_holds(Page page, const AnnPageOwner *owner, size_t bytes);
/* For a page that ann_page_holds() has accepted. */
void ann_page_check(Relation index, Buffer buffer);
/* Continues the checksum of what comes before, which is 0 for nothing. */
uint32 ann_page_checksum(uint32 before, const void *data, size_t bytes);

[[noreturn]] void ann_report_damage(Relation index, const char *detail);

static inline size_t ann_page_bytes(Page page)
{
    return ((const PageHeaderData *)page)->pd_lower - ANN_PAGE_START;
}

static inline const AnnPageTrailer *ann_page_trailer(Page page)
{
    return (const AnnPageTrailer *)(page + ANN_PAGE_END);
}

#endif
