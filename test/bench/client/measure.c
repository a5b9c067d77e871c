/* A few threads each drive several connections, to leave the cores to the server. */
#include "client.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Latencies are counted in buckets 1/256 of a power of two wide. */
#define FINE_BITS 8
#define BUCKET_COUNT (64 << FINE_BITS)

typedef struct {
    PGconn *connection;
    size_t query;
    uint64_t sent_ns;
} Client;

typedef struct {
    pthread_t thread;
    Workload *workload;
    Client *clients;
    size_t client_count;
    uint64_t deadline_ns;
    uint32_t latency_counts[BUCKET_COUNT];
} Driver;

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (memory == nullptr)
        fail("calloc", strerror(errno));
    return memory;
}

static size_t bucket_of(uint64_t ns)
{
    int shift = 63 - __builtin_clzll(ns | 1U << FINE_BITS) - FINE_BITS;
    return ((size_t)shift << FINE_BITS) + (ns >> shift);
}

static double bucket_middle_us(size_t bucket)
{
    size_t shift = bucket >> FINE_BITS > 1 ? (bucket >> FINE_BITS) - 1 : 0;
    return ((double)(bucket - (shift << FINE_BITS)) + 0.5) * (double)(1ULL << shift) / 1e3;
}

static void send_query(Workload *workload, Client *client)
{
    const int binary = 1;
    const int length = (int)workload->query_bytes;

    client->query = atomic_fetch_add(&workload->next_query, 1) % workload->query_count;
    const char *value = workload->queries + client->query * workload->query_bytes;
    client->sent_ns = now_ns();
    if (!PQsendQueryPrepared(client->connection, STATEMENT_NAME, 1, &value, &length, &binary,
                             binary))
        fail("sending a query", PQerrorMessage(client->connection));
}

static void record_answer(Workload *workload, size_t query, const PGresult *result)
{
    if (PQresultStatus(result) != PGRES_TUPLES_OK)
        fail("query", PQresultErrorMessage(result));
    for (size_t rank = 0; rank < workload->k; rank++) {
        uint32_t id = UINT32_MAX;
        if (rank < (size_t)PQntuples(result))
            memcpy(&id, PQgetvalue(result, (int)rank, 0), sizeof(id));
        workload->answers[query * workload->k + rank] = (int32_t)ntohl(id);
    }
}

/* Reads what has arrived, and says whether the query is over. */
static bool receive(Workload *workload, const Client *client)
{
    if (!PQconsumeInput(client->connection))
        fail("receiving", PQerrorMessage(client->connection));
    while (!PQisBusy(client->connection)) {
        PGresult *result = PQgetResult(client->connection);
        if (result == nullptr)
            return true;
        record_answer(workload, client->query, result);
        PQclear(result);
    }
    return false;
}

/* Says whether the client has finished for good. */
static bool serve(Driver *driver, Client *client)
{
    if (!receive(driver->workload, client))
        return false;
    uint64_t now = now_ns();
    driver->latency_counts[bucket_of(now - client->sent_ns)]++;
    if (now >= driver->deadline_ns)
        return true;
    send_query(driver->workload, client);
    return false;
}

static void *drive(void *argument)
{
    Driver *driver = argument;
    struct pollfd *sockets = allocate(driver->client_count, sizeof(*sockets));

    for (size_t i = 0; i < driver->client_count; i++) {
        sockets[i].fd = PQsocket(driver->clients[i].connection);
        sockets[i].events = POLLIN;
        send_query(driver->workload, &driver->clients[i]);
    }
    for (size_t running = driver->client_count; running > 0;) {
        if (poll(sockets, driver->client_count, -1) < 0 && errno != EINTR)
            fail("poll", strerror(errno));
        for (size_t i = 0; i < driver->client_count; i++) {
            if (sockets[i].revents != 0 && serve(driver, &driver->clients[i])) {
                sockets[i].fd = -1;
                running--;
            }
        }
    }
    free(sockets);
    return nullptr;
}

static double percentile_us(const uint32_t *counts, size_t total, double share)
{
    size_t bucket = 0;
    for (size_t seen = counts[0]; (double)seen < share * (double)total;)
        seen += counts[++bucket];
    return bucket_middle_us(bucket);
}

static Measurement summarize(Driver *drivers, size_t driver_count, uint64_t elapsed_ns)
{
    uint32_t *counts = drivers[0].latency_counts;
    size_t total = 0;

    for (size_t bucket = 0; bucket < BUCKET_COUNT; bucket++) {
        for (size_t i = 1; i < driver_count; i++)
            counts[bucket] += drivers[i].latency_counts[bucket];
        total += counts[bucket];
    }
    return (Measurement){
        .query_count = total,
        .seconds = (double)elapsed_ns / 1e9,
        .median_us = percentile_us(counts, total, 0.5),
        .p99_us = percentile_us(counts, total, 0.99),
    };
}

Measurement measure(Workload *workload, PGconn **connections, size_t connection_count,
                    size_t thread_count, double seconds)
{
    Client *clients = allocate(connection_count, sizeof(*clients));
    Driver *drivers = allocate(thread_count, sizeof(*drivers));
    uint64_t start_ns = now_ns();

    for (size_t i = 0; i < connection_count; i++)
        clients[i].connection = connections[i];
    for (size_t i = 0; i < thread_count; i++) {
        size_t first = i * connection_count / thread_count;
        drivers[i].workload = workload;
        drivers[i].clients = clients + first;
        drivers[i].client_count = (i + 1) * connection_count / thread_count - first;
        drivers[i].deadline_ns = start_ns + (uint64_t)(seconds * 1e9);
        int error = pthread_create(&drivers[i].thread, nullptr, drive, &drivers[i]);
        if (error != 0)
            fail("pthread_create", strerror(error));
    }
    for (size_t i = 0; i < thread_count; i++)
        pthread_join(drivers[i].thread, nullptr);

    Measurement measurement = summarize(drivers, thread_count, now_ns() - start_ns);
    free(drivers);
    free(clients);
    return measurement;
}
