#include "postgres.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/latch.h"
#include "utils/wait_event.h"

#include "pg/interrupts.h"
#include "pg/link/link.h"
#include "pg/link/supervisor.h"
#include "pg/settings.h"
#include "pg/store/page.h"
#include "protocol/clock.h"

#define SMALL_SCRATCH_BYTES ((size_t)512 << 10)

#define CONNECT_PAUSE_MS 2
#define CONNECT_TIMEOUT_NS (10 * ANN_NS_PER_S)
/* Supervisors that leave without serving: their engine cannot run, or an old one has the lock. */
#define MAX_SUPERVISORS 5
#define SUPERVISOR_PAUSE_MS 50
/* After a reload, how long the supervisor may take to replace the engine. */
#define NEW_SETTINGS_TIMEOUT_NS (500 * ANN_NS_PER_MS)
#define RETRY_AFTER_NS (2 * ANN_NS_PER_S)

static AnnLink session_link;
static int64 retry_at_ns;

uint32 ann_link_wait_event(void)
{
#if PG_VERSION_NUM >= 170000
    static uint32 event;

    if (event == 0)
        event = WaitEventExtensionNew("AnnEngine");
    return event;
#else
    return PG_WAIT_EXTENSION;
#endif
}

/* Needs no time limit: the supervisor ends an engine that stops responding. */
static bool receive(int socket, void *message, size_t bytes, int *descriptor)
{
    const int events = WL_LATCH_SET | WL_SOCKET_READABLE | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH;

    while (
        !(WaitLatchOrSocket(MyLatch, events, socket, ANN_YIELD_INTERVAL_MS, ann_link_wait_event()) &
          WL_SOCKET_READABLE)) {
        ResetLatch(MyLatch);
        ann_check_for_interrupts();
    }
    return ann_message_receive(socket, message, bytes, descriptor);
}

/* Closes the descriptor. NULL on failure. */
static void *map_region(int descriptor, size_t bytes)
{
    if (descriptor < 0)
        return nullptr;

    void *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);

    close(descriptor);
    /* cppcheck-suppress memleak */
    return data == MAP_FAILED ? nullptr : data;
}

static bool connect_once(AnnLink *link, AnnGreeting *greeting)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = ANN_SOCKET_PATH};
    int descriptor = -1;

    ReserveExternalFD();
    link->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    PG_TRY();
    {
        if (link->socket >= 0 &&
            connect(link->socket, (struct sockaddr *)&address, sizeof(address)) == 0 &&
            receive(link->socket, greeting, sizeof(*greeting), &descriptor))
            link->slots = map_region(descriptor, sizeof(AnnSlots));
    }
    PG_FINALLY();
    {
        if (!link->slots) {
            if (link->socket >= 0)
                close(link->socket);
            ReleaseExternalFD();
        }
    }
    PG_END_TRY();
    link->id = greeting->connection_id;
    return greeting->protocol_version != 0;
}

static bool has_stopped(BackgroundWorkerHandle *supervisor)
{
    pid_t pid;

    return GetBackgroundWorkerPid(supervisor, &pid) == BGWH_STOPPED;
}

static bool await_greeting(AnnLink *link, AnnGreeting *greeting)
{
    int64 deadline_ns = ann_clock_ns() + CONNECT_TIMEOUT_NS;
    BackgroundWorkerHandle *supervisor = nullptr;
    int n_requests = 0;

    *greeting = (AnnGreeting){};
    while (!connect_once(link, greeting)) {
        if (ann_clock_ns() > deadline_ns)
            return false;
        if (supervisor && !has_stopped(supervisor)) {
            ann_pause_ms(CONNECT_PAUSE_MS);
        } else if (supervisor) {
            supervisor = nullptr;
            ann_pause_ms(SUPERVISOR_PAUSE_MS);
        } else if (n_requests++ == MAX_SUPERVISORS) {
            return false;
        } else if (!(supervisor = ann_supervisor_request())) {
            /* Other backends' requests for the same thing may be what fills the slots. */
            ann_pause_ms(SUPERVISOR_PAUSE_MS);
        }
    }
    return true;
}

static bool have_settings(const AnnEngineSettings *settings)
{
    AnnEngineSettings own = ann_engine_settings();

    return memcmp(&own, settings, sizeof(own)) == 0;
}

static void check_greeting(AnnLink *link, const AnnGreeting *greeting)
{
    if (greeting->protocol_version != ANN_PROTOCOL_VERSION) {
        ann_link_close(link);
        ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                        errmsg("the running ann engine is of another version than this library"),
                        errhint("Restart the server after installing a new version of ann.")));
    }
    if (greeting->error.status == ANN_NO_DEVICE)
        ann_link_raise(nullptr, &greeting->error);
}

bool ann_link_open(AnnLink *link)
{
    AnnGreeting greeting;

    if (link->slots && have_settings(&link->settings))
        return true;
    ann_link_close(link);

    int64 start_ns = ann_clock_ns();

    if (!IsUnderPostmaster || start_ns < retry_at_ns)
        return false;
    while (await_greeting(link, &greeting)) {
        if (have_settings(&greeting.settings) ||
            ann_clock_ns() > start_ns + NEW_SETTINGS_TIMEOUT_NS) {
            check_greeting(link, &greeting);
            break;
        }
        ann_link_close(link);
        ann_pause_ms(CONNECT_PAUSE_MS);
    }
    link->settings = ann_engine_settings();
    if (link->slots)
        return true;
    retry_at_ns = ann_clock_ns() + RETRY_AFTER_NS;
    ereport(WARNING, (errcode(ERRCODE_INSUFFICIENT_RESOURCES),
                      errmsg("the ann engine is not available, so searches read the table"),
                      errhint("It needs a free slot under max_worker_processes. The server log "
                              "has any other cause.")));
    return false;
}

static void unmap_scratch(AnnLink *link)
{
    if (link->scratch)
        munmap(link->scratch, link->scratch_bytes);
    link->scratch = nullptr;
    link->scratch_bytes = 0;
}

void ann_link_close(AnnLink *link)
{
    if (!link->slots)
        return;
    unmap_scratch(link);
    munmap(link->slots, sizeof(AnnSlots));
    close(link->socket);
    ReleaseExternalFD();
    *link = (AnnLink){};
}

static void close_link(void *link)
{
    ann_link_close(link);
}

void ann_link_tie_to_context(AnnLink *link)
{
    MemoryContextCallback *callback = palloc(sizeof(*callback));

    *callback = (MemoryContextCallback){.func = close_link, .arg = link};
    MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
}

AnnLink *ann_link_of_session(void)
{
    return ann_link_open(&session_link) ? &session_link : nullptr;
}

void ann_link_send(AnnLink *link, const AnnRequest *request)
{
    if (link->slots && !ann_message_send(link->socket, request, sizeof(*request), -1))
        ann_link_close(link);
}

static bool receive_reply(AnnLink *link, AnnReply *reply, int *descriptor)
{
    volatile bool is_answered = false;

    /* A reply that nobody waited for would be taken for the next one's. */
    PG_TRY();
    {
        is_answered = link->slots && receive(link->socket, reply, sizeof(*reply), descriptor);
    }
    PG_FINALLY();
    {
        if (!is_answered)
            ann_link_close(link);
    }
    PG_END_TRY();
    return is_answered;
}

static AnnStatus await(AnnLink *link, uint64 *value, int *descriptor, AnnError *error)
{
    AnnReply reply;

    if (!receive_reply(link, &reply, descriptor))
        return ann_fail(error, ANN_GONE, "the engine stopped");
    if (reply.error.status != ANN_OK)
        return ann_fail(error, reply.error.status, "%.*s", (int)sizeof(reply.error.message),
                        reply.error.message);
    if (value)
        *value = reply.value;
    return ANN_OK;
}

AnnStatus ann_link_await(AnnLink *link, uint64 *value, AnnError *error)
{
    return await(link, value, nullptr, error);
}

AnnStatus ann_link_call(AnnLink *link, const AnnRequest *request, uint64 *value, AnnError *error)
{
    ann_link_send(link, request);
    return ann_link_await(link, value, error);
}

static AnnStatus replace_scratch(AnnLink *link, size_t bytes, AnnError *error)
{
    AnnRequest request = {.kind = ANN_REQUEST_SCRATCH, .bytes = bytes};
    int descriptor = -1;

    unmap_scratch(link);
    ann_link_send(link, &request);
    if (await(link, nullptr, &descriptor, error) != ANN_OK || bytes == 0)
        return error->status;
    if (!(link->scratch = map_region(descriptor, bytes)))
        return ann_fail(error, ANN_NO_MEMORY, "could not map %zu bytes of shared memory", bytes);
    link->scratch_bytes = bytes;
    return ANN_OK;
}

AnnStatus ann_link_reserve(AnnLink *link, size_t bytes, AnnError *error)
{
    if (bytes <= link->scratch_bytes)
        return ANN_OK;
    return replace_scratch(link, Max(bytes, SMALL_SCRATCH_BYTES), error);
}

void ann_link_trim(AnnLink *link)
{
    AnnError ignored = {};

    if (link->scratch_bytes > SMALL_SCRATCH_BYTES)
        replace_scratch(link, 0, &ignored);
}

bool ann_link_has_hung_up(const AnnLink *link)
{
    struct pollfd event = {.fd = link->socket, .events = POLLIN};

    return poll(&event, 1, 0) > 0;
}

bool ann_link_survives(AnnLink *link, Relation index, const AnnError *error)
{
    if (error->status == ANN_GONE)
        ann_link_close(link);
    else if (error->status != ANN_OK)
        ann_link_raise(index, error);
    return error->status == ANN_OK;
}

void ann_link_raise(Relation index, const AnnError *error)
{
    if (error->status == ANN_CORRUPT && index)
        ann_report_damage(index, psprintf("The engine reports: %s.", error->message));
    if (error->status == ANN_NO_DEVICE)
        ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                        errmsg("ann.device is \"gpu\", but there is no usable GPU"),
                        errdetail_internal("%s", error->message),
                        errhint("Set ann.device to \"auto\" or \"cpu\" and reload the server.")));
    ereport(ERROR,
            (errcode(error->status == ANN_NO_MEMORY ? ERRCODE_OUT_OF_MEMORY : ERRCODE_SYSTEM_ERROR),
             errmsg("the ann engine failed: %s", error->message)));
    pg_unreachable();
}
