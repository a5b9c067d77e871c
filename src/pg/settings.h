/* Configuration parameters. */
#ifndef ANN_SETTINGS_H
#define ANN_SETTINGS_H

#include "utils/rel.h"

#include "protocol/message.h"

extern bool ann_background_maintenance;

void ann_settings_define(void);
AnnEngineSettings ann_engine_settings(void);
/* The session's settings over the index's options. k is left at 0. */
AnnSearchParams ann_search_params(Relation index);
/* How long the persistent kernel stays after a query of this index. 0 if it is not to be used. */
uint32 ann_persistent_lifetime_ms(Relation index);

#endif
