#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/varbit.h"
#include "varatt.h"

#include "pg/column.h"
#include "protocol/row.h"

/* By name, since pgvector's types have no fixed OIDs and may be in any schema. */
static bool describe(Oid family, Oid type, AnnColumn *column)
{
    HeapTuple tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));

    if (!HeapTupleIsValid(tuple))
        elog(ERROR, "cache lookup failed for type %u", type);

    const char *name = NameStr(((Form_pg_type)GETSTRUCT(tuple))->typname);
    int n_operators = 0;

    column->element_bits = type == BITOID                 ? 1
                           : strcmp(name, "halfvec") == 0 ? 16
                           : strcmp(name, "vector") == 0  ? 32
                                                          : 0;
    ReleaseSysCache(tuple);
    for (AnnMetric metric = ANN_METRIC_L2; metric <= ANN_LAST_METRIC; metric++) {
        if (OidIsValid(get_opfamily_member(family, type, type, (int16)metric))) {
            column->metric = metric;
            n_operators++;
        }
    }
    return n_operators == 1 && column->element_bits > 0 &&
           (column->element_bits == 1) == ann_metric_is_bitwise(column->metric);
}

AnnColumn ann_column(Relation index)
{
    AnnColumn column;

    if (index->rd_amcache)
        return *(AnnColumn *)index->rd_amcache;
    if (!describe(index->rd_opfamily[0], index->rd_opcintype[0], &column))
        ereport(ERROR, (errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
                        errmsg("the operator class of index \"%s\" is not one of ann's",
                               RelationGetRelationName(index))));
    index->rd_amcache = MemoryContextAlloc(index->rd_indexcxt, sizeof(column));
    *(AnnColumn *)index->rd_amcache = column;
    return column;
}

uint32 ann_column_declared_width(Relation index)
{
    Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(index), 0);

    /* A varbit's modifier is only its greatest length. */
    return attribute->atttypid == VARBITOID ? 0 : Max(attribute->atttypmod, 0);
}

uint32 ann_column_width(const AnnColumn *column, const AnnVector *vector)
{
    return column->element_bits == 1 ? VARBITLEN((const VarBit *)vector) : (uint16)vector->dims;
}

uint32 ann_column_dims(const AnnColumn *column, uint32 width)
{
    if (column->element_bits > 1)
        return width;
    if (width < 1 || width > ANN_MAX_BITS)
        ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                        errmsg("an indexed bit string must have 1 to %d bits, not %u", ANN_MAX_BITS,
                               width)));
    return ANN_DIV_CEIL(width, 32);
}

AnnRowClass ann_column_read(const AnnColumn *column, const AnnVector *vector, float *row)
{
    StaticAssertStmt(offsetof(AnnVector, elements) == offsetof(VarBit, bit_dat), "same header");

    uint32 width = ann_column_width(column, vector);
    uint32 dims = ann_column_dims(column, width);
    size_t bytes = ANN_DIV_CEIL((size_t)width * column->element_bits, BITS_PER_BYTE);

    if (dims < 1 || dims > ANN_MAX_DIMS || VARSIZE(vector) != offsetof(AnnVector, elements) + bytes)
        ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("malformed vector")));
    row[dims - 1] = 0;
    if (column->element_bits == 16)
        ann_row_from_halves(row, (const uint16 *)vector->elements, dims);
    else
        memcpy(row, vector->elements, bytes);
    return ann_row_prepare(column->metric, row, dims);
}

Oid ann_column_operator(Relation index)
{
    Oid type = index->rd_opcintype[0];

    return get_opfamily_member(index->rd_opfamily[0], type, type, (int16)ann_column(index).metric);
}

bool ann_opclass_validate(Oid opclass)
{
    AnnColumn column;

    return describe(get_opclass_family(opclass), get_opclass_input_type(opclass), &column);
}
