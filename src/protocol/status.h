/* How code below src/pg reports failure. */
#ifndef ANN_STATUS_H
#define ANN_STATUS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum AnnStatus : uint32_t {
    ANN_OK = 0,
    ANN_NO_MEMORY,    /* an allocation failed or a limit was reached; the device still works */
    ANN_NO_DEVICE,    /* the requested device is absent */
    ANN_DEVICE_FAULT, /* the device can no longer be trusted */
    ANN_CORRUPT,      /* stored bytes make no sense */
    ANN_INVALID,      /* a request makes no sense */
    ANN_CANCELLED,
    ANN_STALE,     /* the engine's copy of an index is behind its pages */
    ANN_TOO_LARGE, /* the answer needs more room than was offered */
    ANN_GONE,      /* the other side, or a build or segment that it held, is gone */
} AnnStatus;

typedef struct AnnError {
    AnnStatus status;
    char message[252];
} AnnError;

/* Records a failure unless an earlier one is there, and returns the recorded status. */
[[gnu::format(printf, 3, 4)]]
AnnStatus ann_fail(AnnError *error, AnnStatus status, const char *format, ...);

#ifdef __cplusplus
}
#endif

#endif
