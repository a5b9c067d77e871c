/* Reads a fuzzer's input as values. Beyond its end, all bytes are zero. */
#ifndef FUZZ_INPUT_H
#define FUZZ_INPUT_H

#include <string.h>

#include "protocol/types.h"

typedef struct Input {
    const uint8_t *next;
    size_t left;
} Input;

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void take_bytes(Input *input, void *to, size_t bytes)
{
    size_t taken = ANN_MIN(bytes, input->left);

    memset(to, 0, bytes);
    if (taken > 0)
        memcpy(to, input->next, taken);
    input->next += taken;
    input->left -= taken;
}

/* Of one to four bytes. */
static inline uint32_t take_number(Input *input, size_t bytes)
{
    uint32_t number = 0;

    take_bytes(input, &number, bytes);
    return number;
}

/* Repeatable, and between -1 and 1. */
static inline float sample_value(size_t position)
{
    uint32_t bits = (uint32_t)position * 0x9E3779B1U;

    return (float)((bits ^ bits >> 15) * 0x85EBCA77U >> 8) * 0x1p-23F - 1;
}

#endif
