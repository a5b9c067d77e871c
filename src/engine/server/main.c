/*
 * ann-engine: the one process of a cluster that owns the device. Its supervisor, a background
 * worker, starts it in the data directory with the descriptors that message.h names.
 */
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine/server/connection.h"
#include "engine/server/servers.h"
#include "protocol/clock.h"

#define STUCK_NS (30 * ANN_NS_PER_S)
#define SWEEP_SECONDS 2
#define ACCEPT_PAUSE_US 10000

static AnnEngineStart start;
static AnnError start_error;

/* There is nothing to save. Dying by a signal would look like a crash to a postmaster at PID 1. */
static void leave(int)
{
    _exit(0);
}

static void set_up_process(void)
{
    struct rlimit files;
    sigset_t none;

    (void)signal(SIGTERM, leave);
    (void)signal(SIGQUIT, leave);
    (void)signal(SIGINT, SIG_IGN);
    (void)signal(SIGHUP, SIG_IGN);
    (void)signal(SIGPIPE, SIG_IGN);
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);

    /* Each backend costs two descriptors. */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* Echoes the supervisor's checks while searches and transfers make progress, and leaves when it
 * does. */
static void *answer_supervisor(void *)
{
    char check;

    while (ann_message_receive(ANN_ENGINE_SUPERVISOR_FD, &check, 1, nullptr))
        if (ann_servers_longest_wait_ns() < STUCK_NS && ann_pools_longest_wait_ns() < STUCK_NS)
            ann_message_send(ANN_ENGINE_SUPERVISOR_FD, &check, 1, -1);
    _exit(0);
}

static void *sweep(void *)
{
    for (;;) {
        sleep(SWEEP_SECONDS);
        ann_residency_sweep();
    }
    return nullptr;
}

static void admit(int poller)
{
    int socket = accept4(ANN_ENGINE_LISTEN_FD, nullptr, nullptr, SOCK_CLOEXEC);

    if (socket < 0) {
        usleep(ACCEPT_PAUSE_US);
        return;
    }

    AnnConnection *connection = ann_connection_start(socket, &start, &start_error);
    struct epoll_event event = {.events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = connection};

    if (connection && epoll_ctl(poller, EPOLL_CTL_ADD, socket, &event) != 0)
        ann_connection_put(connection);
}

/* Connections' own threads may be deep in a build, so hang-ups are noticed here. */
static void watch_connections(void)
{
    int poller = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = nullptr};

    if (poller < 0 || epoll_ctl(poller, EPOLL_CTL_ADD, ANN_ENGINE_LISTEN_FD, &event) != 0) {
        perror("ann-engine: epoll");
        return;
    }
    for (;;) {
        if (epoll_wait(poller, &event, 1, -1) != 1)
            continue;

        AnnConnection *connection = event.data.ptr;

        if (connection) {
            atomic_store(&connection->hung_up, true);
            ann_connection_put(connection);
        } else {
            admit(poller);
        }
    }
}

int main(void)
{
    pthread_t thread;

    set_up_process();
    if (!ann_message_receive(ANN_ENGINE_SUPERVISOR_FD, &start, sizeof(start), nullptr) ||
        start.protocol_version != ANN_PROTOCOL_VERSION) {
        (void)fputs("ann-engine is started by the ann extension of the same version\n", stderr);
        return 2;
    }
    if (pthread_create(&thread, nullptr, answer_supervisor, nullptr) != 0 ||
        pthread_create(&thread, nullptr, sweep, nullptr) != 0)
        _exit(1);
    /* Without a device the engine stays, to tell each backend why. */
    if (ann_pools_open(&start, &start_error) == ANN_OK)
        ann_servers_start(&start_error);
    watch_connections();
    _exit(1);
}
