#ifndef ANN_CLOCK_H
#define ANN_CLOCK_H

#include <stdint.h>
#include <time.h>

#define ANN_NS_PER_US INT64_C(1000)
#define ANN_NS_PER_MS INT64_C(1000000)
#define ANN_NS_PER_S INT64_C(1000000000)

static inline int64_t ann_clock_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * ANN_NS_PER_S + now.tv_nsec;
}

#endif
