/*
 * One atomic change to a few pages, logged as a generic WAL record. GenericXLogFinish() would find
 * the change by copying each page and comparing it byte by byte, all under the lock that inserts
 * queue for. Our callers know what they wrote, so they say it.
 */
#ifndef ANN_RECORD_H
#define ANN_RECORD_H

#include "access/generic_xlog.h"
#include "storage/bufmgr.h"

typedef struct AnnRecordPage {
    Buffer buffer;
    bool is_new;
    size_t delta_bytes;
    char delta[BLCKSZ + 64];
} AnnRecordPage;

typedef struct AnnRecord {
    Relation index;
    int n_pages;
    AnnRecordPage pages[MAX_GENERIC_XLOG_PAGES];
} AnnRecord;

void ann_record_start(AnnRecord *record, Relation index);
/*
 * Later writes go to this exclusively locked page. A new one starts empty, with room for an
 * AnnPageTrailer.
 */
void ann_record_add_page(AnnRecord *record, Buffer buffer, bool is_new);
void ann_record_write(AnnRecord *record, size_t offset, const void *data, size_t bytes);
/* Logs only the words that differ. The sizes are multiples of four. */
void ann_record_rewrite(AnnRecord *record, size_t offset, const void *data, size_t bytes);
/* Sets where the page's contents end. */
void ann_record_set_end(AnnRecord *record, size_t offset);
/* No page changes until this, which also releases the buffers. */
void ann_record_commit(AnnRecord *record);

#endif
