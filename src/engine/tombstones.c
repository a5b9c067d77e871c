/* Hiding entries from searches. */
#include <string.h>

#include "engine/part_state.h"
#include "engine/support/scope.h"

/* Starting a transfer costs about as much as sending this many more words. */
#define WORDS_PER_TRANSFER 4096

AnnStatus ann_tombstones_cover(AnnQueue *queue, AnnTombstones *tombstones, size_t n_rows)
{
    const AnnDevice *device = queue->device;
    size_t n_old = tombstones->n_words;
    size_t n_words = ANN_DIV_CEIL(n_rows, 32);
    size_t bytes = n_words * sizeof(uint32_t);
    size_t kept = n_old * sizeof(uint32_t);

    if (n_words <= n_old)
        return queue->error.status;

    uint32_t *words = ann_host_resize(queue, tombstones->host, bytes);

    if (!words)
        return queue->error.status;
    tombstones->host = words;
    memset(words + n_old, 0, bytes - kept);

    words = n_old ? device->resize(queue, tombstones->device, kept, bytes)
                  : device->alloc(queue, bytes);
    if (!words)
        return queue->error.status;
    tombstones->device = words;
    tombstones->n_words = n_words;
    device->zero(queue, words + n_old, bytes - kept);
    return queue->error.status;
}

static AnnPlace locate(const AnnPart *part, uint32_t entry)
{
    if (part->kind == ANN_PART_LOG)
        return part->log.places[entry];
    if (entry < part->n_ranked)
        return (AnnPlace){ANN_ROW_RANKED, entry};
    if (entry - part->n_ranked < part->n_wild)
        return (AnnPlace){ANN_ROW_WILD, entry - part->n_ranked};
    return (AnnPlace){ANN_ROW_BLANK, 0};
}

static void mark(AnnPart *part, AnnPlace place)
{
    if (place.row_class == ANN_ROW_RANKED) {
        uint32_t *word = &part->tombstones.host[place.number / 32];
        uint32_t bit = 1U << place.number % 32;

        part->n_dead_ranked += !(*word & bit);
        *word |= bit;
    } else if (place.row_class == ANN_ROW_WILD) {
        part->n_dead_wild += !part->wild[place.number].dead;
        part->wild[place.number].dead = true;
    }
}

static void send_words(AnnQueue *queue, const AnnTombstones *tombstones, size_t first, size_t count)
{
    queue->device->upload(queue, tombstones->device + first, tombstones->host + first,
                          count * sizeof(uint32_t));
}

static void send_changes(AnnQueue *queue, const AnnPart *part, const uint32_t *entries,
                         size_t n_entries)
{
    const AnnTombstones *tombstones = &part->tombstones;

    if (tombstones->n_words == 0)
        return;
    if (tombstones->n_words <= n_entries * WORDS_PER_TRANSFER) {
        send_words(queue, tombstones, 0, tombstones->n_words);
        return;
    }
    for (size_t i = 0; i < n_entries; i++) {
        AnnPlace place = locate(part, entries[i]);

        if (place.row_class == ANN_ROW_RANKED)
            send_words(queue, tombstones, place.number / 32, 1);
    }
}

AnnStatus ann_part_bury(AnnQueue *queue, AnnPart *part, const uint32_t *entries, size_t n_entries)
{
    for (size_t i = 0; i < n_entries; i++)
        if (entries[i] >= part->n_entries)
            return ann_fail(&queue->error, ANN_CORRUPT,
                            "a tombstone names entry %u of a part that has %u", entries[i],
                            part->n_entries);
    if (n_entries == 0 || ann_tombstones_cover(queue, &part->tombstones,
                                               ANN_MAX(part->n_ranked, part->log.row_capacity)))
        return queue->error.status;

    for (size_t i = 0; i < n_entries; i++)
        mark(part, locate(part, entries[i]));
    send_changes(queue, part, entries, n_entries);
    return queue->device->finish(queue);
}
