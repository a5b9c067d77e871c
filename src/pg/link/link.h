/* A backend's connection to the engine. Every wait can be cancelled. */
#ifndef ANN_LINK_H
#define ANN_LINK_H

#include "utils/rel.h"

#include "protocol/slots.h"

/* All zero when closed. */
typedef struct AnnLink {
    AnnSlots *slots; /* NULL when closed */
    int socket;
    uint32 id;
    AnnEngineSettings settings; /* this backend's, when it connected */
    char *scratch;
    size_t scratch_bytes;
} AnnLink;

/*
 * Connects, unless it is open, and starts the engine if need be. Returns false if no engine can be
 * had. Raises an error if ann.device is gpu and the engine found none.
 */
bool ann_link_open(AnnLink *link);
void ann_link_close(AnnLink *link);
/* Has it closed when the current memory context goes, which must hold it. */
void ann_link_tie_to_context(AnnLink *link);
/* The one that searches and SQL functions share, opened. NULL if no engine can be had. */
AnnLink *ann_link_of_session(void);

/* An engine that has gone gives ANN_GONE. That, or an error raised meanwhile, closes the link. */
AnnStatus ann_link_call(AnnLink *link, const AnnRequest *request, uint64 *value, AnnError *error);
/* The two halves of a call. Between them the link can only be closed. */
void ann_link_send(AnnLink *link, const AnnRequest *request);
AnnStatus ann_link_await(AnnLink *link, uint64 *value, AnnError *error);
/* Makes the scratch at least this large. Its contents are lost if it grows. */
AnnStatus ann_link_reserve(AnnLink *link, size_t bytes, AnnError *error);
/* Gives back a large scratch. */
void ann_link_trim(AnnLink *link);
bool ann_link_has_hung_up(const AnnLink *link);

/* For work that starts again if the engine stops: false then, and an error for other failures. */
bool ann_link_survives(AnnLink *link, Relation index, const AnnError *error);
/* Raises an engine's failure as an error. index may be NULL. */
[[noreturn]] void ann_link_raise(Relation index, const AnnError *error);

uint32 ann_link_wait_event(void);

#endif
