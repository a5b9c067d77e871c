/*
 * Starts the reads for several candidates at once. Each lies on a page of its own, so one by one
 * they would wait for the disk, or for three cache misses, in turn.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "storage/bufmgr.h"

#include "pg/scan/scan.h"

#define GROUP_ROWS 16

void ann_prefetch_candidates(AnnScan *scan)
{
    AnnRound *round = &scan->search.round;
    Relation table = scan->descriptor->heapRelation;
    const AnnCandidate *candidates = round->answer.candidates + round->next;
    uint32 count = Min(round->answer.result.n_candidates - round->next, GROUP_ROWS);
    const PageHeaderData *pages[GROUP_ROWS];

    if (round->next < round->n_prefetched || table->rd_tableam != GetHeapamTableAmRoutine())
        return;
    if (round->next == 0)
        count = Min(count, round->answer.result.exact ? round->k : round->answer.result.window);
    round->n_prefetched = round->next + count;
    for (uint32 i = 0; i < count; i++) {
        ItemPointerData tid = ann_tid_unpack(candidates[i].tid);
        Buffer buffer = PrefetchBuffer(table, MAIN_FORKNUM, ItemPointerGetBlockNumberNoCheck(&tid))
                            .recent_buffer;

        pages[i] = BufferIsValid(buffer) && tid.ip_posid - 1U < MaxHeapTuplesPerPage
                       ? (const PageHeaderData *)BufferGetPage(buffer)
                       : NULL;
        if (pages[i]) {
            __builtin_prefetch(pages[i]);
            __builtin_prefetch(&pages[i]->pd_linp[tid.ip_posid - 1]);
        }
    }
    /* Without a pin the buffer may hold anything by now, which only wastes a hint. */
    for (uint32 i = 0; i < count; i++)
        if (pages[i])
            __builtin_prefetch((const char *)pages[i] +
                               pages[i]->pd_linp[candidates[i].tid.offset - 1].lp_off);
}
