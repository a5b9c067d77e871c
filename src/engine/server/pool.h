/* A device with its memory budget and its idle queues. */
#ifndef ANN_POOL_H
#define ANN_POOL_H

#include <pthread.h>
#include <stdatomic.h>

#include "device/device.h"
#include "protocol/message.h"

#define ANN_POOL_QUEUES 32

typedef struct AnnLoan {
    const AnnQueue *queue;
    int64_t since_ns;
} AnnLoan;

typedef struct AnnPool {
    const AnnDevice *device;
    size_t limit_bytes;
    atomic_size_t used_bytes;
    atomic_size_t building_bytes; /* the share of that which no eviction can free */
    pthread_mutex_t queue_lock;
    pthread_cond_t queue_returned;
    AnnQueue *idle_queues[ANN_POOL_QUEUES];
    uint32_t n_idle_queues;
    uint32_t n_queues;
    AnnLoan loans[ANN_POOL_QUEUES]; /* those that should be short */
    uint32_t n_loans;
} AnnPool;

AnnStatus ann_pools_open(const AnnEngineStart *start, AnnError *error);
/* The GPU where one is in use, and otherwise the same as the host pool. */
AnnPool *ann_pool_primary(void);
AnnPool *ann_pool_host(void);

bool ann_pool_try_charge(AnnPool *pool, size_t bytes);
void ann_pool_refund(AnnPool *pool, size_t bytes);
AnnStatus ann_pool_refuse(const AnnPool *pool, size_t bytes, AnnError *error);

/*
 * Queues own scratch memory, so there are few and a thread may wait for one. It must not wait for
 * a second or for a backend while it holds one, nor for a queue while it holds an index's lock.
 */
AnnQueue *ann_pool_borrow_queue(AnnPool *pool);
/* The same for training, which may take any time. */
AnnQueue *ann_pool_borrow_queue_for_long(AnnPool *pool);
AnnStatus ann_pool_return_queue(AnnPool *pool, AnnQueue *queue, AnnError *error);

/* How long the GPU has been on its oldest short task. A CPU does not hang, but may be slow. */
int64_t ann_pools_longest_wait_ns(void);

/* Releases device memory through a borrowed queue. */
void ann_pool_release(AnnPool *pool, void *block);

/* Moves a queue's failure to error. A device fault ends the engine, which gets a fresh start. */
AnnStatus ann_queue_collect(AnnQueue *queue, AnnError *error);

#endif
