/* Narrows one search of a part to the rows at given heap addresses. */
#ifndef ANN_MASK_H
#define ANN_MASK_H

#include "engine/part.h"
#include "engine/support/scope.h"

/*
 * An address with offset 0 stands for its whole block. The mask lasts as long as the scope. Any
 * number of threads may mask a part at once, as they may search it.
 */
AnnMask ann_part_mask(AnnScope *scope, AnnPart *part, const AnnTid *shown, size_t n_shown);
/*
 * Changes the effort for one query so that the row at this address is neither found nor walked
 * through. A row is a fair query for measuring recall only then.
 */
void ann_part_leave_out(AnnScope *scope, AnnPart *part, AnnTid tid, AnnEffort *effort);

#endif
