/*
 * The nearest targets of many points. Halves are multiplied as 16-bit integers, which are as
 * precise and twice as fast as floats.
 */
#include "cpu/cpu.h"
#include "cpu/ordered.h"

#define PIECE_PANELS 8
#define PIECE_POINTS ((size_t)PIECE_PANELS * ANN_PANEL_POINTS)
#define NOBODY ann_ordered(INFINITY, UINT32_MAX)

typedef struct PairJob {
    const AnnKernels *kernels;
    const AnnPairing *pairing;
    const AnnGroup *pieces; /* of at most PIECE_POINTS points */
    uint32_t *nearest;
    size_t width;
    size_t list_length;
} PairJob;

typedef struct Piece {
    const PairJob *job;
    AnnGroup group;
    uint32_t rows[PIECE_POINTS];
    uint64_t *lists; /* for each point, a step of zeros and then its best targets */
    AnnPanel panels[PIECE_PANELS];
    AnnStrip strip;
} Piece;

static uint64_t *list_of(const Piece *piece, size_t point)
{
    return piece->lists + point * (ANN_LIST_STEP + piece->job->list_length) + ANN_LIST_STEP;
}

static float *limit_of(Piece *piece, size_t point)
{
    return &piece->panels[point / ANN_PANEL_POINTS].limits[point % ANN_PANEL_POINTS];
}

/* Past the last target, the last again. */
static uint32_t target_row(const Piece *piece, size_t target)
{
    const uint32_t *rows = piece->job->pairing->target_rows;
    size_t position = piece->group.first_centroid + ANN_MIN(target, piece->group.n_centroids - 1);

    return rows ? rows[position] : (uint32_t)position;
}

static void offer(Piece *piece, size_t point, uint32_t target, float score)
{
    const PairJob *job = piece->job;
    const AnnPairing *pairing = job->pairing;
    uint32_t row = piece->rows[point];
    uint64_t *list = list_of(piece, point);
    uint64_t ordered = ann_ordered(score, ann_pair_order(row, target));
    uint64_t last = list[pairing->k - 1];

    if (ordered >= last || (row == target && pairing->points.codes == pairing->targets.codes))
        return;
    /* Known beforehand, since reading it back would wait for the whole insertion. */
    *limit_of(piece, point) = ann_ordered_score(ANN_MAX(ordered, list[(ptrdiff_t)pairing->k - 2]));
    job->kernels->insert(list, job->list_length, ordered);
}

static void pair_bits(Piece *piece)
{
    const AnnPairing *pairing = piece->job->pairing;
    uint32_t targets[PIECE_POINTS];
    float common[PIECE_POINTS];

    for (size_t first = 0; first < piece->group.n_centroids; first += PIECE_POINTS) {
        size_t count = ANN_MIN(PIECE_POINTS, piece->group.n_centroids - first);

        for (size_t t = 0; t < count; t++)
            targets[t] = target_row(piece, first + t);
        for (size_t p = 0; p < piece->group.n_points; p++) {
            AnnFlatTerms terms = pairing->points.terms[piece->rows[p]];

            piece->job->kernels->row_sums(common, ann_flat_row(&pairing->points, piece->rows[p]),
                                          &pairing->targets, false, targets, count);
            for (size_t t = 0; t < count; t++) {
                float score = ann_pair_score(pairing->score, terms,
                                             pairing->targets.terms[targets[t]], common[t]);

                if (score <= *limit_of(piece, p))
                    offer(piece, p, targets[t], score);
            }
        }
    }
}

static void load_panels(Piece *piece, char *scratch)
{
    const AnnFlat *flat = &piece->job->pairing->points;
    size_t width = piece->job->width;
    size_t panel_bytes = ANN_PANEL_POINTS * width * sizeof(int16_t);
    int16_t *row = piece->strip.codes;

    for (size_t p = 0; p < piece->group.n_points; p++) {
        AnnPanel *panel = &piece->panels[p / ANN_PANEL_POINTS];
        size_t lane = p % ANN_PANEL_POINTS;

        if (lane == 0)
            panel->codes = memset(ann_cpu_take(&scratch, panel_bytes), 0, panel_bytes);
        panel->scales[lane] =
            flat->terms[piece->rows[p]].scale *
            piece->job->kernels->round_halves(row, ann_flat_row(flat, piece->rows[p]), width);
        for (size_t i = 0; i < width; i += 2)
            memcpy(panel->codes + i * ANN_PANEL_POINTS + 2 * lane, row + i, 2 * sizeof(int16_t));
    }
}

static void load_strip(Piece *piece, uint32_t *rows, size_t first)
{
    const AnnFlat *flat = &piece->job->pairing->targets;
    size_t width = piece->job->width;
    AnnStrip *strip = &piece->strip;

    for (size_t t = 0; t < ANN_STRIP_TARGETS; t++) {
        rows[t] = target_row(piece, first + t);
        strip->norms2[t] = flat->terms[rows[t]].norm2;
        strip->scales[t] = flat->terms[rows[t]].scale *
                           piece->job->kernels->round_halves(strip->codes + t * width,
                                                             ann_flat_row(flat, rows[t]), width);
    }
    for (size_t t = 0; t < ANN_STRIP_AHEAD; t++) {
        uint32_t row = target_row(piece, first + ANN_STRIP_TARGETS + t);

        strip->next_rows[t] = ann_flat_row(flat, row);
        __builtin_prefetch(&flat->terms[row]);
    }
}

static void pair_halves(Piece *piece, char *scratch)
{
    size_t width = piece->job->width;
    uint32_t targets[ANN_STRIP_TARGETS];
    AnnStripScores found;

    piece->strip.codes = ann_cpu_take(&scratch, ANN_STRIP_TARGETS * width * sizeof(int16_t));
    load_panels(piece, scratch);
    for (size_t first = 0; first < piece->group.n_centroids; first += ANN_STRIP_TARGETS) {
        size_t count = ANN_MIN(ANN_STRIP_TARGETS, piece->group.n_centroids - first);

        load_strip(piece, targets, first);
        for (size_t p = 0; p < piece->group.n_points; p += ANN_PANEL_POINTS) {
            uint32_t used = ann_low_bits(piece->group.n_points - p);

            piece->job->kernels->score_strip(&found, &piece->panels[p / ANN_PANEL_POINTS],
                                             &piece->strip, width);
            for (size_t t = 0; t < count; t++)
                for (uint32_t close = found.close[t] & used; close; close &= close - 1)
                    offer(piece, p + __builtin_ctz(close), targets[t],
                          found.scores[t][__builtin_ctz(close)]);
        }
    }
}

static size_t lists_bytes(const PairJob *job)
{
    return PIECE_POINTS * (ANN_LIST_STEP + job->list_length) * sizeof(uint64_t);
}

static void pair_piece(const void *context, size_t task, void *memory)
{
    const PairJob *job = context;
    const AnnPairing *pairing = job->pairing;
    char *scratch = memory;
    Piece piece = {job, job->pieces[task], .lists = ann_cpu_take(&scratch, lists_bytes(job))};

    for (size_t p = 0; p < piece.group.n_points; p++) {
        size_t position = piece.group.first_point + p;
        uint64_t *list = list_of(&piece, p);

        piece.rows[p] = pairing->point_rows ? pairing->point_rows[position] : (uint32_t)position;
        *limit_of(&piece, p) = INFINITY;
        memset(list - ANN_LIST_STEP, 0, ANN_LIST_STEP * sizeof(uint64_t));
        for (size_t j = 0; j < job->list_length; j++)
            list[j] = NOBODY;
    }
    if (pairing->points.encoding == ANN_ENCODING_BITS)
        pair_bits(&piece);
    else
        pair_halves(&piece, scratch);
    for (size_t p = 0; p < piece.group.n_points; p++) {
        const uint64_t *list = list_of(&piece, p);
        uint32_t *nearest = job->nearest + (size_t)piece.rows[p] * pairing->k;

        /* The order undoes itself. */
        for (size_t j = 0; j < pairing->k; j++)
            nearest[j] =
                list[j] == NOBODY ? ANN_NO_ROW : ann_pair_order(piece.rows[p], (uint32_t)list[j]);
    }
}

void ann_cpu_pair(AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing)
{
    size_t n_pieces = ann_cut_groups(nullptr, pairing->groups, pairing->n_groups, PIECE_POINTS);
    AnnGroup *pieces = queue->device->alloc(queue, n_pieces * sizeof(AnnGroup));
    PairJob job = {ann_cpu_kernels(queue),
                   pairing,
                   pieces,
                   nearest,
                   ann_flat_width(&pairing->points),
                   ANN_ROUND_UP((size_t)pairing->k, ANN_LIST_STEP)};
    size_t code_bytes = (PIECE_POINTS + ANN_STRIP_TARGETS) * job.width * sizeof(int16_t);

    if (!pieces)
        return;
    ann_cut_groups(pieces, pairing->groups, pairing->n_groups, PIECE_POINTS);
    ann_cpu_run(queue, (AnnLoop){.run = pair_piece,
                                 .job = &job,
                                 .n_tasks = n_pieces,
                                 .scratch_bytes = lists_bytes(&job) + code_bytes});
    queue->device->release(queue, pieces);
}
