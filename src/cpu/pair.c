/* The nearest targets of many points, from products of tiles. */
#include "cpu/cpu.h"
#include "cpu/ordered.h"

#define TARGET_TILE 256
#define POINT_TILE TARGET_TILE /* one type holds either side */

typedef struct PairJob {
    const AnnKernels *kernels;
    const AnnPairing *pairing;
    const AnnGroup *pieces; /* of at most POINT_TILE points */
    uint32_t *nearest;
} PairJob;

typedef struct Side {
    size_t count;
    uint32_t rows[TARGET_TILE];
    /* Their terms, apart, so that loops over them vectorise. */
    float norms2[TARGET_TILE];
    float scales[TARGET_TILE];
    float *widened; /* [count][width], unless they are bits */
} Side;

static AnnFlatTerms terms_of(const Side *side, size_t i)
{
    return (AnnFlatTerms){side->norms2[i], side->scales[i], 0};
}

static void load_side(const PairJob *job, Side *side, const AnnFlat *flat, const uint32_t *rows,
                      size_t first, size_t count)
{
    size_t width = ann_flat_width(flat);

    side->count = count;
    for (size_t i = 0; i < count; i++) {
        side->rows[i] = rows ? rows[first + i] : (uint32_t)(first + i);
        side->norms2[i] = flat->terms[side->rows[i]].norm2;
        side->scales[i] = flat->terms[side->rows[i]].scale;
    }
    for (size_t i = 0; i < count && flat->encoding == ANN_ENCODING_HALVES; i++) {
        const char *ahead = ann_flat_row(flat, side->rows[ANN_MIN(i + 2, count - 1)]);

        for (size_t offset = 0; offset < width * sizeof(uint16_t); offset += 64)
            __builtin_prefetch(ahead + offset);
        job->kernels->widen(side->widened + i * width, ann_flat_row(flat, side->rows[i]), width);
    }
}

static void multiply(const PairJob *job, float *products, const Side *points, const Side *targets)
{
    const AnnPairing *pairing = job->pairing;
    size_t width = ann_flat_width(&pairing->points);

    if (pairing->points.encoding == ANN_ENCODING_HALVES) {
        ann_cpu_multiply((AnnRows){products, TARGET_TILE, NULL},
                         (AnnRows){points->widened, width, NULL}, points->count,
                         (AnnRows){targets->widened, width, NULL}, targets->count, width);
        return;
    }
    for (size_t i = 0; i < points->count; i++)
        job->kernels->row_sums(products + i * TARGET_TILE,
                               ann_flat_row(&pairing->points, points->rows[i]), &pairing->targets,
                               false, targets->rows, targets->count);
}

static float limit_score(const AnnLowest *best)
{
    return best->count < best->capacity ? INFINITY : ann_ordered_score(ann_lowest_limit(best));
}

static void offer(const AnnPairing *pairing, AnnLowest *best, uint32_t row, AnnFlatTerms terms,
                  const Side *targets, float *restrict scores)
{
    uint32_t self = pairing->points.codes == pairing->targets.codes ? row : ANN_NO_ROW;
    AnnScore score = pairing->score;
    float limit = limit_score(best);
    uint8_t is_close[TARGET_TILE] = {0};
    uint32_t close[TARGET_TILE];
    size_t n_close = 0;

    for (size_t j = 0; j < targets->count; j++)
        scores[j] = ann_pair_score(score, terms, terms_of(targets, j), scores[j]);
    for (size_t j = 0; j < targets->count; j++)
        is_close[j] = scores[j] <= limit;
    /* Few are close, so eight flags are looked at together. */
    for (uint32_t first = 0; first < targets->count; first += sizeof(uint64_t)) {
        uint64_t flags;

        for (memcpy(&flags, is_close + first, sizeof(flags)); flags; flags &= flags - 1)
            close[n_close++] = first + (uint32_t)__builtin_ctzll(flags) / 8;
    }
    for (size_t i = 0; i < n_close; i++) {
        uint32_t target = targets->rows[close[i]];
        uint64_t ordered = ann_ordered(scores[close[i]], ann_pair_order(row, target));

        if (ordered < ann_lowest_limit(best) && target != self)
            ann_lowest_insert(best, ordered);
    }
}

static void write_nearest(uint32_t *nearest, const AnnLowest *best, uint32_t row)
{
    /* The order undoes itself. */
    for (size_t j = 0; j < best->capacity; j++)
        nearest[j] = j < best->count ? ann_pair_order(row, (uint32_t)best->values[j]) : ANN_NO_ROW;
}

static void pair_piece(const void *context, size_t task, void *memory)
{
    const PairJob *job = context;
    const AnnPairing *pairing = job->pairing;
    AnnGroup piece = job->pieces[task];
    size_t row_bytes = ann_flat_width(&pairing->points) * sizeof(float);
    char *scratch = memory;
    Side points = {.widened = ann_cpu_take(&scratch, POINT_TILE * row_bytes)};
    Side targets = {.widened = ann_cpu_take(&scratch, TARGET_TILE * row_bytes)};
    float *products = ann_cpu_take(&scratch, sizeof(float) * POINT_TILE * TARGET_TILE);
    AnnLowest best[POINT_TILE];

    load_side(job, &points, &pairing->points, pairing->point_rows, piece.first_point,
              piece.n_points);
    for (size_t i = 0; i < points.count; i++)
        best[i] = (AnnLowest){ann_cpu_take(&scratch, pairing->k * sizeof(uint64_t)), 0, pairing->k};
    for (size_t done = 0; done < piece.n_centroids; done += TARGET_TILE) {
        load_side(job, &targets, &pairing->targets, pairing->target_rows,
                  piece.first_centroid + done, ANN_MIN(TARGET_TILE, piece.n_centroids - done));
        multiply(job, products, &points, &targets);
        for (size_t i = 0; i < points.count; i++)
            offer(pairing, &best[i], points.rows[i], terms_of(&points, i), &targets,
                  products + i * TARGET_TILE);
    }
    for (size_t i = 0; i < points.count; i++)
        write_nearest(job->nearest + (size_t)points.rows[i] * pairing->k, &best[i], points.rows[i]);
}

void ann_cpu_pair(AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing)
{
    size_t n_pieces = ann_cut_groups(NULL, pairing->groups, pairing->n_groups, POINT_TILE);
    AnnGroup *pieces = queue->device->alloc(queue, n_pieces * sizeof(AnnGroup));
    PairJob job = {ann_cpu_kernels(queue), pairing, pieces, nearest};
    size_t n_floats = (size_t)(POINT_TILE + TARGET_TILE) * ann_flat_width(&pairing->points) +
                      (size_t)POINT_TILE * TARGET_TILE;

    if (!pieces)
        return;
    ann_cut_groups(pieces, pairing->groups, pairing->n_groups, POINT_TILE);
    ann_cpu_run(queue, (AnnLoop){.run = pair_piece,
                                 .job = &job,
                                 .n_tasks = n_pieces,
                                 .scratch_bytes = n_floats * sizeof(float) +
                                                  sizeof(uint64_t) * POINT_TILE * pairing->k});
    queue->device->release(queue, pieces);
}
