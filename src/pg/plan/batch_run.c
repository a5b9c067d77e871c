/*
 * Runs AnnBatch. It passes rows on one by one until the subquery has searched for one, which shows
 * what to ask. Blocks then grow for as long as their answers are taken, so little is ever wasted.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/datum.h"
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
#define PREFETCH_ROWS 16

typedef struct RowBlock {
    MemoryContext context;
    MinimalTuple *rows;
    const AnnVector **vectors; /* NULL for a NULL */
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
    /* Unlike the usual kind, these do not round a vector up to a power of two. */
    state->present.context =
        GenerationContextCreate(CurrentMemoryContext, "ann batch", ALLOCSET_DEFAULT_SIZES);
    state->next.context =
        GenerationContextCreate(CurrentMemoryContext, "ann batch", ALLOCSET_DEFAULT_SIZES);
    state->most_rows = FIRST_BLOCK_ROWS;
}

/* AnnLimit may start after this node does. */
static void find_guides(AnnBatchState *state)
{
    const CustomScan *plan = (const CustomScan *)state->node.ss.ps.plan;
    const EState *estate = state->node.ss.ps.state;
    int link = intVal(linitial(plan->custom_private));
    ListCell *cell;

    foreach (cell, (List *)DatumGetPointer(estate->es_param_exec_vals[link].value)) {
        AnnGuide *guide = lfirst(cell);

        /* Its blocks point into one node's rows, and a subquery may be reached from two. */
        if (guide->ahead)
            continue;
        guide->ahead = ann_ahead_create(guide->node->iss_RelationDesc);
        state->guides = lappend(state->guides, guide);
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

/* Returns how much memory the vector will take once it is out of TOAST. */
static size_t keep_row(AnnBatchState *state, TupleTableSlot *input)
{
    ExprContext *context = state->node.ss.ps.ps_ExprContext;
    RowBlock *block = &state->next;
    bool is_null;

    ResetExprContext(context);
    context->ecxt_scantuple = input;

    Datum value = ExecEvalExprSwitchContext(state->vector, context, &is_null);
    MemoryContext caller = MemoryContextSwitchTo(block->context);

    block->vectors[block->n_rows] =
        is_null ? nullptr : (const AnnVector *)DatumGetPointer(datumCopy(value, false, -1));
    block->rows[block->n_rows++] = ExecCopySlotMinimalTuple(input);
    MemoryContextSwitchTo(caller);
    return !is_null && VARATT_IS_EXTENDED(DatumGetPointer(value)) ? toast_raw_datum_size(value) : 0;
}

static void detoast_vectors(AnnBatchState *state, const AnnVector **vectors, uint32 count)
{
    varatt_external pointers[PREFETCH_ROWS];
    uint32 n_pointers = 0;

    CHECK_FOR_INTERRUPTS();
    for (uint32 i = 0; i < count; i++)
        if (vectors[i] && ann_toast_pointer(PointerGetDatum(vectors[i]), &pointers[n_pointers]))
            n_pointers++;
    /* cppcheck-suppress uninitvar ; an empty array is not read */
    ann_toast_prefetch(state->toast, pointers, n_pointers);
    for (uint32 i = 0; i < count; i++) {
        if (!vectors[i] || !VARATT_IS_EXTENDED(vectors[i]))
            continue;

        const AnnVector *vector = ann_toast_read(state->toast, PointerGetDatum(vectors[i]), false);

        vectors[i] = memcpy(MemoryContextAlloc(state->next.context, VARSIZE(vector)), vector,
                            VARSIZE(vector));
    }
}

static void read_next_block(AnnBatchState *state, bool is_early)
{
    RowBlock *block = &state->next;
    uint32 most_rows = choose_block_rows(state);
    size_t most_bytes = (size_t)work_mem * 2048;
    size_t toasted_bytes = 0;
    ListCell *cell;

    if (most_rows == 0)
        return;
    MemoryContextReset(block->context);
    block->rows = MemoryContextAlloc(block->context, most_rows * sizeof(MinimalTuple));
    block->vectors = MemoryContextAlloc(block->context, most_rows * sizeof(AnnVector *));
    while (block->n_rows < most_rows &&
           MemoryContextMemAllocated(block->context, false) + toasted_bytes < most_bytes) {
        TupleTableSlot *input = ExecProcNode(outerPlanState(state));

        if ((state->is_exhausted = TupIsNull(input)))
            break;
        toasted_bytes += keep_row(state, input);
    }
    for (uint32 i = 0; i < block->n_rows; i += PREFETCH_ROWS)
        detoast_vectors(state, block->vectors + i, Min(block->n_rows - i, PREFETCH_ROWS));
    foreach (cell, state->guides)
        ann_ahead_prepare(((AnnGuide *)lfirst(cell))->ahead, block->vectors, block->n_rows,
                          is_early);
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

/* The row goes out with the block's own copy of its vector, which the scan knows by its address. */
static TupleTableSlot *next_kept_row(AnnBatchState *state)
{
    TupleTableSlot *slot = state->node.ss.ss_ScanTupleSlot;
    const RowBlock *block = &state->present;
    uint32 row = state->position++;

    /* A block is larger than the nearer caches. */
    if (row + 2 < block->n_rows) {
        __builtin_prefetch(block->rows[row + 2]);
        __builtin_prefetch(block->vectors[row + 2]);
    }
    ExecStoreMinimalTuple(block->rows[row], slot, false);
    if (state->vector_column >= 0 && block->vectors[row]) {
        slot_getallattrs(slot);
        slot->tts_values[state->vector_column] = PointerGetDatum(block->vectors[row]);
    }
    return slot;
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
        return next_kept_row(state);
    state->n_paused -= state->n_paused > 0;
    return state->is_exhausted ? nullptr : ExecProcNode(outerPlanState(state));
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
    ExplainPropertyUInteger("Blocks", nullptr, state->n_blocks, output);
    ExplainPropertyUInteger("Rows Read Ahead", nullptr, state->n_queries, output);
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
