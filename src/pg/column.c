#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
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
    bool is_float = strcmp(name, "vector") == 0;
    int n_operators = 0;

    column->is_half = strcmp(name, "halfvec") == 0;
    ReleaseSysCache(tuple);
    for (AnnMetric metric = ANN_METRIC_L2; metric <= ANN_METRIC_COSINE; metric++) {
        if (OidIsValid(get_opfamily_member(family, type, type, (int16)metric))) {
            column->metric = metric;
            n_operators++;
        }
    }
    return n_operators == 1 && (is_float || column->is_half);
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

AnnRowClass ann_column_read(const AnnColumn *column, const AnnVector *vector, float *row)
{
    size_t element_bytes = column->is_half ? sizeof(uint16) : sizeof(float);

    if (vector->dims < 1 || vector->dims > ANN_MAX_DIMS ||
        VARSIZE(vector) != offsetof(AnnVector, elements) + vector->dims * element_bytes)
        ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED), errmsg("malformed vector")));
    if (column->is_half)
        ann_row_from_halves(row, (const uint16 *)vector->elements, vector->dims);
    else
        memcpy(row, vector->elements, vector->dims * element_bytes);
    return ann_row_prepare(column->metric, row, vector->dims);
}

bool ann_opclass_validate(Oid opclass)
{
    AnnColumn column;

    return describe(get_opclass_family(opclass), get_opclass_input_type(opclass), &column);
}
