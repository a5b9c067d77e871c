/* Rows in any encoding, and float64 scores of them. */
#ifndef ANN_CONFORMANCE_CODES_H
#define ANN_CONFORMANCE_CODES_H

#include "suite.h"

typedef struct Coding {
    const char *name;
    AnnEncoding encoding;
    AnnScore score;
} Coding;

extern const Coding CODINGS[10];

/* Bit strings are random whatever the data, but that ties are copies of a few. */
float *random_rows(Coding coding, Data data, size_t n_rows, size_t dims);
AnnFlat pack_codes(Rig rig, AnnEncoding encoding, const float *host_rows, uint32_t n_rows,
                   uint32_t dims);
double true_score(AnnScore score, const float *query, const float *row, size_t dims);
/* Runs body(&(Variant){coding, &cases[i]}) for every coding. */
typedef struct Variant {
    Coding coding;
    const void *shape;
} Variant;
void run_codings(const char *family, const char *name, void (*body)(const void *),
                 const void *shape);

#endif
