/* Tests of part.h. A case is a run of CHECKs after begin_case(). */
#ifndef PARTS_SUITE_H
#define PARTS_SUITE_H

#include "engine/part.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* main.c */

/* False if the case is filtered out. */
[[gnu::format(printf, 1, 2)]]
bool begin_case(const char *format, ...);
[[gnu::format(printf, 3, 4)]]
bool fail_case(const char *file, int line, const char *format, ...);
#define CHECK(condition, ...) held((condition) || fail_case(__FILE__, __LINE__, __VA_ARGS__))

/* Lets a CHECK stand as a statement without a warning. */
static inline bool held(bool outcome)
{
    return outcome;
}

/* Checks the queue's status, and clears it. */
bool expect_status(AnnQueue *queue, AnnStatus expected, const char *file, int line);
#define EXPECT(queue, status) expect_status(queue, status, __FILE__, __LINE__)

/* Zeroed. Ends the program where there is no memory. */
void *allocate(size_t count, size_t item_bytes);

extern const AnnMetric METRICS[3];
const char *metric_name(AnnMetric metric);

/* table.c: rows as SQL holds them. A row's TID is its number. */

typedef enum Shape {
    SHAPE_NOISE,
    SHAPE_TOPICS, /* overlapping clusters near a subspace, like embeddings */
    SHAPE_TOPICS_IN_ORDER,
    SHAPE_DUPLICATES, /* a tenth of the rows are one vector */
    SHAPE_IDENTICAL,
    SHAPE_UNEVEN_NORMS,
    SHAPE_OUTLIERS,
    SHAPE_ISLANDS, /* tight clusters, far apart */
    SHAPE_SMALL_INTEGERS,
    SHAPE_ALL_SCALES, /* from subnormal to wild, with zero rows */
} Shape;

typedef struct Recipe {
    AnnMetric metric;
    Shape shape;
    uint32_t dims;
    uint32_t n_rows;
    uint32_t n_queries;
    float scale; /* 0 means 1 */
    float offset;
} Recipe;

typedef struct Table {
    AnnMetric metric;
    uint32_t dims;
    uint32_t n_rows;
    uint32_t n_queries;
    float *values;   /* the rows, then the queries */
    float *prepared; /* the same after ann_row_prepare() */
    AnnRowClass *classes;
    bool *hidden; /* buried, or not yet appended */
} Table;

Table make_table(Recipe recipe);
/* Call after changing values. */
void prepare_table(Table *table);
void free_table(Table *table);
AnnTid tid_of(uint32_t row);
uint32_t row_of(AnnTid tid);

/* What pgvector's operator returns, when it adds in one of N_ORDERS orders. */
#define N_ORDERS 3
double operator_distance(const Table *table, uint32_t row, uint32_t query, int order);

/* parts.c */

typedef struct Build {
    AnnPartKind kind;
    AnnBuildOptions options;
    const atomic_bool *cancelled;
} Build;

/* These three leave failures in the queue. */
AnnSegmentBytes build_bytes(AnnQueue *queue, const Table *table, Build build);
AnnPart *open_bytes(AnnQueue *queue, const Table *table, AnnSegmentBytes bytes);
AnnStatus append_rows(AnnQueue *queue, AnnPart *log, Table *table, uint32_t first, uint32_t count);
/* A segment or log of all the rows. Fails the case and returns NULL if it cannot be made. */
AnnPart *make_part(AnnQueue *queue, Table *table, Build build);
[[gnu::format(printf, 2, 3)]]
void check_description(const AnnPart *part, const char *format, ...);

/* oracle.c */

/* Checks an exact search of each query. Returns how many of the top 10 overlap, on average. */
double check_exact(AnnQueue *queue, const AnnPart *part, const Table *table, uint32_t n_wanted);
/* Checks that the planned effort is approximate and reaches the target, and returns it. */
AnnEffort check_recall(AnnQueue *queue, const AnnPart *part, const Table *table,
                       AnnSearchParams params);

/* faults.c: a device that passes everything on, but for what these ask. */

typedef struct Faults {
    long allocations_left; /* the one after these fails; negative for never */
    long operations_left;  /* then `cancelled` is set; negative for never */
    atomic_bool cancelled;
    long n_operations;
    long n_blocks;
} Faults;

Faults *start_faults(AnnQueue *queue);
void stop_faults(AnnQueue *queue);

void test_bounds(AnnQueue *queue);
void test_recall(AnnQueue *queue);
void test_kmeans(AnnQueue *queue);
void test_graphs(AnnQueue *queue);
void test_options(AnnQueue *queue);
void test_changes(AnnQueue *queue);
void test_failures(AnnQueue *queue);

#endif
