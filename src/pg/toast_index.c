#include "postgres.h"

#include "access/nbtree.h"

#include "pg/toast_index.h"

/* Ids come from a counter, so a page's are nearly always spread evenly. */
#define N_GUESSES 3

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

/* Where the last entry that is not beyond the first chunk may be, and the keys at either end. */
typedef struct Range {
    uint32 low;
    uint32 high; /* excluded */
    uint64 low_key;
    uint64 high_key;
} Range;

static uint64 make_key(Oid value_id, uint32 chunk)
{
    return (uint64)value_id << 32 | chunk;
}

/* Returns false if nothing was left to do. What it reads decides no branch, so misses overlap. */
static bool narrow(Range *range, const AnnToastPlace *place, bool guesses)
{
    uint64 wanted = make_key(place->value_id, 0);

    if (range->high <= range->low + 1 || range->low_key == wanted)
        return false;

    uint64 span = range->high - range->low;
    uint64 step = span / 2;

    if (guesses)
        step = span * ((wanted - range->low_key) >> 32) /
               Max((range->high_key - range->low_key) >> 32, 1);

    uint32 probe = range->low + Min(Max(step, 1), span - 1);
    const volatile Entry *entry = peek_entry(BufferGetPage(place->buffer), probe);
    uint64 key = make_key(entry->value_id, entry->chunk);
    uint64 is_beyond = -(uint64)(key > wanted);

    range->low ^= (range->low ^ probe) & ~is_beyond;
    range->low_key ^= (range->low_key ^ key) & ~is_beyond;
    range->high ^= (range->high ^ probe) & is_beyond;
    range->high_key ^= (range->high_key ^ key) & is_beyond;
    return true;
}

/* The searches run in step. The ranges come with their keys from the level above. */
static void search_pages(AnnToastPlace *places, Range *ranges, uint32 count, uint32 n_guesses)
{
    bool is_open = true;

    for (uint32 i = 0; i < count; i++) {
        ranges[i].low = ranges[i].high = 0;
        if (places[i].buffer != InvalidBuffer) {
            Page page = BufferGetPage(places[i].buffer);

            ranges[i].low = P_FIRSTDATAKEY(peek_opaque(page));
            ranges[i].high = PageGetMaxOffsetNumber(page) + 1;
        }
    }
    for (uint32 round = 0; is_open; round++) {
        is_open = false;
        for (uint32 i = 0; i < count; i++)
            is_open |= narrow(&ranges[i], &places[i], round < n_guesses);
    }
    for (uint32 i = 0; i < count; i++)
        places[i].offset = ranges[i].low;
}

void ann_toast_index_search(Relation index, AnnToastPlace *places, uint32 count)
{
    /* This caches the metapage, unless the tree is empty. A scan renews a root that has split. */
    int height = _bt_getrootheight(index);
    const BTMetaPageData *meta = index->rd_amcache;
    BlockNumber blocks[ANN_PEEK_GROUP];
    Buffer buffers[ANN_PEEK_GROUP];
    Range ranges[ANN_PEEK_GROUP];

    for (uint32 i = 0; i < count; i++) {
        blocks[i] = meta ? meta->btm_fastroot : InvalidBlockNumber;
        ranges[i] = (Range){.high_key = PG_UINT64_MAX};
    }
    for (int depth = 0; depth <= height; depth++) {
        ann_peek_buffers(index, blocks, count, buffers);
        for (uint32 i = 0; i < count; i++)
            places[i] = (AnnToastPlace){places[i].value_id, blocks[i], buffers[i], 0};
        search_pages(places, ranges, count, depth > 0 ? N_GUESSES : 0);
        for (uint32 i = 0; i < count; i++) {
            ItemPointerData downlink = ann_toast_index_peek(&places[i], 0);

            blocks[i] = ItemPointerGetBlockNumberNoCheck(&downlink);
        }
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
