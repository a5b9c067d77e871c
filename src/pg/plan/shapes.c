#include "postgres.h"

#include "access/genam.h"
#include "access/stratnum.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "optimizer/appendinfo.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "utils/lsyscache.h"

#include "pg/column.h"
#include "pg/plan/monotone.h"
#include "pg/plan/shapes.h"

static Oid find_operator(const IndexOptInfo *info)
{
    Relation index = index_open(info->indexoid, NoLock);
    Oid operator = ann_column_operator(index);

    index_close(index, NoLock);
    return operator;
}

/* Gives the call as the index wants it. Every distance is symmetric. */
static OpExpr *match_distance(IndexOptInfo *index, Node *node)
{
    AnnCall call = ann_call_of(node);
    int column = 0;

    while (column < list_length(call.arguments) &&
           !match_index_to_operand(list_nth(call.arguments, column), 0, index))
        column++;
    if (column == list_length(call.arguments))
        return nullptr;

    Oid operator = find_operator(index);

    if (call.function != get_opcode(operator))
        return nullptr;

    OpExpr *distance =
        (OpExpr *)make_opclause(operator, FLOAT8OID, false, list_nth(call.arguments, column),
                                list_nth(call.arguments, !column), InvalidOid, InvalidOid);

    distance->opfuncid = call.function;
    return distance;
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

        if (member->em_is_child || !ann_call_of((Node *)member->em_expr).arguments ||
            !bms_equal(member->em_relids, parent->relids))
            continue;
        return parent == rel ? member->em_expr
                             : (Expr *)adjust_appendrel_attrs_multilevel(
                                   root, (Node *)member->em_expr, rel, parent);
    }
    return nullptr;
}

AnnOrder ann_find_order(PlannerInfo *root, IndexOptInfo *index)
{
    PathKey *key = root->query_pathkeys ? linitial(root->query_pathkeys) : nullptr;
    Expr *expression =
        key && key->pk_opfamily == ANN_FLOAT_FAMILY && !key->pk_eclass->ec_has_volatile
            ? sort_expression(root, index->rel, key)
            : nullptr;
    bool falls = false;
    Node *core = expression ? ann_monotone_core(expression, &falls) : nullptr;

    if (!core || falls != is_descending(key))
        return (AnnOrder){};
    return (AnnOrder){.distance = match_distance(index, core),
                      .key = key,
                      .is_plain =
                          (Expr *)core == expression && IsA(core, OpExpr) && !key->pk_nulls_first,
                      .nulls_first = key->pk_nulls_first,
                      .nans_first = falls};
}

OpExpr *ann_find_bounded_distance(IndexOptInfo *index)
{
    OpExpr *distance = nullptr;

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
        return nullptr;
    if (IsA(path, BitmapHeapPath))
        return ((BitmapHeapPath *)path)->bitmapqual;
    return IsA(path, IndexPath) && scan->indexinfo->amhasgetbitmap && !scan->indexorderbys &&
                   (scan->indexclauses || scan->indexinfo->indpred)
               ? path
               : nullptr;
}

static Path *first_bitmap(const List *paths)
{
    Path *bitmap = nullptr;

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
        return nullptr;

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

/* Planning has taken the sublinks out of the query by now, so they are checked apart. */
bool ann_is_repeatable(const PlannerInfo *root, Node *part)
{
    ListCell *cell;

    foreach (cell, root->glob->subroots)
        if (lfirst(cell) &&
            contain_volatile_functions((Node *)((PlannerInfo *)lfirst(cell))->parse))
            return false;
    return !contain_volatile_functions(part);
}
