#ifndef ANN_PREFETCH_H
#define ANN_PREFETCH_H

#include <stddef.h>
#include <stdint.h>

#define ANN_CACHE_LINE_BYTES 64

/* Into the nearest cache, since a Zen 5 ignores many of the weaker hints. */
static inline void ann_prefetch_bytes(const void *start, size_t bytes)
{
    for (const char *line = (const char *)start - (uintptr_t)start % ANN_CACHE_LINE_BYTES;
         line < (const char *)start + bytes; line += ANN_CACHE_LINE_BYTES)
        __builtin_prefetch(line);
}

#endif
