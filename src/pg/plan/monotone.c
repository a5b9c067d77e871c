#include "postgres.h"

#include <math.h>

#include "access/stratnum.h"
#include "access/transam.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "pg/plan/monotone.h"

#define MAX_FACTOR 1e6

AnnCall ann_call_of(const Node *node)
{
    if (node && IsA(node, OpExpr))
        return (AnnCall){((const OpExpr *)node)->opfuncid, ((const OpExpr *)node)->args};
    if (node && IsA(node, FuncExpr))
        return (AnnCall){((const FuncExpr *)node)->funcid, ((const FuncExpr *)node)->args};
    return (AnnCall){InvalidOid, NIL};
}

static bool is_row_independent(Node *expression)
{
    return !contain_var_clause(expression) && !contain_subplans(expression) &&
           !contain_agg_clause(expression) && !contain_window_function(expression) &&
           !expression_returns_set(expression);
}

/* The one operand of two that depends on the row, or -1. */
static int find_varying_operand(AnnCall call)
{
    if (list_length(call.arguments) != 2)
        return -1;

    bool first_varies = !is_row_independent(linitial(call.arguments));

    return first_varies == is_row_independent(lsecond(call.arguments)) ? !first_varies : -1;
}

/*
 * A bound is also tested on the distances of rows that row security hides, so it must not overflow
 * or underflow on some and not on others. A moderate factor cannot, on the distance itself.
 */
static int factor_sign(const Node *factor, const Node *operand)
{
    if (!IsA(factor, Const) || ((const Const *)factor)->constisnull)
        return 0;

    double value = DatumGetFloat8(((const Const *)factor)->constvalue);
    bool is_innermost = ann_call_of(operand).function >= FirstNormalObjectId;
    double most = is_innermost ? MAX_FACTOR : 1;

    return fabs(value) <= most && fabs(value) >= 1 / most ? (value > 0) - (value < 0) : 0;
}

/* 1 or -1 for arithmetic that rises or falls with that operand, and otherwise 0. */
static int slope(AnnCall call, int operand)
{
    switch (call.function) {
    case F_FLOAT8PL:
    case F_FLOAT48PL:
    case F_FLOAT84PL:
        return 1;
    case F_FLOAT8MI:
    case F_FLOAT48MI:
    case F_FLOAT84MI:
        return operand == 0 ? 1 : -1;
    case F_FLOAT8MUL:
        return factor_sign(list_nth(call.arguments, !operand), list_nth(call.arguments, operand));
    case F_FLOAT8DIV:
        return operand == 0 ? factor_sign(lsecond(call.arguments), linitial(call.arguments)) : 0;
    default:
        return 0;
    }
}

Node *ann_monotone_core(Expr *expression, bool *falls)
{
    *falls = false;
    for (;;) {
        AnnCall call = ann_call_of((Node *)expression);
        int operand = call.function == F_FLOAT8UM ? 0 : find_varying_operand(call);

        if (operand < 0)
            return nullptr;

        int direction = call.function == F_FLOAT8UM ? -1 : slope(call, operand);

        if (direction == 0)
            return (Node *)expression;
        *falls ^= direction < 0;
        expression = list_nth(call.arguments, operand);
    }
}

Node *ann_bounded_core(Expr *condition)
{
    const OpExpr *comparison = (const OpExpr *)condition;
    int operand =
        IsA(condition, OpExpr) ? find_varying_operand(ann_call_of((Node *)condition)) : -1;
    bool falls;
    Node *core =
        operand < 0 ? nullptr : ann_monotone_core(list_nth(comparison->args, operand), &falls);
    int strategy = core ? get_op_opfamily_strategy(comparison->opno, ANN_FLOAT_FAMILY) : 0;

    if (strategy == InvalidStrategy || strategy == BTEqualStrategyNumber)
        return nullptr;

    bool is_below = (strategy < BTEqualStrategyNumber) == (operand == 0);

    return is_below != falls ? core : nullptr;
}
