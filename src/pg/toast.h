/*
 * Reads many vectors that may be TOASTed. PostgreSQL's own detoasting opens the TOAST table and its
 * index for each value, which costs more than the reading; this keeps them open.
 */
#ifndef ANN_TOAST_H
#define ANN_TOAST_H

#include "pg/column.h"

typedef struct AnnToastReader AnnToastReader;

AnnToastReader *ann_toast_open(void);
/*
 * The result lasts until the next call, and may point into the datum. A dead row's chunks can be
 * removed at any time, which with missing_ok gives NULL.
 */
const AnnVector *ann_toast_read(AnnToastReader *reader, Datum datum, bool missing_ok);
/* Whether a TOASTed value of any type still has all its chunks. */
bool ann_toast_is_intact(AnnToastReader *reader, Datum datum);
void ann_toast_close(AnnToastReader *reader);

#endif
