/* What an index's operator class says about its column, and how that column's values are read. */
#ifndef ANN_COLUMN_H
#define ANN_COLUMN_H

#include "utils/rel.h"

#include "protocol/types.h"

typedef struct AnnColumn {
    AnnMetric metric; /* the strategy number of the class's operator */
    uint32 element_bits;
} AnnColumn;

/* The layout of pgvector's vector and halfvec. Under a bitwise metric it is really a VarBit. */
typedef struct AnnVector {
    int32 vl_len_;
    int16 dims;
    int16 unused;
    char elements[FLEXIBLE_ARRAY_MEMBER];
} AnnVector;

AnnColumn ann_column(Relation index);
Oid ann_column_operator(Relation index);
/* A width counts the SQL value's elements or bits. This one is 0 if the column does not fix it. */
uint32 ann_column_declared_width(Relation index);
uint32 ann_column_width(const AnnColumn *column, const AnnVector *vector);
/* How many floats a row of this width has. Raises an error for a width that cannot be indexed. */
uint32 ann_column_dims(const AnnColumn *column, uint32 width);
/* Writes those floats to row, as the engine wants them. */
AnnRowClass ann_column_read(const AnnColumn *column, const AnnVector *vector, float *row);
bool ann_opclass_validate(Oid opclass);

#endif
