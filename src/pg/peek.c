#include "postgres.h"

#include "storage/buf_internals.h"

#include "pg/peek.h"

/* More would hold up the replacement of buffers, and gain little. */
#define MAX_LOCKS 16

/*
 * A processor overlaps the lookups only with no lock taken between them, which rules out
 * PrefetchBuffer(). Never waiting for a lock makes it safe to hold several.
 */
static void look_up(Relation relation, const BlockNumber *blocks, uint32 count, Buffer *buffers)
{
    BufferTag tags[MAX_LOCKS];
    uint32 hashes[MAX_LOCKS];
    uint32 numbers[MAX_LOCKS];
    uint32 n_locked = 0;

    for (uint32 i = 0; i < count; i++) {
        buffers[i] = InvalidBuffer;
        if (!BlockNumberIsValid(blocks[i]) || (i > 0 && blocks[i] == blocks[i - 1]))
            continue;
        InitBufferTag(&tags[n_locked], &relation->rd_locator, MAIN_FORKNUM, blocks[i]);
        hashes[n_locked] = BufTableHashCode(&tags[n_locked]);
        numbers[n_locked] = i;
        n_locked += LWLockConditionalAcquire(BufMappingPartitionLock(hashes[n_locked]), LW_SHARED);
    }
    for (uint32 i = 0; i < n_locked; i++)
        buffers[numbers[i]] = BufTableLookup(&tags[i], hashes[i]) + 1;
    while (n_locked > 0)
        LWLockRelease(BufMappingPartitionLock(hashes[--n_locked]));
    for (uint32 i = 1; i < count; i++)
        if (blocks[i] == blocks[i - 1])
            buffers[i] = buffers[i - 1];
}

void ann_peek_buffers(Relation relation, const BlockNumber *blocks, uint32 count, Buffer *buffers)
{
    /* A temporary relation's file may have the number of a permanent one's. */
    if (RelationUsesLocalBuffers(relation)) {
        memset(buffers, InvalidBuffer, count * sizeof(Buffer));
        return;
    }
    for (uint32 i = 0; i < count; i += MAX_LOCKS)
        look_up(relation, blocks + i, Min(count - i, MAX_LOCKS), buffers + i);
    for (uint32 i = 0; i < count; i++) {
        if (buffers[i] != InvalidBuffer) {
            __builtin_prefetch(GetBufferDescriptor(buffers[i] - 1));
            __builtin_prefetch(BufferGetPage(buffers[i]));
        }
    }
}

void ann_peek_tuples(Relation table, const ItemPointerData *tids, uint32 count, size_t most_bytes,
                     Buffer *buffers)
{
    BlockNumber blocks[ANN_PEEK_GROUP] = {};

    for (uint32 i = 0; i < count; i++)
        blocks[i] = ItemPointerGetBlockNumberNoCheck(&tids[i]);
    ann_peek_buffers(table, blocks, count, buffers);
    for (uint32 i = 0; i < count; i++)
        if (buffers[i] != InvalidBuffer)
            __builtin_prefetch(ann_peek_line(BufferGetPage(buffers[i]), tids[i].ip_posid));
    for (uint32 i = 0; i < count; i++) {
        if (buffers[i] == InvalidBuffer)
            continue;

        const char *page = BufferGetPage(buffers[i]);
        size_t bytes = ann_peek_line(page, tids[i].ip_posid)->lp_len;

        ann_prefetch_bytes(ann_peek_item(page, tids[i].ip_posid, 1), Min(bytes, most_bytes));
    }
}

bool ann_peek_lock(Relation relation, BlockNumber block, Buffer buffer)
{
    if (buffer == InvalidBuffer ||
        !ReadRecentBuffer(relation->rd_locator, MAIN_FORKNUM, block, buffer))
        return false;
    LockBuffer(buffer, BUFFER_LOCK_SHARE);
    return true;
}
