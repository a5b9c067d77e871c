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

#endif
