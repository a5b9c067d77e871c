/* Operations on tables of row numbers, which never look at a vector. */
#include <endian.h>

#include "cpu/cpu.h"

#define PRUNE_TASK_ROWS 256
/* A byte for each hash stays in the nearest cache, where one for each row would not. */
#define HASH_BITS 14
#define FIRST_MULTIPLIER 0x9E3779B5U
#define LISTS_AHEAD 8
/* A cache line of each row serves this many columns. */
#define COLUMN_TILE 16
#define JOIN_TASK_ROWS 4096

/* Copying a tile of columns out first spares a pass over the whole table for each of them. */
void ann_cpu_invert(AnnQueue *queue, uint32_t *counts, uint32_t *rows, const uint32_t *starts,
                    const AnnLabels *labels)
{
    size_t n_rows = labels->n_rows;
    uint32_t *columns = queue->device->alloc(queue, sizeof(uint32_t) * COLUMN_TILE * n_rows);

    queue->device->zero(queue, counts, sizeof(uint32_t) * labels->n_labels);
    for (size_t first = 0; columns && first < labels->width; first += COLUMN_TILE) {
        size_t n_columns = ANN_MIN(COLUMN_TILE, labels->width - first);

        for (size_t row = 0; row < n_rows; row++)
            for (size_t c = 0; c < n_columns; c++)
                columns[c * n_rows + row] = labels->data[row * labels->stride + first + c];
        for (size_t c = 0; c < n_columns; c++) {
            for (uint32_t row = 0; row < n_rows; row++) {
                uint32_t label = columns[c * n_rows + row];

                if (label == ANN_NO_ROW)
                    continue;
                if (starts && counts[label] < starts[label + 1] - starts[label])
                    rows[starts[label] + counts[label]] = row;
                counts[label]++;
            }
        }
    }
    queue->device->release(queue, columns);
}

typedef struct PruneJob {
    uint32_t *edges;
    const uint32_t *nearest;
    size_t degree;
    size_t k;
    size_t n_rows;
} PruneJob;

/* One row's edge numbers, by their ends. Edge 0 can have no detour, so 0 also means none. */
typedef struct Numbering {
    const uint32_t *ends;
    uint32_t multiplier; /* under which no two ends have the same hash */
    uint8_t numbers[1 << HASH_BITS];
} Numbering;

static uint32_t hash_end(uint32_t multiplier, uint32_t end)
{
    return end * multiplier >> (32 - HASH_BITS);
}

static void clear_numbers(Numbering *numbering, size_t count)
{
    for (size_t j = 1; j < count; j++)
        numbering->numbers[hash_end(numbering->multiplier, numbering->ends[j])] = 0;
}

/* Leaves the numbering clear if two ends collide. */
static bool try_to_number(Numbering *numbering, size_t count)
{
    const uint32_t *ends = numbering->ends;

    for (size_t j = 1; j < count; j++) {
        uint8_t *number = &numbering->numbers[hash_end(numbering->multiplier, ends[j])];

        if (*number != 0 && ends[*number] != ends[j]) {
            clear_numbers(numbering, j);
            return false;
        }
        *number = (uint8_t)j;
    }
    return true;
}

static size_t count_edges(const uint32_t *edges, size_t k)
{
    while (k > 0 && edges[k - 1] == ANN_NO_ROW)
        k--;
    return k;
}

/* Counts those through edge i, whose end has the given edges of its own. */
static void add_detours(uint32_t *detours, const Numbering *numbering, size_t i,
                        const uint32_t *onward, size_t n_onward)
{
    for (size_t first = 0; first < n_onward; first += 64) {
        size_t count = ANN_MIN(n_onward - first, 64);
        uint8_t ends[64] = {};
        uint8_t are_later[64];
        uint64_t found = 0;

        /* In separate loops, so that the lookups overlap and the comparisons vectorise. */
#pragma GCC unroll 8
        for (size_t r = 0; r < count; r++)
            ends[r] = numbering->numbers[hash_end(numbering->multiplier, onward[first + r])];
        for (uint8_t r = 0; r < 64; r++)
            are_later[r] = (ends[r] > (uint8_t)i) & (ends[r] > (uint8_t)(first + r));
        for (size_t r = 0; r < 64; r += 8) {
            uint64_t bytes;

            /* The product gathers a bit from each byte. */
            memcpy(&bytes, are_later + r, sizeof(bytes));
            found |= le64toh(bytes) * 0x0102040810204080 >> 56 << r;
        }
        for (; found; found &= found - 1) {
            size_t r = __builtin_ctzll(found);

            detours[ends[r]] += numbering->ends[ends[r]] == onward[first + r];
        }
    }
}

/* The numbering is clear on entry and on return. */
static void count_detours(const PruneJob *job, uint32_t *detours, const uint32_t *own, size_t count,
                          Numbering *numbering)
{
    numbering->ends = own;
    while (!try_to_number(numbering, count))
        numbering->multiplier *= FIRST_MULTIPLIER;
    for (size_t i = 0, ahead = 0; i < count; i++) {
        const uint32_t *onward = job->nearest + own[i] * job->k;

        for (; ahead < ANN_MIN(i + LISTS_AHEAD, count); ahead++)
            ann_prefetch_bytes(job->nearest + own[ahead] * job->k, job->k * sizeof(uint32_t));
        add_detours(detours, numbering, i, onward, count_edges(onward, job->k));
    }
    clear_numbers(numbering, count);
}

static void prune_row(const PruneJob *job, size_t row, Numbering *numbering)
{
    const uint32_t *own = job->nearest + row * job->k;
    size_t count = count_edges(own, job->k);
    uint32_t detours[ANN_MAX_NEIGHBOURS] = {};
    uint32_t places[ANN_MAX_NEIGHBOURS + 1] = {};
    uint32_t *edges = memset(job->edges + row * job->degree, 0xFF, job->degree * sizeof(uint32_t));

    count_detours(job, detours, own, count, numbering);
    for (size_t j = 0; j < count; j++)
        places[detours[j] + 1]++;
    for (size_t j = 1; j < count; j++)
        places[j] += places[j - 1];
    for (size_t j = 0; j < count; j++) {
        uint32_t place = places[detours[j]]++;

        if (place < job->degree)
            edges[place] = own[j];
    }
}

static void prune_rows(const void *context, size_t task, void *)
{
    const PruneJob *job = context;
    Numbering numbering = {.multiplier = FIRST_MULTIPLIER};

    for (size_t row = task * PRUNE_TASK_ROWS;
         row < ANN_MIN((task + 1) * PRUNE_TASK_ROWS, job->n_rows); row++)
        prune_row(job, row, &numbering);
}

void ann_cpu_prune(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *nearest,
                   uint32_t k, uint32_t n_rows)
{
    PruneJob job = {edges, nearest, degree, k, n_rows};

    ann_cpu_run(queue, (AnnLoop){.run = prune_rows,
                                 .job = &job,
                                 .n_tasks = ANN_DIV_CEIL(job.n_rows, PRUNE_TASK_ROWS)});
}

typedef struct JoinJob {
    uint32_t *edges;
    const uint32_t *reverse;
    const uint32_t *counts;
    uint32_t degree;
    uint32_t room;
    size_t n_rows;
} JoinJob;

static void join_rows(const void *context, size_t task, void *)
{
    const JoinJob *job = context;

    for (size_t row = task * JOIN_TASK_ROWS;
         row < ANN_MIN((task + 1) * JOIN_TASK_ROWS, job->n_rows); row++)
        ann_join_edges(job->edges + row * job->degree, job->degree, job->reverse + row * job->room,
                       ANN_MIN(job->counts[row], job->room));
}

void ann_cpu_join(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *reverse,
                  const uint32_t *counts, uint32_t room, uint32_t n_rows)
{
    JoinJob job = {edges, reverse, counts, degree, room, n_rows};

    ann_cpu_run(queue, (AnnLoop){.run = join_rows,
                                 .job = &job,
                                 .n_tasks = ANN_DIV_CEIL(job.n_rows, JOIN_TASK_ROWS)});
}
