#ifndef ANN_PREFETCH_H
#define ANN_PREFETCH_H

#include <stddef.h>
#include <stdint.h>

/* Into the nearest cache, since a Zen 5 ignores many of the weaker hints. */
static inline void ann_prefetch_bytes(const void *start, size_t bytes)
{
    const size_t line_bytes = 64;

    for (const char *line = (const char *)start - (uintptr_t)start % line_bytes;
         line < (const char *)start + bytes; line += line_bytes)
        __builtin_prefetch(line);
}

#endif
