#include "engine/server/connection.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine/server/servers.h"
#include "protocol/slots.h"

static void *serve(void *argument)
{
    AnnConnection *connection = argument;
    AnnRequest request;

    while (ann_message_receive(connection->socket, &request, sizeof(request), nullptr)) {
        AnnReply reply = {};

        reply.value = ann_request_serve(connection, &request, &reply.error);

        bool has_region = request.kind == ANN_REQUEST_SCRATCH && connection->scratch.data;

        if (!ann_message_send(connection->socket, &reply, sizeof(reply),
                              has_region ? connection->scratch.descriptor : -1))
            break;
    }
    /* Wakes the main thread, if it was a bad message and not a hang-up that ended the loop. */
    shutdown(connection->socket, SHUT_RDWR);
    ann_request_abandon_all(connection);
    ann_servers_forget(connection->id);
    ann_connection_put(connection);
    return nullptr;
}

static bool greet(int socket, const AnnEngineStart *start, const AnnError *start_error)
{
    AnnGreeting greeting = {ANN_PROTOCOL_VERSION, (uint32_t)socket, start->settings, *start_error};
    bool is_serving = start_error->status == ANN_OK && socket <= ANN_MAX_CONNECTION_ID;

    return ann_message_send(socket, &greeting, sizeof(greeting),
                            is_serving ? ann_servers_descriptor() : -1) &&
           is_serving;
}

AnnConnection *ann_connection_start(int socket, const AnnEngineStart *start,
                                    const AnnError *start_error)
{
    AnnConnection *connection = calloc(1, sizeof(*connection));
    pthread_t thread;

    if (connection) {
        connection->socket = socket;
        /* Unique for as long as it matters: the socket closes after its slots are taken back. */
        connection->id = (uint32_t)socket;
        connection->start = start;
        connection->n_users = 2;
    }
    if (!connection || !greet(socket, start, start_error) ||
        pthread_create(&thread, nullptr, serve, connection) != 0) {
        free(connection);
        close(socket);
        return nullptr;
    }
    pthread_detach(thread);
    return connection;
}

void ann_connection_put(AnnConnection *connection)
{
    if (atomic_fetch_sub(&connection->n_users, 1) == 1) {
        close(connection->socket);
        free(connection);
    }
}
