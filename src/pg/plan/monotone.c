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

bool ann_is_row_independent(Node *expression)
{
    return !contain_var_clause(expression) && !contain_subplans(expression);
}

/* The one operand of two that depends on the row, or -1. */
static int find_varying_operand(const OpExpr *call)
{
    if (list_length(call->args) != 2)
        return -1;

    bool first_varies = !ann_is_row_independent(linitial(call->args));

    return first_varies == ann_is_row_independent(lsecond(call->args)) ? !first_varies : -1;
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
    bool is_innermost =
        IsA(operand, OpExpr) && ((const OpExpr *)operand)->opno >= FirstNormalObjectId;
    double most = is_innermost ? MAX_FACTOR : 1;

    return fabs(value) <= most && fabs(value) >= 1 / most ? (value > 0) - (value < 0) : 0;
}

/* 1 or -1 for arithmetic that rises or falls with that operand, and otherwise 0. */
static int slope(const OpExpr *call, int operand)
{
    switch (call->opfuncid) {
    case F_FLOAT8PL:
    case F_FLOAT48PL:
    case F_FLOAT84PL:
        return 1;
    case F_FLOAT8MI:
    case F_FLOAT48MI:
    case F_FLOAT84MI:
        return operand == 0 ? 1 : -1;
    case F_FLOAT8MUL:
        return factor_sign(list_nth(call->args, !operand), list_nth(call->args, operand));
    case F_FLOAT8DIV:
        return operand == 0 ? factor_sign(lsecond(call->args), linitial(call->args)) : 0;
    default:
        return 0;
    }
}

OpExpr *ann_monotone_core(Expr *expression, bool *falls)
{
    *falls = false;
    while (IsA(expression, OpExpr)) {
        OpExpr *call = (OpExpr *)expression;
        int operand = call->opfuncid == F_FLOAT8UM ? 0 : find_varying_operand(call);

        if (operand < 0)
            break;

        int direction = call->opfuncid == F_FLOAT8UM ? -1 : slope(call, operand);

        if (direction == 0)
            return call;
        *falls ^= direction < 0;
        expression = list_nth(call->args, operand);
    }
    return NULL;
}

OpExpr *ann_bounded_core(Expr *condition)
{
    const OpExpr *comparison = (const OpExpr *)condition;
    int operand = IsA(condition, OpExpr) ? find_varying_operand(comparison) : -1;
    bool falls;
    OpExpr *core =
        operand < 0 ? NULL : ann_monotone_core(list_nth(comparison->args, operand), &falls);
    int strategy = core ? get_op_opfamily_strategy(comparison->opno, ANN_FLOAT_FAMILY) : 0;

    if (strategy == InvalidStrategy || strategy == BTEqualStrategyNumber)
        return NULL;

    bool is_below = (strategy < BTEqualStrategyNumber) == (operand == 0);

    return is_below != falls ? core : NULL;
}
