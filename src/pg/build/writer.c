#include "postgres.h"

#include "access/genam.h"
#include "access/parallel.h"
#include "access/xact.h"
#include "optimizer/paths.h"

#include "pg/build/writer.h"
#include "pg/store/parts.h"
#include "pg/store/stream.h"
#include "protocol/segment.h"

#define KEY_SHARED 1
#define PIECE_BYTES (256 * ANN_PAGE_PAYLOAD)

typedef struct Shared {
    Oid index;
    AnnNewSegment segment;
    pg_atomic_uint64 next_offset;
    pg_atomic_uint64 written_bytes;
} Shared;

static bool read_piece(Relation index, AnnLink *link, uint64 part_id, uint64 offset, size_t bytes)
{
    AnnRequest request = {.kind = ANN_REQUEST_SEGMENT_READ, .segment = {part_id, offset, bytes}};
    AnnError error = {};

    if (ann_link_reserve(link, bytes, &error) == ANN_OK)
        ann_link_call(link, &request, nullptr, &error);
    return ann_link_survives(link, index, &error);
}

static bool reserve_pages(Relation index, AnnLink *link, const AnnNewSegment *segment)
{
    if (!read_piece(index, link, segment->part_id, 0, sizeof(AnnSegmentHeader)))
        return false;

    const AnnSegmentHeader *header = (const AnnSegmentHeader *)link->scratch;
    AnnPartSummary summary = {.id = segment->part_id,
                              .bytes = {segment->bytes},
                              .kind = header->kind,
                              .n_entries = header->n_ranked + header->n_wild + header->n_blank};

    ann_parts_reserve(index, &(AnnMetaPart){.summary = summary,
                                            .is_full = segment->is_full,
                                            .has_unranked = header->n_ranked < summary.n_entries});
    return true;
}

static void write_pieces(Relation index, AnnLink *link, Shared *shared)
{
    const AnnNewSegment *segment = &shared->segment;
    uint64 offset;
    AnnMeta meta;

    ann_meta_read(index, &meta);

    int part = ann_meta_get_part(index, &meta, segment->part_id);

    while ((offset = pg_atomic_fetch_add_u64(&shared->next_offset, PIECE_BYTES)) < segment->bytes) {
        size_t bytes = Min(segment->bytes - offset, PIECE_BYTES);

        if (!read_piece(index, link, segment->part_id, offset, bytes))
            return;
        ann_stream_fill(index, &meta, part, ANN_STREAM_DATA, offset, link->scratch, bytes);
        pg_atomic_fetch_add_u64(&shared->written_bytes, (int64)bytes);
    }
}

void ann_writer_main(dsm_segment *memory, shm_toc *contents)
{
    Shared *shared = shm_toc_lookup(contents, KEY_SHARED, false);
    Relation index = index_open(shared->index, RowExclusiveLock);
    AnnLink *link = ann_link_of_session();

    if (link)
        write_pieces(index, link, shared);
    index_close(index, NoLock);
}

static void init_shared(Shared *shared, Relation index, const AnnNewSegment *segment)
{
    shared->index = RelationGetRelid(index);
    shared->segment = *segment;
    pg_atomic_init_u64(&shared->next_offset, 0);
    pg_atomic_init_u64(&shared->written_bytes, 0);
}

static bool is_whole(Shared *shared)
{
    return pg_atomic_read_u64(&shared->written_bytes) == shared->segment.bytes;
}

static bool write_in_parallel(Relation index, AnnLink *link, const AnnNewSegment *segment,
                              int n_workers)
{
    EnterParallelMode();

    ParallelContext *context = CreateParallelContext("$libdir/ann", "ann_writer_main", n_workers);

    shm_toc_estimate_chunk(&context->estimator, sizeof(Shared));
    shm_toc_estimate_keys(&context->estimator, 1);
    InitializeParallelDSM(context);

    Shared *shared = shm_toc_allocate(context->toc, sizeof(Shared));

    init_shared(shared, index, segment);
    shm_toc_insert(context->toc, KEY_SHARED, shared);
    LaunchParallelWorkers(context);
    elog(DEBUG1, "ann is writing a segment with %d parallel workers", context->nworkers_launched);
    write_pieces(index, link, shared);
    WaitForParallelWorkersToFinish(context);

    bool is_written = is_whole(shared);

    DestroyParallelContext(context);
    ExitParallelMode();
    return is_written;
}

bool ann_write_segment(Relation index, AnnLink *link, const AnnNewSegment *segment, int max_workers)
{
    uint64 worker_pages = 2 * (uint64)min_parallel_table_scan_size + 1;
    int n_workers = (int)Min(segment->bytes / ANN_PAGE_PAYLOAD / worker_pages, (uint64)max_workers);
    Shared shared;

    if (!reserve_pages(index, link, segment))
        return false;
    if (n_workers > 0)
        return write_in_parallel(index, link, segment, n_workers);
    init_shared(&shared, index, segment);
    write_pieces(index, link, &shared);
    return is_whole(&shared);
}
