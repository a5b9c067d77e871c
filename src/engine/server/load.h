/* Brings a resident index up to a manifest, from the bytes that one backend sends. */
#ifndef ANN_LOAD_H
#define ANN_LOAD_H

#include "engine/server/residency.h"

typedef struct AnnLoad AnnLoad;

/*
 * Gives NULL, with no error, if the index is new enough. Otherwise lowers the manifest's byte
 * counts to what is already held. The calling thread must be the one that closes the load.
 */
AnnLoad *ann_load_begin(AnnManifest *manifest, AnnError *error);
/* Returns how many bytes were taken, which leaves out a log entry that is cut short. */
size_t ann_load_data(AnnLoad *load, uint32_t part, AnnStream stream, const void *data, size_t bytes,
                     AnnError *error);
AnnStatus ann_load_commit(AnnLoad *load, AnnError *error);
void ann_load_close(AnnLoad *load);

#endif
