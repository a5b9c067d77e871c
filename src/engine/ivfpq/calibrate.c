/* Measures what effort gives what recall. trial.h has the method. */
#include "device/formulas.h"
#include "engine/ivfpq/trial.h"

/* Recall varies most at small k, which gets many shallow searches. Large k gets a few deep ones. */
#define SHALLOW_KS 5
#define SHALLOW_WINDOW 511
#define DEEP_QUERIES 256
#define DEEP_WINDOW_RATIO 8
/* Neighbours beyond the largest k, so that those that tie with the last are seen. */
#define SPARE_NEIGHBOURS 3
#define EXACT_QUERIES 32

/* Brings the held-out rows to the host, framed as a search would frame them. */
static const float *make_queries(AnnScope *scope, const AnnPqBuild *build)
{
    const AnnFrame *frame = build->frame;
    uint32_t dims = build->dims;
    size_t count = build->n_held_out;
    const uint32_t *index = ann_scope_upload(scope, build->held_out, sizeof(uint32_t) * count);
    float *queries = ann_scope_device(scope, sizeof(float) * count * dims);

    ann_copy_rows(build->queue, ann_rows(queries, dims, NULL), ann_rows(build->rows, dims, index),
                  count, dims);
    queries = ann_scope_download(scope, queries, sizeof(float) * count * dims);
    if (!queries || ann_frame_score(frame) == ANN_SCORE_L2)
        return queries;
    for (float *query = queries; query < queries + count * dims; query += dims) {
        for (size_t i = 0; i < dims; i++)
            query[i] = query[i] / frame->scale + frame->centre[i];
        ann_frame_query(frame, query, query);
    }
    return queries;
}

static AnnFlat pack_rows(AnnScope *scope, const AnnPqBuild *build)
{
    AnnFlat flat = {.dims = build->dims, .n_rows = build->n_rows};

    flat.halves =
        ann_scope_device(scope, sizeof(uint16_t) * flat.n_rows * ann_flat_stride(flat.dims));
    flat.terms = ann_scope_device(scope, sizeof(AnnFlatTerms) * flat.n_rows);
    build->queue->device->flat_pack(build->queue, &flat, 0, build->rows, flat.n_rows);
    return flat;
}

/* Fills rows [first, end) of the settings. */
static void run_trial(AnnScope *scope, const AnnPqBuild *build, const AnnFlat *flat,
                      const uint32_t *positions, AnnTrial *trial, size_t first, size_t end)
{
    AnnCalibration *calibration = &build->segment->info.calibration;

    trial->n_neighbours = ann_calibrated_ks[end - 1] + SPARE_NEIGHBOURS;
    trial->neighbours =
        ann_scope_host(scope, sizeof(AnnNeighbour) * trial->n_queries * trial->n_neighbours);
    if (ann_trial_find_neighbours(build, flat, trial) ||
        ann_trial_rank_neighbours(build, positions, trial))
        return;

#pragma omp parallel for schedule(dynamic)
    for (size_t i = first; i < end; i++)
        ann_trial_choose_settings(build, trial, ann_calibrated_ks[i], calibration->settings[i]);
}

/* How many candidates an exact round needs before its bounds pass the kth row, for most queries. */
static uint32_t exact_window(AnnPqBuild *build, const AnnTrial *trial, const AnnBatch *batch,
                             uint32_t k)
{
    float needed[EXACT_QUERIES];

    for (size_t q = 0; q < EXACT_QUERIES; q++) {
        const AnnHit *hits = batch->hits + q * batch->k;
        float score = ann_trial_neighbours(trial, q)[k - 1].score;
        uint32_t count = k;

        while (count < batch->k && hits[count].key < score)
            count++;
        /* Where the search ended too soon, all we know is that it takes more. */
        needed[q] = (float)(count < batch->k ? count : 4 * count);
    }
    return (uint32_t)(1.25F * ann_sample_quantile(&build->random, needed, 1, EXACT_QUERIES, 0.9)) +
           4;
}

static void measure_exact_windows(AnnPqBuild *build, AnnTrial trial)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    AnnCalibration *calibration = &build->segment->info.calibration;
    AnnProbe probe = {true, build->shape->n_lists, ANN_DTYPE_FP32, ANN_DTYPE_FP32};

    trial.n_queries = EXACT_QUERIES;

    AnnBatch batch =
        ann_trial_batch(build, &trial, &scope, ANN_MIN(build->n_rows, 2 * ANN_TRIAL_MAX_WINDOW));

    if (ann_trial_search(build, NULL, &probe, &batch))
        return;
    for (size_t i = 0; i < calibration->n_ks; i++)
        calibration->exact_windows[i] = exact_window(build, &trial, &batch, ann_calibrated_ks[i]);
}

/* Few neighbours cannot prove a high recall, but what finds more of them finds the nearest too. */
static void borrow_from_larger_k(AnnCalibration *calibration)
{
    for (size_t i = calibration->n_ks - 1; i-- > 0;)
        for (size_t r = 0; r < ANN_CALIBRATED_RECALLS; r++)
            if (calibration->settings[i][r].n_probes == 0)
                calibration->settings[i][r] = calibration->settings[i + 1][r];
}

AnnStatus ann_ivfpq_calibrate(AnnPqBuild *build)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    AnnCalibration *calibration = &build->segment->info.calibration;
    AnnFlat flat = pack_rows(&scope, build);
    const float *queries = make_queries(&scope, build);
    uint32_t *positions = ann_scope_host(&scope, sizeof(uint32_t) * build->n_rows);
    uint32_t n_ks = ANN_CALIBRATED_KS;

    if (!positions)
        return build->queue->error.status;
    for (uint32_t i = 0; i < build->n_rows; i++)
        positions[build->order[i]] = i;
    while (n_ks > SHALLOW_KS + 1 && ann_calibrated_ks[n_ks - 1] * DEEP_WINDOW_RATIO > build->n_rows)
        n_ks--;
    calibration->n_ks = n_ks;

    AnnTrial shallow = {queries, build->n_held_out, .max_window = SHALLOW_WINDOW};
    AnnTrial deep = {queries, DEEP_QUERIES,
                     .max_window = ann_calibrated_ks[n_ks - 1] * DEEP_WINDOW_RATIO};

    run_trial(&scope, build, &flat, positions, &shallow, 0, SHALLOW_KS);
    run_trial(&scope, build, &flat, positions, &deep, SHALLOW_KS, n_ks);
    measure_exact_windows(build, deep);
    borrow_from_larger_k(calibration);
    return build->queue->error.status;
}
