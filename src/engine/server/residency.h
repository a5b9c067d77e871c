/* The indexes that devices hold, and their eviction. */
#ifndef ANN_RESIDENCY_H
#define ANN_RESIDENCY_H

#include "engine/part.h"
#include "engine/server/pool.h"

typedef struct AnnResidentPart {
    AnnPartSummary held;
    AnnPart *part;
    size_t charged_bytes;
} AnnResidentPart;

typedef struct AnnResident {
    AnnIndexKey key;
    char path[ANN_PATH_BYTES];
    atomic_uint_least64_t n_searches;

    /* Held by the one connection that is loading, for as long as that takes. */
    pthread_mutex_t load_lock;

    /* Searches share this lock. Changing what follows takes it and load_lock. */
    pthread_rwlock_t lock;
    AnnPool *pool;
    uint64_t version; /* 0 while nothing is loaded */
    uint32_t dims;
    uint32_t n_parts;
    AnnResidentPart parts[ANN_MAX_PARTS];

    /* These belong to the table. */
    struct AnnResident *next;
    uint32_t n_users;
    uint64_t last_use;
} AnnResident;

/* NULL if it is not there. It cannot be evicted until it is put back. */
AnnResident *ann_resident_get(const AnnIndexKey *key);
/* Adds an empty one if need be. NULL if out of memory. */
AnnResident *ann_resident_get_or_add(const AnnManifest *manifest);
void ann_resident_put(AnnResident *resident);

/* Frees a part and refunds its memory. Needs no queue of the caller's. */
void ann_resident_part_drop(AnnPool *pool, AnnResidentPart *part);
/* Frees all its parts. The caller holds load_lock. */
void ann_resident_unload(AnnResident *resident);

/* Charges the pool, evicting the least recently used indexes to make room. */
AnnStatus ann_residency_charge(AnnPool *pool, size_t bytes, AnnError *error);
/* Evicts the indexes whose files are gone. */
void ann_residency_sweep(void);

#endif
