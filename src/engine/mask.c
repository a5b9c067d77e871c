#include "engine/mask.h"

#include <stdlib.h>
#include <string.h>

#include "engine/part_state.h"
#include "engine/support/sampling.h"

/* How many addresses ahead a mask starts each of the two reads that it takes to find a row. */
#define PREFETCH_AHEAD 16

typedef struct Address {
    AnnTid tid;
    uint32_t row;
} Address;

/*
 * A part's rows in buckets of neighbouring addresses, about one row to each, so that a mask costs
 * in proportion to its own size. It is one block of memory.
 */
struct AnnAddressBook {
    uint64_t lowest; /* key */
    uint64_t highest;
    uint32_t block_keys; /* above every offset */
    uint32_t shift;
    uint32_t *starts; /* of each bucket, and the end */
    Address *addresses;
};

static uint64_t block_of(AnnTid tid)
{
    return (uint64_t)tid.block_high << 16 | tid.block_low;
}

static uint64_t key_of(const AnnAddressBook *book, AnnTid tid)
{
    return block_of(tid) * book->block_keys + tid.offset;
}

static uint32_t bucket_of(const AnnAddressBook *book, uint64_t key)
{
    return (uint32_t)((key - book->lowest) >> book->shift);
}

static AnnAddressBook measure(const AnnTid *tids, size_t n_rows)
{
    AnnAddressBook book = {.lowest = UINT64_MAX};

    for (size_t row = 0; row < n_rows; row++)
        book.block_keys = ANN_MAX(book.block_keys, tids[row].offset + 1U);
    for (size_t row = 0; row < n_rows; row++) {
        book.lowest = ANN_MIN(book.lowest, key_of(&book, tids[row]));
        book.highest = ANN_MAX(book.highest, key_of(&book, tids[row]));
    }
    while ((book.highest - book.lowest) >> book.shift >= 2 * n_rows)
        book.shift++;
    return book;
}

static AnnAddressBook *write_book(AnnQueue *queue, const AnnTid *tids, size_t n_rows)
{
    ANN_SCOPED AnnScope scope = {.queue = queue};
    AnnAddressBook shape = measure(tids, n_rows);
    size_t n_buckets = (size_t)bucket_of(&shape, shape.highest) + 1;
    uint32_t *buckets = ann_scope_host(&scope, sizeof(uint32_t) * n_rows);
    uint32_t *rows = ann_scope_host(&scope, sizeof(uint32_t) * n_rows);
    AnnAddressBook *book = ann_host_resize(queue, nullptr,
                                           sizeof(*book) + sizeof(uint32_t) * (n_buckets + 1) +
                                               sizeof(Address) * n_rows);

    if (!book)
        return nullptr;
    *book = shape;
    book->starts = (uint32_t *)(book + 1);
    book->addresses = (Address *)(book->starts + n_buckets + 1);
    for (size_t row = 0; row < n_rows; row++)
        buckets[row] = bucket_of(book, key_of(book, tids[row]));
    ann_sort_by_label(rows, book->starts, buckets, n_rows, n_buckets);
    for (size_t i = 0; i < n_rows; i++)
        book->addresses[i] = (Address){tids[rows[i]], rows[i]};
    return book;
}

/* Most parts are never masked, so the first thread that needs a book writes it. */
static const AnnAddressBook *open_book(AnnQueue *queue, AnnPart *part)
{
    AnnAddressBook *present = atomic_load(&part->address_book);

    if (present)
        return present;

    AnnAddressBook *book = write_book(queue, part->tids, part->n_ranked);

    if (atomic_compare_exchange_strong(&part->address_book, &present, book))
        return book;
    free(book);
    return present;
}

/* Where the address's bucket starts, or for one that is out of range, the nearest bucket. */
static const uint32_t *find_bucket(const AnnAddressBook *book, AnnTid tid)
{
    uint64_t key = ANN_MIN(ANN_MAX(key_of(book, tid), book->lowest), book->highest);

    return &book->starts[bucket_of(book, key)];
}

/* Returns how many live rows it has added. */
static uint32_t show(const AnnAddressBook *book, const AnnTombstones *dead, AnnTid tid,
                     uint32_t *hidden)
{
    uint64_t first = ANN_MAX(key_of(book, tid), book->lowest);
    uint64_t last =
        ANN_MIN(key_of(book, tid) + (tid.offset ? 0 : book->block_keys - 1), book->highest);
    uint32_t count = 0;

    if (tid.offset >= book->block_keys || first > last)
        return 0;
    for (size_t i = *find_bucket(book, tid); i < book->starts[bucket_of(book, last) + 1]; i++) {
        uint64_t key = key_of(book, book->addresses[i].tid);
        uint32_t word = book->addresses[i].row / 32;
        uint32_t bit = hidden[word] & 1U << book->addresses[i].row % 32;

        if (key < first || key > last || (word < dead->n_words && dead->host[word] & bit))
            continue;
        hidden[word] ^= bit;
        count += bit != 0;
    }
    return count;
}

static size_t count_words(const AnnPart *part)
{
    return ANN_DIV_CEIL((size_t)part->n_ranked, 32);
}

/* A host bitmap that hides all but the live rows at these addresses. NULL if there are no rows. */
static uint32_t *hide_others(AnnScope *scope, AnnPart *part, const AnnTid *shown, size_t n_shown,
                             uint32_t *n_live)
{
    const AnnAddressBook *book = part->n_ranked > 0 ? open_book(scope->queue, part) : nullptr;
    uint32_t *hidden = ann_scope_host(scope, sizeof(uint32_t) * count_words(part));

    *n_live = 0;
    if (!book || !hidden)
        return nullptr;
    memset(hidden, 0xFF, sizeof(uint32_t) * count_words(part));
    for (size_t i = 0; i < n_shown; i++) {
        if (i + 2 * (size_t)PREFETCH_AHEAD < n_shown) {
            __builtin_prefetch(find_bucket(book, shown[i + 2 * (size_t)PREFETCH_AHEAD]));
            __builtin_prefetch(&book->addresses[*find_bucket(book, shown[i + PREFETCH_AHEAD])]);
        }
        *n_live += show(book, &part->tombstones, shown[i], hidden);
    }
    return hidden;
}

AnnMask ann_part_mask(AnnScope *scope, AnnPart *part, const AnnTid *shown, size_t n_shown)
{
    AnnMask mask = {};
    const uint32_t *hidden = hide_others(scope, part, shown, n_shown, &mask.n_ranked);

    if (hidden)
        mask.hidden = ann_scope_upload(scope, hidden, sizeof(uint32_t) * count_words(part));
    return mask;
}

void ann_part_leave_out(AnnScope *scope, AnnPart *part, AnnTid tid, AnnEffort *effort)
{
    uint32_t n_live;
    uint32_t *hidden = hide_others(scope, part, &tid, 1, &n_live);
    uint32_t *row = ann_scope_host(scope, sizeof(*row));

    if (!hidden || !row)
        return;
    for (size_t word = 0; word < count_words(part); word++) {
        hidden[word] = ~hidden[word];
        if (hidden[word] != 0) {
            *row = (uint32_t)(word * 32) + (uint32_t)__builtin_ctz(hidden[word]);
            effort->walk.avoided = row;
        }
        if (word < part->tombstones.n_words)
            hidden[word] |= part->tombstones.host[word];
    }
    effort->mask.n_ranked -= n_live;
    effort->mask.hidden = ann_scope_upload(scope, hidden, sizeof(uint32_t) * count_words(part));
}
