/* Single requests to the engine, for SQL functions. Each raises an error if there is no engine. */
#ifndef ANN_CALLS_H
#define ANN_CALLS_H

#include "utils/rel.h"

#include "protocol/message.h"

void ann_call_prewarm(Relation index);
/* Returns whether it was resident. */
bool ann_call_evict(Relation index);
/* These last until the next request. A resident index's status is followed by a JSON text. */
const AnnIndexStatus *ann_call_index_status(Relation index);
const AnnDeviceStatus *ann_call_device_status(void);

[[noreturn]] void ann_report_no_engine(void);

#endif
