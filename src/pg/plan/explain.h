/* What EXPLAIN ANALYZE shows of ann's scans. */
#ifndef ANN_EXPLAIN_H
#define ANN_EXPLAIN_H

#include "commands/explain.h"
#if PG_VERSION_NUM >= 180000
#include "commands/explain_format.h"
#include "commands/explain_state.h"
#endif

/* Sums over the guides. */
void ann_explain_scans(const List *guides, ExplainState *output);

#endif
