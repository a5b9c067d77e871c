/* What the status views show. */
#ifndef ANN_REPORT_H
#define ANN_REPORT_H

#include "protocol/message.h"

#define ANN_PART_REPORT_BYTES 512
#define ANN_INDEX_REPORT_BYTES                                                                     \
    (sizeof(AnnIndexStatus) + (size_t)ANN_MAX_PARTS * ANN_PART_REPORT_BYTES)

void ann_report_device(const AnnEngineStart *start, AnnDeviceStatus *status);
/* The status is followed by a JSON text, within ANN_INDEX_REPORT_BYTES. */
void ann_report_index(const AnnIndexKey *key, AnnIndexStatus *status);

#endif
