/* The threads that answer query slots. */
#ifndef ANN_SERVERS_H
#define ANN_SERVERS_H

#include "protocol/status.h"

AnnStatus ann_servers_start(AnnError *error);
/* The memory file that holds the slots. */
int ann_servers_descriptor(void);
/* Takes back the slots of a connection that has closed. */
void ann_servers_forget(uint32_t connection_id);
/* How long the slowest thread has been on its present batch. */
int64_t ann_servers_longest_wait_ns(void);

#endif
