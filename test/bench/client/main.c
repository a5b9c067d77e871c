/*
 * bench-client CONNINFO CONNECTIONS QUERY QUERIES_FILE QUERY_COUNT ANSWERS_FILE
 *
 * Takes one command a line, and answers each with one line:
 *   sql STATEMENT                 runs it on every connection, and rewinds to the first query
 *   run CLIENTS THREADS SECONDS   prints: queries, seconds, median and 99th percentile in us
 *
 * Connections last for a whole sweep, because a new backend is slow until it has mapped the shared
 * buffers that it reads.
 */
#include "client.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_CONNECTIONS 4096

static PGconn *connections[MAX_CONNECTIONS];
static size_t connection_count;

void fail(const char *what, const char *reason)
{
    fprintf(stderr, "bench-client: %s: %s\n", what, reason);
    _exit(1);
}

static void *map_file(const char *path, size_t *bytes)
{
    struct stat status;
    int file = open(path, O_RDWR);
    if (file < 0 || fstat(file, &status) != 0)
        fail(path, strerror(errno));
    *bytes = (size_t)status.st_size;
    void *memory =
        mmap(nullptr, *bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    if (memory == MAP_FAILED)
        fail(path, strerror(errno));
    close(file);
    return memory;
}

static size_t parse_count(char **text, size_t most)
{
    const char *start = *text;
    size_t count = strtoul(start, text, 10);
    if (count < 1 || count > most)
        fail("count out of range", start);
    return count;
}

static void expect_success(PGconn *connection, PGresult *result)
{
    if (PQresultStatus(result) != PGRES_COMMAND_OK)
        fail("statement", PQerrorMessage(connection));
    PQclear(result);
}

static PGconn *connect_and_prepare(const char *conninfo, const char *query)
{
    PGconn *connection = PQconnectdb(conninfo);
    if (PQstatus(connection) != CONNECTION_OK)
        fail("connecting", PQerrorMessage(connection));
    expect_success(connection, PQprepare(connection, STATEMENT_NAME, query, 1, nullptr));
    return connection;
}

static void command_sql(Workload *workload, const char *statement)
{
    for (size_t i = 0; i < connection_count; i++)
        expect_success(connections[i], PQexec(connections[i], statement));
    workload->next_query = 0;
    puts("done");
}

static void command_run(Workload *workload, char *arguments)
{
    size_t clients = parse_count(&arguments, connection_count);
    size_t threads = parse_count(&arguments, clients);
    Measurement result =
        measure(workload, connections, clients, threads, strtod(arguments, nullptr));
    printf("%zu %.6f %.2f %.2f\n", result.query_count, result.seconds, result.median_us,
           result.p99_us);
}

static void serve_commands(Workload *workload)
{
    char *line = nullptr;
    size_t capacity = 0;

    while (getline(&line, &capacity, stdin) > 0) {
        if (strncmp(line, "sql ", 4) == 0)
            command_sql(workload, line + 4);
        else if (strncmp(line, "run ", 4) == 0)
            command_run(workload, line + 4);
        else
            fail("unknown command", line);
        fflush(stdout);
    }
    free(line);
}

int main(int argc, char **argv)
{
    Workload workload = {};
    size_t bytes = 0;

    if (argc != 7)
        fail("usage", "CONNINFO CONNECTIONS QUERY QUERIES_FILE QUERY_COUNT ANSWERS_FILE");
    workload.queries = map_file(argv[4], &bytes);
    workload.query_count = parse_count(&argv[5], bytes);
    workload.query_bytes = bytes / workload.query_count;
    workload.answers = map_file(argv[6], &bytes);
    workload.k = bytes / sizeof(int32_t) / workload.query_count;

    connection_count = parse_count(&argv[2], MAX_CONNECTIONS);
    for (size_t i = 0; i < connection_count; i++)
        connections[i] = connect_and_prepare(argv[1], argv[3]);
    serve_commands(&workload);
    for (size_t i = 0; i < connection_count; i++)
        PQfinish(connections[i]);
    return 0;
}
