/* The conformance suite: every device is held to float64 maths and to the plain C reference. */
#ifndef ANN_CONFORMANCE_SUITE_H
#define ANN_CONFORMANCE_SUITE_H

#include "device/formulas.h"

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

/* A device and a queue on it. */
typedef struct Rig {
    const AnnDevice *device;
    AnnQueue *queue;
} Rig;

/* Set while a case runs. */
extern Rig tested;
extern Rig reference;

/* case.c: cases, and memory that lasts until the case ends */

typedef struct Tally {
    unsigned passed;
    unsigned failed;
    unsigned skipped;
} Tally;

extern Tally tally;
extern const char *case_filter;

/* Runs a case with fresh queues and a seed taken from its name, unless the filter excludes it. */
void run_case(const char *family, const char *name, void (*body)(const void *), const void *input);

#define RUN_CASES(family, body, cases)                                                             \
    for (size_t i_ = 0; i_ < LENGTH(cases); i_++)                                                  \
    run_case(family, (cases)[i_].name, body, &(cases)[i_])

/* Fails the case and prints its first message. Returns false. */
[[gnu::format(printf, 1, 2)]]
bool fail(const char *format, ...);

#define EXPECT(condition, ...) ((condition) ? true : fail(__VA_ARGS__))

/* Zeroed. */
void *host_array(size_t count, size_t size);
/* Poisoned, so that anything an operation leaves unwritten shows. */
void *device_array(Rig rig, size_t count, size_t size);
void *to_device(Rig rig, const void *host, size_t count, size_t size);
void *to_host(Rig rig, const void *block, size_t count, size_t size);

#define POISON_BYTE 0xff

/* data.c: seeded inputs, and float64 maths */

typedef enum Data {
    DATA_NORMAL,
    DATA_TINY,      /* squares near the bottom of float32's range */
    DATA_VANISHING, /* squares, and some values, underflow */
    DATA_HUGE,      /* norms near the contract's limit */
    DATA_UNEVEN,    /* scales vary widely between rows, and within them */
    DATA_OFFSET,    /* far from the origin, so scores cancel */
    DATA_TIES,      /* copies of a few vectors of small integers, whose sums are exact */
    DATA_NEAR_TIES, /* the same, moved by less than halves can tell */
    DATA_FADING,    /* values shrink along a row, as they do on principal axes */
} Data;

void seed_random(const char *name);
uint32_t random_below(uint32_t limit);
float *random_matrix(Data data, size_t n_rows, size_t width);
/* A bitmap with about that many bits in 100 set, or NULL for none. */
uint32_t *random_bitmap(size_t n_bits, uint32_t percent);
bool bit_is_set(const uint32_t *bitmap, size_t bit);

double exact_dot(const float *a, const float *b, size_t width);
double exact_norm(const float *a, size_t width);
double exact_score(AnnScore score, const float *query, const float *row, size_t width);

/* hits.c: what any search must return */

typedef enum Presence {
    ROW_EXCLUDED,
    ROW_OPTIONAL, /* its list is within rounding of being probed */
    ROW_ELIGIBLE,
} Presence;

typedef struct Expected {
    Presence presence;
    double lowest_key;
    double highest_key;
    uint32_t twin; /* an earlier row that must have the same key, or ANN_NO_ROW */
} Expected;

/* Checks one query's hits against each row's expectation, and against the reference's hits. */
bool check_hits(const AnnHit *hits, const AnnHit *reference_hits, uint32_t k, const Expected *rows,
                uint32_t n_rows);
/* For each row, the nearest earlier row with the same bytes, or ANN_NO_ROW. */
uint32_t *find_twins(const float *rows, uint32_t n_rows, uint32_t width);

/* The families of cases. */
void test_memory(void);
void test_matrices(void);
void test_kmeans(void);
void test_flat(void);
void test_pq(void);
void test_codes(void);
void test_edges(void);
void test_walks(void);

#endif
