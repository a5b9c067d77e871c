#include "postgres.h"

#include "access/stratnum.h"
#include "optimizer/appendinfo.h"
#include "optimizer/cost.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "utils/lsyscache.h"

#include "pg/plan/monotone.h"
#include "pg/plan/shapes.h"

/* Every distance is symmetric. */
static OpExpr *match_distance(IndexOptInfo *index, OpExpr *call)
{
    if (!call || !OidIsValid(get_op_opfamily_sortfamily(call->opno, index->opfamily[0])))
        return NULL;
    if (match_index_to_operand(linitial(call->args), 0, index))
        return call;
    if (!match_index_to_operand(lsecond(call->args), 0, index))
        return NULL;
    call = copyObject(call);
    call->args = list_make2(lsecond(call->args), linitial(call->args));
    return call;
}

static bool is_descending(const PathKey *key)
{
#if PG_VERSION_NUM >= 180000
    return key->pk_cmptype == COMPARE_GT;
#else
    return key->pk_strategy == BTGreaterStrategyNumber;
#endif
}

/* A partition's own form of the key is kept differently from one version to the next. */
static Expr *sort_expression(PlannerInfo *root, RelOptInfo *rel, const PathKey *key)
{
    RelOptInfo *parent = rel->top_parent ? rel->top_parent : rel;
    ListCell *cell;

    foreach (cell, key->pk_eclass->ec_members) {
        const EquivalenceMember *member = lfirst(cell);

        if (member->em_is_child || !IsA(member->em_expr, OpExpr) ||
            !bms_equal(member->em_relids, parent->relids))
            continue;
        return parent == rel ? member->em_expr
                             : (Expr *)adjust_appendrel_attrs_multilevel(
                                   root, (Node *)member->em_expr, rel, parent);
    }
    return NULL;
}

AnnOrder ann_find_order(PlannerInfo *root, IndexOptInfo *index)
{
    PathKey *key = root->query_pathkeys ? linitial(root->query_pathkeys) : NULL;
    Expr *expression =
        key && key->pk_opfamily == ANN_FLOAT_FAMILY ? sort_expression(root, index->rel, key) : NULL;
    bool falls = false;
    OpExpr *core = expression ? ann_monotone_core(expression, &falls) : NULL;

    if (!core || falls != is_descending(key))
        return (AnnOrder){0};
    return (AnnOrder){.distance = match_distance(index, core),
                      .key = key,
                      .is_plain = (Expr *)core == expression && !key->pk_nulls_first,
                      .nulls_first = key->pk_nulls_first,
                      .nans_first = falls};
}

OpExpr *ann_find_bounded_distance(IndexOptInfo *index)
{
    OpExpr *distance = NULL;

    for (int i = 0; i < list_length(index->indrestrictinfo) && !distance; i++)
        distance = match_distance(
            index,
            ann_bounded_core(list_nth_node(RestrictInfo, index->indrestrictinfo, i)->clause));
    return distance;
}

static Path *bitmap_of(Path *path)
{
    const IndexPath *scan = (const IndexPath *)path;

    if (path->param_info)
        return NULL;
    if (IsA(path, BitmapHeapPath))
        return ((BitmapHeapPath *)path)->bitmapqual;
    return IsA(path, IndexPath) && scan->indexinfo->amhasgetbitmap && !scan->indexorderbys &&
                   (scan->indexclauses || scan->indexinfo->indpred)
               ? path
               : NULL;
}

static Path *first_bitmap(const List *paths)
{
    Path *bitmap = NULL;

    for (int i = 0; i < list_length(paths) && !bitmap; i++)
        bitmap = bitmap_of(list_nth(paths, i));
    return bitmap;
}

static bool has_bitmap_index(const RelOptInfo *rel)
{
    ListCell *cell;

    foreach (cell, rel->indexlist)
        if (lfirst_node(IndexOptInfo, cell)->amhasgetbitmap)
            return true;
    return false;
}

Path *ann_find_bitmap(PlannerInfo *root, RelOptInfo *rel)
{
    if (!enable_bitmapscan || !rel->baserestrictinfo || !has_bitmap_index(rel))
        return NULL;

    Path *bitmap = first_bitmap(rel->pathlist);

    if (bitmap)
        return bitmap;

    /* Paths that lost to a sequential scan are gone, so make them again with no such rival. */
    List *paths = rel->pathlist;
    List *partial_paths = rel->partial_pathlist;

    rel->pathlist = rel->partial_pathlist = NIL;
    create_index_paths(root, rel);
    bitmap = first_bitmap(rel->pathlist);
    rel->pathlist = paths;
    rel->partial_pathlist = partial_paths;
    return bitmap;
}
