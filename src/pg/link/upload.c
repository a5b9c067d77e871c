#include "postgres.h"

#include "common/relpath.h"

#include "pg/build/worker.h"
#include "pg/link/upload.h"
#include "pg/store/stream.h"

/* Small enough to stay in cache between the copy out of the pages and the one to the device. */
#define CHUNK_BYTES ((size_t)4 << 20)

typedef struct Upload {
    AnnLink *link;
    Relation index;
    AnnMeta meta;
    AnnManifest manifest;
    int positions[ANN_MAX_PARTS]; /* in meta, of each part of the manifest */
} Upload;

static void read_manifest(Upload *upload)
{
    const AnnMetaHeader *header = &upload->meta.header;
    AnnManifest *manifest = &upload->manifest;
    Relation index = upload->index;

    ann_meta_read(index, &upload->meta);
    *manifest = (AnnManifest){.index = ann_meta_key(index, header),
                              .version = header->version,
                              .metric = header->metric,
                              .dims = header->dims};
#if PG_VERSION_NUM >= 180000
    strlcpy(manifest->path, relpathbackend(index->rd_locator, index->rd_backend, MAIN_FORKNUM).str,
            sizeof(manifest->path));
#else
    strlcpy(manifest->path, relpathbackend(index->rd_locator, index->rd_backend, MAIN_FORKNUM),
            sizeof(manifest->path));
#endif
    for (int i = 0; i < (int)header->n_parts; i++) {
        if (upload->meta.parts[i].state != ANN_PART_PENDING) {
            upload->positions[manifest->n_parts] = i;
            manifest->parts[manifest->n_parts++] = upload->meta.parts[i].summary;
        }
    }
}

static AnnStatus send_stream(Upload *upload, uint32 part, AnnStream stream, AnnError *error)
{
    int position = upload->positions[part];
    uint64 length = upload->meta.parts[position].summary.bytes[stream];
    uint64 taken;

    for (uint64 offset = upload->manifest.parts[part].bytes[stream]; offset < length;
         offset += taken) {
        size_t bytes = Min(length - offset, CHUNK_BYTES);
        AnnRequest request = {.kind = ANN_REQUEST_LOAD_DATA, .load = {part, stream, bytes}};

        if (ann_link_reserve(upload->link, bytes, error) != ANN_OK)
            break;
        if (!ann_stream_read(upload->index, &upload->meta, position, stream, offset,
                             upload->link->scratch, bytes))
            return ann_fail(error, ANN_STALE, "a part was replaced");
        if (ann_link_call(upload->link, &request, &taken, error) != ANN_OK)
            break;
    }
    return error->status;
}

static AnnStatus try_upload(Upload *upload, AnnError *error)
{
    AnnLink *link = upload->link;
    uint64 is_needed;

    read_manifest(upload);
    if (ann_link_reserve(link, sizeof(AnnManifest), error) != ANN_OK)
        return error->status;
    memcpy(link->scratch, &upload->manifest, sizeof(AnnManifest));
    if (ann_link_call(link, &(AnnRequest){.kind = ANN_REQUEST_LOAD_BEGIN}, &is_needed, error) !=
            ANN_OK ||
        !is_needed)
        return error->status;

    /* From here the manifest says how much of each stream the engine has. */
    memcpy(upload->manifest.parts, ((AnnManifest *)link->scratch)->parts,
           upload->manifest.n_parts * sizeof(AnnPartSummary));
    for (uint32 part = 0; part < upload->manifest.n_parts; part++)
        for (AnnStream stream = 0; stream < ANN_N_STREAMS; stream++)
            if (send_stream(upload, part, stream, error) != ANN_OK)
                return error->status;
    return ann_link_call(link, &(AnnRequest){.kind = ANN_REQUEST_LOAD_END}, nullptr, error);
}

AnnStatus ann_upload_index(AnnLink *link, Relation index, AnnError *error)
{
    Upload *upload = palloc(sizeof(*upload));
    volatile bool is_done = false;

    upload->link = link;
    upload->index = index;
    /* Other backends wait for an unfinished upload until its connection closes. */
    PG_TRY();
    {
        while (try_upload(upload, error) == ANN_STALE)
            error->status = ANN_OK;
        is_done = error->status == ANN_OK;
    }
    PG_FINALLY();
    {
        if (!is_done)
            ann_link_close(link);
    }
    PG_END_TRY();
    ann_link_trim(link);
    /* Picks up work that a restart or a failure left undone. */
    ann_worker_request_if_due(index, &upload->meta);
    pfree(upload);
    return error->status;
}
