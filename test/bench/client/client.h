/* The benchmark's load generator: closed-loop clients that send prepared binary queries. */
#ifndef BENCH_CLIENT_H
#define BENCH_CLIENT_H

#include <libpq-fe.h>
#include <stddef.h>
#include <stdint.h>

#define STATEMENT_NAME "search"

typedef struct {
    const char *queries; /* each in the column type's binary format */
    size_t query_count;
    size_t query_bytes;
    int32_t *answers; /* k ids a query, padded with -1; the driving program reads them */
    size_t k;
    _Atomic size_t next_query;
} Workload;

typedef struct {
    size_t query_count;
    double seconds;
    double median_us;
    double p99_us;
} Measurement;

/* Keeps one query in flight on each connection for so long. */
Measurement measure(Workload *workload, PGconn **connections, size_t connection_count,
                    size_t thread_count, double seconds);

[[noreturn]] void fail(const char *what, const char *reason);

#endif
