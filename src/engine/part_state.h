/* What is inside an AnnPart, for the files that implement part.h. */
#ifndef ANN_PART_STATE_H
#define ANN_PART_STATE_H

#include "engine/format.h"
#include "engine/frame.h"

/* Where an entry is: its number among the part's entries of the same class. */
typedef struct AnnPlace {
    uint32_t row_class; /* AnnRowClass */
    uint32_t number;
} AnnPlace;

typedef struct AnnWildRow {
    AnnTid tid;
    bool dead;
} AnnWildRow;

/* A bit for each ranked row, on both sides. Empty until the first is buried. */
typedef struct AnnTombstones {
    uint32_t *host;
    uint32_t *device;
    size_t n_words;
} AnnTombstones;

typedef struct AnnAddressBook AnnAddressBook;

struct AnnPart {
    AnnPartKind kind;
    AnnFrame frame;
    AnnFlat flat;   /* the rows of any kind but IVF-PQ */
    AnnIvfPq ivfpq; /* an IVF-PQ segment */

    uint32_t n_entries;
    uint32_t n_ranked;
    uint32_t n_wild;
    uint32_t n_dead_ranked;
    uint32_t n_dead_wild;
    AnnTid *tids; /* of ranked rows */
    AnnWildRow *wild;
    AnnTombstones tombstones;
    AnnAddressBook *_Atomic address_book; /* NULL until a mask needs it; free() it when stale */

    AnnSegment segment; /* empty in a log */
    struct {
        AnnPlace *places; /* of each entry */
        size_t entry_capacity;
        size_t row_capacity;
        size_t wild_capacity;
    } log;
};

/* Grows the bitmaps to at least this many rows. */
AnnStatus ann_tombstones_cover(AnnQueue *queue, AnnTombstones *tombstones, size_t n_rows);

#endif
