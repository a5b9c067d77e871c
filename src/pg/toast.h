/*
 * Reads many vectors that may be TOASTed. PostgreSQL's own detoasting opens the TOAST table and its
 * index for each value, which costs more than the reading; this keeps them open.
 */
#ifndef ANN_TOAST_H
#define ANN_TOAST_H

#include "varatt.h"

#include "pg/column.h"

typedef struct AnnToastReader AnnToastReader;

AnnToastReader *ann_toast_open(void);
/* Whether the datum is stored in a TOAST table, and if so where. */
bool ann_toast_pointer(Datum datum, varatt_external *pointer);
/* Brings up to ANN_PEEK_GROUP values that are about to be read into the processor's cache. */
void ann_toast_prefetch(AnnToastReader *reader, const varatt_external *pointers, uint32 count);
/*
 * The result lasts until the next call, and may point into the datum. A dead row's chunks can be
 * removed at any time, which with missing_ok gives NULL.
 */
const AnnVector *ann_toast_read(AnnToastReader *reader, Datum datum, bool missing_ok);
/* Whether a TOASTed value of any type still has all its chunks. */
bool ann_toast_is_intact(AnnToastReader *reader, Datum datum);
void ann_toast_close(AnnToastReader *reader);

#endif
