/*
 * The control socket. The engine greets each connection, then answers one request at a time. Bulk
 * data goes through the connection's scratch, a memory file that both sides map.
 */
#ifndef ANN_MESSAGE_H
#define ANN_MESSAGE_H

#include "protocol/status.h"
#include "protocol/types.h"

#define ANN_PROTOCOL_VERSION 1

/* Relative to the data directory. Base backups and pg_rewind skip this folder's contents. */
#define ANN_SOCKET_PATH "pg_stat_tmp/ann.sock"
#define ANN_LOCK_PATH "pg_stat_tmp/ann.lock"

/* What the supervisor hands to the engine. */
#define ANN_ENGINE_LISTEN_FD 3
#define ANN_ENGINE_SUPERVISOR_FD 4
#define ANN_ENGINE_LOCK_FD 5
#define ANN_ENGINE_EXIT_DEVICE_FAULT 3

#define ANN_MAX_PARTS 128
#define ANN_PATH_BYTES 96

typedef enum AnnDeviceChoice : uint32_t {
    ANN_DEVICE_AUTO = 0,
    ANN_DEVICE_GPU = 1,
    ANN_DEVICE_CPU = 2,
} AnnDeviceChoice;

/* The server settings that an engine runs under. A change starts a new engine. */
typedef struct AnnEngineSettings {
    AnnDeviceChoice device;
    uint32_t gpu_limit_mb;  /* 0 is automatic */
    uint32_t host_limit_mb; /* 0 is automatic */
} AnnEngineSettings;

/* The supervisor's first message to the engine. Each later one is a byte to be echoed. */
typedef struct AnnEngineStart {
    uint32_t protocol_version;
    AnnEngineSettings settings;
    uint32_t restarts;
    uint32_t gpu_is_broken;
    char cuda_library[1024];
} AnnEngineStart;

/* The uid is random, but a copied database or file keeps it. */
typedef struct AnnIndexKey {
    uint64_t uid;
    uint32_t database;
    uint32_t file_number;
} AnnIndexKey;

typedef struct AnnSearchRequest {
    AnnIndexKey index;
    uint64_t version; /* the resident copy must be at least this new */
    uint32_t dims;
    uint32_t capacity; /* candidates that there is room for, for each query */
    AnnSearchParams params;
} AnnSearchRequest;

typedef struct AnnSearchResult {
    uint32_t n_candidates; /* with ANN_TOO_LARGE, the capacity to offer through the socket */
    uint32_t window;       /* how many of them, wild rows aside, hold the k nearest */
    uint32_t breadth;      /* lists probed and rows in beams, over all parts */
    uint32_t engine_ns;
    uint8_t exact;    /* no row left out is nearer than the last candidate's lower bound */
    uint8_t complete; /* no ranked or wild row is left out */
    uint8_t on_gpu;
    uint8_t by_errands; /* on a GPU, that is by the persistent kernel */
} AnnSearchResult;

typedef enum AnnStream : uint32_t {
    ANN_STREAM_DATA = 0,       /* a segment's bytes, or a log's entries */
    ANN_STREAM_TOMBSTONES = 1, /* entry numbers, each a uint32_t */
    ANN_N_STREAMS = 2,
} AnnStream;

typedef struct AnnPartSummary {
    uint64_t id;
    uint64_t bytes[ANN_N_STREAMS];
    AnnPartKind kind;
    uint32_t n_entries;
} AnnPartSummary;

/* An index as of one version. */
typedef struct AnnManifest {
    AnnIndexKey index;
    uint64_t version;
    uint32_t metric;
    uint32_t dims;
    uint32_t n_parts;
    uint32_t unused;
    char path[ANN_PATH_BYTES]; /* its file, which only tells the engine when it was dropped */
    AnnPartSummary parts[ANN_MAX_PARTS];
} AnnManifest;

typedef struct AnnDeviceStatus {
    char name[96];
    uint64_t used_bytes;
    uint64_t limit_bytes;
    uint32_t is_gpu;
    uint32_t gpu_is_broken;
    uint32_t engine_pid;
    uint32_t restarts;
} AnnDeviceStatus;

typedef struct AnnIndexStatus {
    uint64_t bytes;
    uint64_t searches;
    uint32_t is_resident;
    uint32_t on_gpu;
} AnnIndexStatus;

typedef enum AnnRequestKind : uint32_t {
    /* Replaces the scratch by one of `bytes`, and replies with its descriptor. */
    ANN_REQUEST_SCRATCH = 1,
    /* The scratch holds what ann_search_layout() says. */
    ANN_REQUEST_SEARCH,
    /*
     * The scratch holds an AnnManifest. Waits for other loaders of the index. Replies 0 if the
     * resident copy is new enough. Else replies 1, with each part's bytes lowered to what it has.
     */
    ANN_REQUEST_LOAD_BEGIN,
    /* The scratch continues one stream of one part. Replies with how much of it was taken. */
    ANN_REQUEST_LOAD_DATA,
    ANN_REQUEST_LOAD_END,
    /* Replies with a build id, which lasts until this connection ends the build or closes. */
    ANN_REQUEST_BUILD_BEGIN,
    /*
     * The scratch holds the vectors of the ranked rows, and from entries_offset on an AnnEntry for
     * each row. Replies with the size of a segment that this made, or 0. The connection holds that
     * segment, under the part id given, until it drops it or a load of that part takes it over.
     */
    ANN_REQUEST_BUILD_ROWS,
    /* Makes a segment of the remaining rows, and replies likewise. */
    ANN_REQUEST_BUILD_END,
    /* Copies a piece of any connection's segment into the scratch. */
    ANN_REQUEST_SEGMENT_READ,
    ANN_REQUEST_SEGMENT_DROP,
    /* These two answer in the scratch. An index's status is followed by a JSON text. */
    ANN_REQUEST_DEVICE_STATUS,
    ANN_REQUEST_INDEX_STATUS,
    ANN_REQUEST_EVICT,
} AnnRequestKind;

typedef struct AnnRequest {
    AnnRequestKind kind;
    uint32_t unused;
    union {
        uint64_t bytes;
        AnnIndexKey index;
        struct {
            AnnSearchRequest request;
            uint32_t n_queries;
            uint32_t n_mask_tids; /* 0 for no mask */
            AnnTid left_out;      /* is searched as if never indexed; an offset of 0 for none */
        } search;
        struct {
            uint32_t part; /* position in the manifest */
            AnnStream stream;
            uint64_t bytes;
        } load;
        struct {
            AnnPartKind kind;
            uint32_t metric;
            uint64_t expected_rows; /* 0 if unknown */
            AnnBuildOptions options;
        } build;
        struct {
            uint64_t build_id;
            uint64_t part_id;
            uint64_t entries_offset;
            uint32_t n_entries;
            uint32_t dims;
        } rows;
        struct {
            uint64_t part_id;
            uint64_t offset;
            uint64_t bytes;
        } segment;
    };
} AnnRequest;

typedef struct AnnReply {
    uint64_t value;
    AnnError error;
} AnnReply;

/* Comes with the descriptor of the slots, unless it holds an error. */
typedef struct AnnGreeting {
    uint32_t protocol_version;
    uint32_t connection_id;
    AnnEngineSettings settings;
    AnnError error;
} AnnGreeting;

static_assert(sizeof(AnnSearchRequest) == 64, "message layout");
static_assert(sizeof(AnnSearchResult) == 20, "message layout");
static_assert(sizeof(AnnPartSummary) == 32, "message layout");
static_assert(sizeof(AnnRequest) == 88, "message layout");
static_assert(sizeof(AnnReply) == 264, "message layout");
static_assert(sizeof(AnnGreeting) == 276, "message layout");

/*
 * Offsets in the scratch of a search, which starts with the queries. The mask lists the only ranked
 * rows to consider, where an AnnTid with offset 0 stands for its whole block.
 */
typedef struct AnnSearchLayout {
    size_t results;
    size_t candidates;
    size_t mask;
    size_t end;
} AnnSearchLayout;

AnnSearchLayout ann_search_layout(const AnnRequest *request);

/* Each moves one whole message, with a descriptor unless that is -1. False if the peer is gone. */
bool ann_message_send(int socket, const void *message, size_t bytes, int descriptor);
bool ann_message_receive(int socket, void *message, size_t bytes, int *descriptor);

#endif
