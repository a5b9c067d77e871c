/*
 * Runs AnnBatch. It passes rows on one by one until the subquery has searched for one, which shows
 * what to ask. Blocks then grow for as long as their answers are taken, so little is ever wasted.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "pg/plan/batch.h"
#include "pg/plan/explain.h"
#include "pg/scan/ahead.h"
#include "pg/scan/guide.h"
#include "pg/toast.h"

#define FIRST_BLOCK_ROWS 8
#define GROWTH 4
/* After a block of which less than this share was taken, ever more rows go without one. */
#define USEFUL_SHARE 4
#define MAX_PAUSE_ROWS 1024
/* From this size on, the next block is read and sent before one is used. */
#define OVERLAP_ROWS 128

typedef struct RowBlock {
    MemoryContext context;
    MinimalTuple *rows;
    uint32 n_rows;
} RowBlock;

typedef struct AnnBatchState {
    CustomScanState node;
    ExprState *vector;
    int vector_column; /* from 0; -1 unless the vector is a column of the rows */
    AnnToastReader *toast;
    List *guides;
    bool has_guides;

    RowBlock present;
    RowBlock next;
    uint32 position;
    uint32 most_rows;
    uint32 pause_rows;
    uint32 n_paused;
    bool is_exhausted;

    uint64 n_blocks;
    uint64 n_queries;
} AnnBatchState;

static void begin(CustomScanState *node, EState *estate, int flags)
{
    AnnBatchState *state = (AnnBatchState *)node;
    const CustomScan *plan = (const CustomScan *)node->ss.ps.plan;
    Expr *vector = linitial(plan->custom_exprs);

    outerPlanState(node) = ExecInitNode(outerPlan(plan), estate, flags);
    /* Rows come in the input's own slot between blocks. */
    node->ss.ps.scanopsfixed = false;
    ExecAssignScanProjectionInfoWithVarno(&node->ss, INDEX_VAR);
    state->vector = ExecInitExpr(vector, &node->ss.ps);
    state->vector_column = IsA(vector, Var) ? ((Var *)vector)->varattno - 1 : -1;
    state->toast = ann_toast_open();
    state->present.context =
        AllocSetContextCreate(CurrentMemoryContext, "ann batch", ALLOCSET_DEFAULT_SIZES);
    state->next.context =
        AllocSetContextCreate(CurrentMemoryContext, "ann batch", ALLOCSET_DEFAULT_SIZES);
    state->most_rows = FIRST_BLOCK_ROWS;
}

/* AnnLimit may start after this node does. */
static void find_guides(AnnBatchState *state)
{
    const CustomScan *plan = (const CustomScan *)state->node.ss.ps.plan;
    const EState *estate = state->node.ss.ps.state;
    ListCell *cell;

    state->guides = (List *)DatumGetPointer(
        estate->es_param_exec_vals[intVal(linitial(plan->custom_private))].value);
    foreach (cell, state->guides) {
        AnnGuide *guide = lfirst(cell);

        guide->ahead = ann_ahead_create(guide->node->iss_RelationDesc);
    }
    state->has_guides = true;
}

static void judge_block(AnnBatchState *state)
{
    uint32 n_taken = 0;
    ListCell *cell;

    foreach (cell, state->guides)
        n_taken = Max(n_taken, ann_ahead_count_taken(((AnnGuide *)lfirst(cell))->ahead));
    if (n_taken * USEFUL_SHARE >= state->present.n_rows) {
        state->most_rows = state->present.n_rows * GROWTH;
    } else {
        state->most_rows = FIRST_BLOCK_ROWS;
        state->n_paused = state->pause_rows = Min(state->pause_rows * GROWTH + 1, MAX_PAUSE_ROWS);
    }
    state->present.n_rows = 0;
}

static uint32 choose_block_rows(const AnnBatchState *state)
{
    uint32 n_rows = 0;
    ListCell *cell;

    foreach (cell, state->guides)
        n_rows = Max(n_rows, ann_ahead_most_queries(((AnnGuide *)lfirst(cell))->ahead));
    return state->n_paused > 0 || state->is_exhausted ? 0 : Min(n_rows, state->most_rows);
}

/* Keeps the row, with its vector out of TOAST so that the scan need not read that again. */
static const AnnVector *keep_row(AnnBatchState *state, TupleTableSlot *input)
{
    ExprContext *context = state->node.ss.ps.ps_ExprContext;
    TupleDesc description = state->node.ss.ss_ScanTupleSlot->tts_tupleDescriptor;
    AnnVector *copy = NULL;
    bool is_null;

    ResetExprContext(context);
    context->ecxt_scantuple = input;

    Datum value = ExecEvalExprSwitchContext(state->vector, context, &is_null);
    const AnnVector *vector = is_null ? NULL : ann_toast_read(state->toast, value, false);
    MemoryContext caller = MemoryContextSwitchTo(state->next.context);
    Datum *values = palloc(description->natts * sizeof(Datum));

    slot_getallattrs(input);
    memcpy(values, input->tts_values, description->natts * sizeof(Datum));
    if (vector)
        copy = memcpy(palloc(VARSIZE(vector)), vector, VARSIZE(vector));
    if (vector && state->vector_column >= 0)
        values[state->vector_column] = PointerGetDatum(copy);
#if PG_VERSION_NUM >= 180000
    state->next.rows[state->next.n_rows] =
        heap_form_minimal_tuple(description, values, input->tts_isnull, 0);
#else
    state->next.rows[state->next.n_rows] =
        heap_form_minimal_tuple(description, values, input->tts_isnull);
#endif
    MemoryContextSwitchTo(caller);
    return copy;
}

static void read_next_block(AnnBatchState *state, bool is_early)
{
    RowBlock *block = &state->next;
    uint32 most_rows = choose_block_rows(state);
    size_t most_bytes = (size_t)work_mem * 2048;
    ListCell *cell;

    if (most_rows == 0)
        return;
    MemoryContextReset(block->context);
    block->rows = MemoryContextAlloc(block->context, most_rows * sizeof(MinimalTuple));

    const AnnVector **vectors = MemoryContextAlloc(block->context, most_rows * sizeof(void *));

    while (block->n_rows < most_rows &&
           MemoryContextMemAllocated(block->context, false) < most_bytes) {
        TupleTableSlot *input = ExecProcNode(outerPlanState(state));

        if ((state->is_exhausted = TupIsNull(input)))
            break;
        vectors[block->n_rows] = keep_row(state, input);
        block->n_rows++;
    }
    foreach (cell, state->guides)
        ann_ahead_prepare(((AnnGuide *)lfirst(cell))->ahead, vectors, block->n_rows, is_early);
    state->n_blocks += block->n_rows > 0;
    state->n_queries += block->n_rows;
}

static void advance(AnnBatchState *state)
{
    ListCell *cell;

    ExecClearTuple(state->node.ss.ss_ScanTupleSlot);
    if (state->next.n_rows == 0)
        read_next_block(state, false);
    if (state->next.n_rows == 0)
        return;

    RowBlock spent = state->present;

    state->present = state->next;
    state->next = spent;
    state->position = 0;
    foreach (cell, state->guides)
        ann_ahead_advance(((AnnGuide *)lfirst(cell))->ahead);
    if (state->present.n_rows >= OVERLAP_ROWS)
        read_next_block(state, true);
}

static TupleTableSlot *next_input(AnnBatchState *state)
{
    const RowBlock *block = &state->present;
    ListCell *cell;

    if (!state->has_guides)
        find_guides(state);
    if (block->n_rows > 0 && state->position == block->n_rows)
        judge_block(state);
    if (block->n_rows == 0)
        advance(state);
    foreach (cell, state->guides)
        ann_ahead_seek(((AnnGuide *)lfirst(cell))->ahead,
                       block->n_rows > 0 ? state->position : PG_UINT32_MAX);
    if (block->n_rows > 0)
        return ExecStoreMinimalTuple(block->rows[state->position++],
                                     state->node.ss.ss_ScanTupleSlot, false);
    state->n_paused -= state->n_paused > 0;
    return state->is_exhausted ? NULL : ExecProcNode(outerPlanState(state));
}

static TupleTableSlot *next_row(CustomScanState *node)
{
    TupleTableSlot *row = next_input((AnnBatchState *)node);

    if (TupIsNull(row) || !node->ss.ps.ps_ProjInfo)
        return row;
    node->ss.ps.ps_ExprContext->ecxt_scantuple = row;
    return ExecProject(node->ss.ps.ps_ProjInfo);
}

static void restart(CustomScanState *node)
{
    AnnBatchState *state = (AnnBatchState *)node;

    state->present.n_rows = state->next.n_rows = 0;
    state->most_rows = FIRST_BLOCK_ROWS;
    state->is_exhausted = false;
    if (!outerPlanState(node)->chgParam)
        ExecReScan(outerPlanState(node));
}

static void end(CustomScanState *node)
{
    ann_toast_close(((AnnBatchState *)node)->toast);
    ExecEndNode(outerPlanState(node));
}

static void explain(CustomScanState *node, List *ancestors, ExplainState *output)
{
    const AnnBatchState *state = (const AnnBatchState *)node;

    if (!output->analyze)
        return;
    ExplainPropertyUInteger("Blocks", NULL, state->n_blocks, output);
    ExplainPropertyUInteger("Rows Read Ahead", NULL, state->n_queries, output);
}

static const CustomExecMethods exec_methods = {.CustomName = ANN_BATCH_NAME,
                                               .BeginCustomScan = begin,
                                               .ExecCustomScan = next_row,
                                               .EndCustomScan = end,
                                               .ReScanCustomScan = restart,
                                               .ExplainCustomScan = explain};

static Node *make_state(CustomScan *plan)
{
    AnnBatchState *state = (AnnBatchState *)newNode(sizeof(AnnBatchState), T_CustomScanState);

    state->node.methods = &exec_methods;
    state->node.slotOps = &TTSOpsMinimalTuple;
    return (Node *)state;
}

const CustomScanMethods ann_batch_plan_methods = {ANN_BATCH_NAME, make_state};
