/* One backend's connection, served by a thread of its own. */
#ifndef ANN_CONNECTION_H
#define ANN_CONNECTION_H

#include "engine/server/builds.h"
#include "engine/server/load.h"
#include "engine/server/region.h"

typedef struct AnnConnection {
    int socket;
    uint32_t id;
    const AnnEngineStart *start;
    atomic_bool hung_up; /* set by the main thread, to stop a build that nobody waits for */
    atomic_uint n_users; /* the main thread and its own */

    AnnRegion scratch;
    bool scratch_is_pinned;
    AnnLoad *load;
    AnnBuild *build;
    AnnBuilt built;
} AnnConnection;

/* Greets the backend and starts serving it. Takes over the socket. NULL on failure. */
AnnConnection *ann_connection_start(int socket, const AnnEngineStart *start,
                                    const AnnError *start_error);
void ann_connection_put(AnnConnection *connection);

/* Carries out one request, and returns the reply's value. */
uint64_t ann_request_serve(AnnConnection *connection, const AnnRequest *request, AnnError *error);
/* Frees whatever unfinished requests left with the connection. */
void ann_request_abandon_all(AnnConnection *connection);

#endif
