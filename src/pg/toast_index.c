#include "postgres.h"

#include "access/nbtree.h"

#include "pg/toast_index.h"

/* Enough for any TOAST table, and a bound for a metapage that has been replaced. */
#define MAX_LEVELS 6

/* In a pivot that has lost its second column, the padding reads as the first chunk. */
typedef struct Entry {
    IndexTupleData header;
    Oid value_id;
    uint32 chunk;
} Entry;

static const Entry *peek_entry(const char *page, OffsetNumber offset)
{
    return (const Entry *)ann_peek_item(page, offset, sizeof(Entry));
}

static const BTPageOpaqueData *peek_opaque(const char *page)
{
    return (const BTPageOpaqueData *)(page + BLCKSZ - MAXALIGN(sizeof(BTPageOpaqueData)));
}

/*
 * Finds in each page the last entry that is not beyond the first chunk. The binary searches run in
 * step and have no branches, so their misses overlap.
 */
static void search_pages(AnnToastPlace *places, uint32 count)
{
    uint32 spans[ANN_PEEK_GROUP];
    uint32 widest = 0;

    for (uint32 i = 0; i < count; i++) {
        spans[i] = 0;
        if (places[i].buffer == InvalidBuffer)
            continue;

        Page page = BufferGetPage(places[i].buffer);

        places[i].offset = P_FIRSTDATAKEY(peek_opaque(page));
        spans[i] = (OffsetNumber)(PageGetMaxOffsetNumber(page) + 1 - places[i].offset);
        widest = Max(widest, spans[i]);
    }
    for (; widest > 1; widest -= widest / 2) {
        for (uint32 i = 0; i < count; i++) {
            if (spans[i] == 0)
                continue;

            uint32 half = spans[i] / 2;
            const Entry *entry =
                peek_entry(BufferGetPage(places[i].buffer), places[i].offset + half);
            uint64 key = (uint64)entry->value_id << 32 | entry->chunk;

            places[i].offset += half * (key <= (uint64)places[i].value_id << 32);
            spans[i] -= half;
        }
    }
}

void ann_toast_index_search(Relation index, AnnToastPlace *places, uint32 count)
{
    BlockNumber blocks[ANN_PEEK_GROUP] = {BTREE_METAPAGE};
    Buffer buffers[ANN_PEEK_GROUP];
    BTMetaPageData meta = {.btm_fastroot = InvalidBlockNumber};

    ann_peek_buffers(index, blocks, 1, buffers);
    if (buffers[0] != InvalidBuffer)
        meta = *BTPageGetMeta(BufferGetPage(buffers[0]));
    for (uint32 i = 0; i < count; i++)
        blocks[i] = meta.btm_fastroot;
    for (uint32 level = 0; level <= Min(meta.btm_fastlevel, MAX_LEVELS); level++) {
        for (uint32 i = 0; level > 0 && i < count; i++) {
            ItemPointerData downlink = ann_toast_index_peek(&places[i], 0);

            blocks[i] = ItemPointerGetBlockNumberNoCheck(&downlink);
        }
        ann_peek_buffers(index, blocks, count, buffers);
        for (uint32 i = 0; i < count; i++)
            places[i] = (AnnToastPlace){places[i].value_id, blocks[i], buffers[i]};
        search_pages(places, count);
    }
}

ItemPointerData ann_toast_index_peek(const AnnToastPlace *place, uint32 chunk)
{
    ItemPointerData tid;

    if (place->buffer != InvalidBuffer)
        return peek_entry(BufferGetPage(place->buffer), place->offset + chunk)->header.t_tid;
    ItemPointerSetInvalid(&tid);
    return tid;
}

static bool read_leaf(Page page, const AnnToastPlace *place, uint32 n_chunks, ItemPointerData *tids)
{
    const BTPageOpaqueData *opaque = peek_opaque(page);

    if (!P_ISLEAF(opaque) || P_IGNORE(opaque) || place->offset < P_FIRSTDATAKEY(opaque) ||
        place->offset + n_chunks > PageGetMaxOffsetNumber(page) + 1U)
        return false;
    for (uint32 i = 0; i < n_chunks; i++) {
        const Entry *entry = peek_entry(page, place->offset + i);

        if (entry->value_id != place->value_id || entry->chunk != i ||
            ItemIdIsDead(PageGetItemId(page, place->offset + i)) ||
            BTreeTupleIsPosting((IndexTuple)&entry->header))
            return false;
        tids[i] = entry->header.t_tid;
    }
    return true;
}

bool ann_toast_index_read(Relation index, const AnnToastPlace *place, uint32 n_chunks,
                          ItemPointerData *tids)
{
    if (!ann_peek_lock(index, place->block, place->buffer))
        return false;

    bool is_there = read_leaf(BufferGetPage(place->buffer), place, n_chunks, tids);

    UnlockReleaseBuffer(place->buffer);
    return is_there;
}
