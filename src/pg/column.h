/* What an index's operator class says about its column, and how that column's values are read. */
#ifndef ANN_COLUMN_H
#define ANN_COLUMN_H

#include "utils/rel.h"

#include "protocol/types.h"

typedef struct AnnColumn {
    AnnMetric metric; /* the strategy number of the class's operator */
    bool is_half;
} AnnColumn;

/* The layout of pgvector's vector and halfvec. */
typedef struct AnnVector {
    int32 vl_len_;
    int16 dims;
    int16 unused;
    char elements[FLEXIBLE_ARRAY_MEMBER];
} AnnVector;

AnnColumn ann_column(Relation index);
/* Writes the vector's dims floats to row, as the engine wants them. */
AnnRowClass ann_column_read(const AnnColumn *column, const AnnVector *vector, float *row);
bool ann_opclass_validate(Oid opclass);

#endif
