#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"

#include "pg/handler.h"
#include "pg/target.h"

bool ann_target_is_allowed(Oid table, AnnRight right)
{
    if (object_ownercheck(RelationRelationId, table, GetUserId()))
        return true;
    if (right == ANN_RIGHT_READ)
        return pg_class_aclcheck(table, GetUserId(), ACL_SELECT) == ACLCHECK_OK &&
               check_enable_rls(table, InvalidOid, true) != RLS_ENABLED;
#if PG_VERSION_NUM >= 170000
    return pg_class_aclcheck(table, GetUserId(), ACL_MAINTAIN) == ACLCHECK_OK;
#else
    return false;
#endif
}

static void report_wrong_relation(Oid relation)
{
    const char *name = get_rel_name(relation);

    if (!name)
        ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
                        errmsg("relation with OID %u does not exist", relation)));
    ereport(ERROR,
            (errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not an ann index", name),
             get_rel_relkind(relation) == RELKIND_PARTITIONED_INDEX
                 ? errhint("Name the index of each partition; pg_partition_tree() lists them.")
                 : 0));
}

AnnTarget ann_target_open(Oid index, AnnRight right, LOCKMODE lock)
{
    Oid table =
        get_rel_relkind(index) == RELKIND_INDEX ? IndexGetRelation(index, true) : InvalidOid;
    AnnTarget target;

    if (!OidIsValid(table))
        report_wrong_relation(index);
    /* Before locking, so that nobody can hold up a table that is not theirs. */
    if (!ann_target_is_allowed(table, right))
        aclcheck_error(right == ANN_RIGHT_READ ? ACLCHECK_NO_PRIV : ACLCHECK_NOT_OWNER,
                       OBJECT_INDEX, get_rel_name(index));
    target.table = table_open(table, lock);
    target.index = index_open(index, lock);
    if (!ann_is_index(target.index) || target.index->rd_index->indrelid != table)
        report_wrong_relation(index);
    if (!ann_target_is_readable(target.index))
        ereport(ERROR,
                (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                 errmsg("index \"%s\" cannot be used here", RelationGetRelationName(target.index)),
                 errdetail("It is not valid, belongs to another session, or is unlogged and this "
                           "is a standby.")));
    return target;
}

bool ann_target_is_readable(Relation index)
{
    return index->rd_index->indisvalid && !RELATION_IS_OTHER_TEMP(index) &&
           (RelationIsPermanent(index) || !RecoveryInProgress());
}

void ann_target_close(AnnTarget target)
{
    index_close(target.index, NoLock);
    table_close(target.table, NoLock);
}
