#include "postgres.h"

#include "access/xloginsert.h"
#include "miscadmin.h"

#include "pg/store/page.h"
#include "pg/store/record.h"

/* Unchanged bytes up to this many cost less to log than a fragment's header. */
#define MAX_GAP_BYTES 4

/* A delta is a row of these, each followed by its bytes: what generic_redo() replays. */
typedef struct Fragment {
    OffsetNumber offset;
    OffsetNumber bytes;
} Fragment;

#if PG_VERSION_NUM >= 190000
#error "check that generic_redo() still reads this format"
#endif

void ann_record_start(AnnRecord *record, Relation index)
{
    record->index = index;
    record->n_pages = 0;
}

void ann_record_add_page(AnnRecord *record, Buffer buffer, bool is_new)
{
    AnnRecordPage *page = &record->pages[record->n_pages++];

    Assert(record->n_pages <= MAX_GENERIC_XLOG_PAGES);
    page->buffer = buffer;
    page->is_new = is_new;
    page->delta_bytes = 0;
}

void ann_record_write(AnnRecord *record, size_t offset, const void *data, size_t bytes)
{
    AnnRecordPage *page = &record->pages[record->n_pages - 1];
    Fragment fragment = {offset, bytes};

    if (offset + bytes > BLCKSZ ||
        page->delta_bytes + sizeof(fragment) + bytes > sizeof(page->delta))
        elog(ERROR, "a change does not fit its page");
    memcpy(page->delta + page->delta_bytes, &fragment, sizeof(fragment));
    memcpy(page->delta + page->delta_bytes + sizeof(fragment), data, bytes);
    page->delta_bytes += sizeof(fragment) + bytes;
}

void ann_record_rewrite(AnnRecord *record, size_t offset, const void *data, size_t bytes)
{
    const char *old = BufferGetPage(record->pages[record->n_pages - 1].buffer) + offset;
    const char *new = data;
    size_t start = 0;
    size_t end = 0;

    for (size_t at = 0; at < bytes; at += sizeof(uint32)) {
        if (memcmp(old + at, new + at, sizeof(uint32)) == 0)
            continue;
        if (at > end + MAX_GAP_BYTES) {
            if (end > start)
                ann_record_write(record, offset + start, new + start, end - start);
            start = at;
        }
        end = at + sizeof(uint32);
    }
    if (end > start)
        ann_record_write(record, offset + start, new + start, end - start);
}

void ann_record_set_end(AnnRecord *record, size_t offset)
{
    LocationIndex lower = offset;

    ann_record_write(record, offsetof(PageHeaderData, pd_lower), &lower, sizeof(lower));
}

static void apply(const AnnRecordPage *change)
{
    Page page = BufferGetPage(change->buffer);
    const PageHeaderData *header = (const PageHeaderData *)page;
    Fragment fragment;

    if (change->is_new)
        PageInit(page, BLCKSZ, sizeof(AnnPageTrailer));

    size_t old_end = header->pd_lower;

    for (size_t at = 0; at < change->delta_bytes; at += sizeof(fragment) + fragment.bytes) {
        memcpy(&fragment, change->delta + at, sizeof(fragment));
        memcpy(page + fragment.offset, change->delta + at + sizeof(fragment), fragment.bytes);
    }
    /* Replay zeroes the space after the contents, and later deltas must fit both copies. */
    if (header->pd_lower < old_end)
        memset(page + header->pd_lower, 0, old_end - header->pd_lower);
    MarkBufferDirty(change->buffer);
}

static void log_changes(AnnRecord *record)
{
    XLogBeginInsert();
    for (int i = 0; i < record->n_pages; i++) {
        AnnRecordPage *page = &record->pages[i];

        XLogRegisterBuffer(i, page->buffer,
                           REGBUF_STANDARD | (page->is_new ? REGBUF_FORCE_IMAGE : 0));
        if (!page->is_new && page->delta_bytes > 0)
            XLogRegisterBufData(i, page->delta, page->delta_bytes);
    }

    XLogRecPtr position = XLogInsert(RM_GENERIC_ID, 0);

    for (int i = 0; i < record->n_pages; i++)
        PageSetLSN(BufferGetPage(record->pages[i].buffer), position);
}

void ann_record_commit(AnnRecord *record)
{
    START_CRIT_SECTION();
    for (int i = 0; i < record->n_pages; i++)
        apply(&record->pages[i]);
    if (RelationNeedsWAL(record->index))
        log_changes(record);
    END_CRIT_SECTION();
    /* The metapage goes last, or the next writer would take it only to wait for the others. */
    for (int i = 0; i < record->n_pages; i++)
        UnlockReleaseBuffer(record->pages[i].buffer);
}
