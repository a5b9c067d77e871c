/*
 * The engine is a program of its own, because a worker's crash would restart every connection. The
 * supervisor owns the listening socket, so backends that connect during a restart simply wait.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libpq/pqsignal.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/guc.h"
#include "utils/wait_event.h"

#include "pg/link/supervisor.h"
#include "pg/settings.h"
#include "protocol/clock.h"

#define CHECK_INTERVAL_MS 1000
#define MAX_UNANSWERED_CHECKS 10
/* So many faults, each within the window of the one before, and the GPU counts as broken. */
#define MAX_FAULTS 3
#define FAULT_WINDOW_NS (60 * ANN_NS_PER_S)
#define EXIT_COULD_NOT_RUN 127

typedef enum Outcome {
    OUTCOME_SHUTDOWN,
    OUTCOME_NEW_SETTINGS,
    OUTCOME_EXITED,
    OUTCOME_HUNG,
} Outcome;

static volatile pid_t engine_pid;
static int lock_file = -1;
static int listener = -1;

BackgroundWorker ann_worker_template(const char *function, const char *type)
{
    /* Any later start time would leave standbys without one. */
    BackgroundWorker worker = {.bgw_flags = BGWORKER_SHMEM_ACCESS,
                               .bgw_start_time = BgWorkerStart_ConsistentState,
                               .bgw_restart_time = BGW_NEVER_RESTART,
                               .bgw_library_name = "$libdir/ann"};

    strlcpy(worker.bgw_function_name, function, sizeof(worker.bgw_function_name));
    strlcpy(worker.bgw_name, type, sizeof(worker.bgw_name));
    strlcpy(worker.bgw_type, type, sizeof(worker.bgw_type));
    return worker;
}

BackgroundWorkerHandle *ann_supervisor_request(void)
{
    BackgroundWorker worker = ann_worker_template("ann_supervisor_main", "ann supervisor");
    BackgroundWorkerHandle *handle;

    return RegisterDynamicBackgroundWorker(&worker, &handle) ? handle : nullptr;
}

/* Safe in a signal handler. An orphan would pass to the postmaster where that is PID 1. */
static int stop_engine(void)
{
    pid_t pid = engine_pid;
    int status = 0;

    if (pid > 0) {
        kill(pid, SIGKILL);
        while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
        }
        engine_pid = 0;
    }
    return status;
}

static void on_worker_exit(int code, Datum argument)
{
    unlink(ANN_SOCKET_PATH);
    stop_engine();
}

static void on_crash_exit(SIGNAL_ARGS)
{
    stop_engine();
    _exit(2);
}

/* The engine inherits the lock, so a new supervisor also waits for an old engine to die. */
static bool take_lock(void)
{
    lock_file = open(ANN_LOCK_PATH, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (lock_file < 0)
        ereport(ERROR, (errcode_for_file_access(),
                        errmsg("could not open file \"%s\": %m", ANN_LOCK_PATH)));
    return flock(lock_file, LOCK_EX | LOCK_NB) == 0;
}

static void start_listening(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = ANN_SOCKET_PATH};

    unlink(ANN_SOCKET_PATH);
    listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof(address)) != 0 ||
        chmod(ANN_SOCKET_PATH, S_IRUSR | S_IWUSR) != 0 || listen(listener, MaxBackends) != 0)
        ereport(ERROR, (errcode_for_socket_access(),
                        errmsg("could not listen on \"%s\": %m", ANN_SOCKET_PATH)));
}

/* In the child, with all signals blocked until the engine has set its own handlers. */
static void become_engine(const char *program, int control)
{
    const int first_free = ANN_ENGINE_LOCK_FD + 1;
    int moved[] = {fcntl(listener, F_DUPFD, first_free), fcntl(control, F_DUPFD, first_free),
                   fcntl(lock_file, F_DUPFD, first_free)};

    dup2(moved[0], ANN_ENGINE_LISTEN_FD);
    dup2(moved[1], ANN_ENGINE_SUPERVISOR_FD);
    dup2(moved[2], ANN_ENGINE_LOCK_FD);
    for (int descriptor = first_free; descriptor < FD_SETSIZE; descriptor++)
        close(descriptor);
    /* The engine runs BLAS inside its own threads, which must not spin against backends. */
    setenv("OPENBLAS_NUM_THREADS", "1", true);
    setenv("OMP_WAIT_POLICY", "passive", false);
    execl(program, "ann-engine", nullptr);
    perror(program);
    _exit(EXIT_COULD_NOT_RUN);
}

static int start_engine(const AnnEngineStart *start)
{
    char program[MAXPGPATH];
    int sockets[2];
    sigset_t all;

    snprintf(program, sizeof(program), "%s/ann-engine", pkglib_path);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0)
        ereport(ERROR, (errcode_for_socket_access(), errmsg("could not create a socket: %m")));
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, nullptr);
    engine_pid = fork();
    if (engine_pid == 0)
        become_engine(program, sockets[1]);
    BackgroundWorkerUnblockSignals();
    if (engine_pid < 0)
        ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_RESOURCES),
                        errmsg("could not start the ann engine: %m")));
    close(sockets[1]);
    ann_message_send(sockets[0], start, sizeof(*start), -1);
    return sockets[0];
}

static bool reload_changes(const AnnEngineSettings *running)
{
    ConfigReloadPending = false;
    ProcessConfigFile(PGC_SIGHUP);

    AnnEngineSettings settings = ann_engine_settings();

    return memcmp(&settings, running, sizeof(settings)) != 0;
}

static Outcome watch_engine(int control, const AnnEngineSettings *settings)
{
    int n_unanswered = 0;
    char check = 0;

    for (;;) {
        int events = WaitLatchOrSocket(
            MyLatch, WL_LATCH_SET | WL_SOCKET_READABLE | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, control,
            CHECK_INTERVAL_MS, PG_WAIT_EXTENSION);

        ResetLatch(MyLatch);
        if (ShutdownRequestPending)
            return OUTCOME_SHUTDOWN;
        if (ConfigReloadPending && reload_changes(settings))
            return OUTCOME_NEW_SETTINGS;
        if (events & WL_SOCKET_READABLE) {
            if (!ann_message_receive(control, &check, 1, nullptr))
                return OUTCOME_EXITED;
            n_unanswered = 0;
        } else if (events & WL_TIMEOUT) {
            if (n_unanswered++ == MAX_UNANSWERED_CHECKS)
                return OUTCOME_HUNG;
            ann_message_send(control, &check, 1, -1);
        }
    }
}

/* Being killed, by an administrator or for memory, says nothing about the device. */
static bool is_fault(Outcome outcome, int status)
{
    return outcome == OUTCOME_HUNG ||
           (WIFEXITED(status) ? WEXITSTATUS(status) != 0 : WTERMSIG(status) != SIGKILL);
}

/* Returns false when trying again is pointless. A later query asks for a new supervisor. */
static bool count_fault(AnnEngineStart *start)
{
    static int n_faults;
    static int64 last_fault_ns;
    int64 now_ns = ann_clock_ns();

    n_faults = now_ns - last_fault_ns < FAULT_WINDOW_NS ? n_faults + 1 : 1;
    last_fault_ns = now_ns;
    if (n_faults < MAX_FAULTS)
        return true;
    n_faults = 0;
    if (start->settings.device != ANN_DEVICE_AUTO || start->gpu_is_broken)
        return false;
    ereport(WARNING,
            (errmsg("the ann engine keeps failing, so it will use the CPU and not the GPU"),
             errhint("Change ann.device or restart the server to try the GPU again.")));
    start->gpu_is_broken = true;
    return true;
}

static bool run_engine(AnnEngineStart *start)
{
    start->settings = ann_engine_settings();

    int control = start_engine(start);
    Outcome outcome = watch_engine(control, &start->settings);
    int status = stop_engine();

    close(control);
    if (outcome == OUTCOME_SHUTDOWN)
        return false;
    if (outcome == OUTCOME_NEW_SETTINGS) {
        start->gpu_is_broken = false;
        return true;
    }
    ereport(LOG,
            (errmsg("the ann engine stopped: %s",
                    outcome == OUTCOME_HUNG ? "it did not respond" : wait_result_to_str(status))));
    start->restarts++;
    return !is_fault(outcome, status) || count_fault(start);
}

void ann_supervisor_main(Datum argument)
{
    AnnEngineStart start = {.protocol_version = ANN_PROTOCOL_VERSION};

    pqsignal(SIGHUP, SignalHandlerForConfigReload);
    pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
    pqsignal(SIGQUIT, on_crash_exit);
    BackgroundWorkerUnblockSignals();
    if (!take_lock())
        return;
    on_proc_exit(on_worker_exit, 0);
    start_listening();
    snprintf(start.cuda_library, sizeof(start.cuda_library), "%s/ann-cuda.so", pkglib_path);
    while (run_engine(&start)) {
    }
}
