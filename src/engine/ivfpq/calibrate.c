/* Measures what effort gives what recall. trial.h has the method. */
#include "engine/ivfpq/trial.h"

/* Recall varies most at small k, which gets many shallow searches. Large k gets a few deep ones. */
#define SHALLOW_KS 5
#define SHALLOW_WINDOW 511
#define DEEP_QUERIES 256
#define DEEP_WINDOW_RATIO 8
#define EXACT_QUERIES 32

/* Fills rows [first, end) of the settings. */
static void run_trial(AnnScope *scope, const AnnPqBuild *build, const AnnFlat *flat,
                      const uint32_t *positions, AnnTrial *trial, size_t first, size_t end,
                      float *best_recalls)
{
    AnnCalibration *calibration = &build->segment->info.calibration;
    AnnSample sample = ann_trial_sample(build);

    if (ann_truth_find(scope, &sample, flat, ann_calibrated_ks[end - 1], &trial->truth) ||
        ann_trial_rank_neighbours(build, positions, trial))
        return;

#pragma omp parallel for schedule(dynamic)
    for (size_t i = first; i < end; i++)
        best_recalls[i] =
            ann_trial_choose_settings(build, trial, ann_calibrated_ks[i], calibration->settings[i]);
}

/* How many candidates an exact round needs before its bounds pass the kth row, for most queries. */
static uint32_t exact_window(AnnPqBuild *build, const AnnTrial *trial, const AnnBatch *batch,
                             uint32_t k)
{
    float needed[EXACT_QUERIES];

    for (size_t q = 0; q < EXACT_QUERIES; q++) {
        const AnnHit *hits = batch->hits + q * batch->k;
        float score = ann_truth_neighbours(&trial->truth, q)[k - 1].score;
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
    AnnProbe probe = ann_exact_probe(build->shape->n_lists);

    trial.truth.n_queries = EXACT_QUERIES;

    AnnBatch batch = ann_trial_search(&scope, build, &trial, probe,
                                      ANN_MIN(build->n_rows, 2 * ANN_TRIAL_MAX_WINDOW));

    if (build->queue->error.status)
        return;
    for (size_t i = 0; i < calibration->n_ks; i++)
        calibration->exact_windows[i] = exact_window(build, &trial, &batch, ann_calibrated_ks[i]);
}

AnnStatus ann_ivfpq_calibrate(AnnPqBuild *build)
{
    ANN_SCOPED AnnScope scope = {.queue = build->queue};
    AnnCalibration *calibration = &build->segment->info.calibration;
    AnnSample sample = ann_trial_sample(build);
    AnnFlat flat = ann_sample_pack(&scope, &sample);
    const float *queries = ann_sample_queries(&scope, &sample, build->n_held_out);
    uint32_t *positions = ann_scope_host(&scope, sizeof(uint32_t) * build->n_rows);
    float *margins = ann_scope_host(&scope, sizeof(float) * build->shape->n_lists);
    uint32_t n_ks = ANN_CALIBRATED_KS;
    float best_recalls[ANN_CALIBRATED_KS] = {};

    if (!margins)
        return build->queue->error.status;
#pragma omp parallel for if (build->n_rows >= ANN_PARALLEL_ROWS)
    for (uint32_t i = 0; i < build->n_rows; i++)
        positions[build->order[i]] = i;
    while (n_ks > SHALLOW_KS + 1 && ann_calibrated_ks[n_ks - 1] * DEEP_WINDOW_RATIO > build->n_rows)
        n_ks--;
    calibration->n_ks = n_ks;

    AnnTrial shallow = {{.queries = queries, .n_queries = build->n_held_out},
                        margins,
                        .fills_margins = true,
                        .max_window = SHALLOW_WINDOW};
    AnnTrial deep = {{.queries = queries, .n_queries = DEEP_QUERIES},
                     margins,
                     .max_window = ann_calibrated_ks[n_ks - 1] * DEEP_WINDOW_RATIO};

    run_trial(&scope, build, &flat, positions, &shallow, 0, SHALLOW_KS, best_recalls);
    run_trial(&scope, build, &flat, positions, &deep, SHALLOW_KS, n_ks, best_recalls);
    measure_exact_windows(build, deep);
    ann_calibration_fill_gaps(calibration, best_recalls);
    return build->queue->error.status;
}
