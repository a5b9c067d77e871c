/* Chooses the effort for a round, by interpolating in what the build measured. */
#include <math.h>

#include "engine/graph/build.h"
#include "engine/part_state.h"

/* A round that hands out this share of the rows gains little from being approximate. */
#define EXACT_SHARE 8
/* For a caller who sets n_probes where calibration found no window. */
#define FALLBACK_REFINE_RATIO 8

/* The coarser the codes, the more rows have bounds that reach below the kth row's distance. */
static const double EXACT_RATIOS[] = {[ANN_ENCODING_HALVES] = 1.125,
                                      [ANN_ENCODING_BYTES] = 4,
                                      [ANN_ENCODING_SIGNS] = 100,
                                      [ANN_ENCODING_BITS] = 1.125};

/* A point between two rows or columns of the calibration. */
typedef struct Between {
    size_t low;
    size_t high;
    double weight; /* of high */
} Between;

/* The first two are NaN where a setting they depend on was not reached. */
typedef struct Estimate {
    double breadth;
    double refine_ratio;
    double margin;
} Estimate;

static double blend(Between between, double low, double high)
{
    return low + (high - low) * between.weight;
}

static Between place_k(const AnnCalibration *calibration, double k)
{
    const uint32_t *ks = ann_calibrated_ks;
    size_t high = 0;

    while (high + 1 < calibration->n_ks && ks[high] < k)
        high++;
    if (high == 0 || k >= ks[high])
        return (Between){high, high, 0};
    return (Between){high - 1, high, log(k / ks[high - 1]) / log((double)ks[high] / ks[high - 1])};
}

/* Effort follows the logarithm of the share of rows missed. */
static Between place_recall(float recall)
{
    const float *recalls = ann_calibrated_recalls;
    size_t high = 0;

    while (high + 1 < ANN_CALIBRATED_RECALLS && recalls[high] < recall)
        high++;
    if (high == 0 || recall >= recalls[high])
        return (Between){high, high, 0};

    double missed = 1.0 - recalls[high - 1];

    return (Between){high - 1, high,
                     log(missed / (1 - recall)) / log(missed / (1 - recalls[high]))};
}

static Estimate estimate_row(const AnnCalibration *calibration, size_t row, Between recall)
{
    AnnSetting low = calibration->settings[row][recall.low];
    AnnSetting high = calibration->settings[row][recall.high];

    if (low.breadth == 0 || high.breadth == 0)
        return (Estimate){NAN, NAN, 0};
    return (Estimate){blend(recall, low.breadth, high.breadth),
                      blend(recall, low.window, high.window) / ann_calibrated_ks[row],
                      blend(recall, low.margin, high.margin)};
}

/* Beyond the last k measured, breadth and window grow in proportion, which is ample. */
static Estimate estimate(const AnnCalibration *calibration, double k, float target_recall)
{
    if (!(target_recall <= ann_calibrated_recalls[ANN_CALIBRATED_RECALLS - 1]))
        return (Estimate){NAN, NAN, 0};

    Between rows = place_k(calibration, k);
    Between recall = place_recall(target_recall);
    Estimate low = estimate_row(calibration, rows.low, recall);
    Estimate high = estimate_row(calibration, rows.high, recall);
    double beyond = fmax(k / ann_calibrated_ks[rows.high], 1);

    return (Estimate){blend(rows, low.breadth, high.breadth) * beyond,
                      blend(rows, low.refine_ratio, high.refine_ratio),
                      blend(rows, low.margin, high.margin)};
}

/* Rounds up, though not for the last bit of a ratio such as 1.2F. */
static uint32_t round_count(double count, uint32_t least, uint32_t most)
{
    return (uint32_t)fmax(fmin(ceil(count * (1 - 0x1p-22)), most), least);
}

static double exact_window(const AnnPart *part, uint32_t k)
{
    const AnnCalibration *calibration = &part->segment.info.calibration;

    /* The last candidate's lower bound has to clear the kth's upper bound. */
    if (part->kind != ANN_PART_IVFPQ)
        return k * EXACT_RATIOS[part->flat.encoding] + 4;

    Between rows = place_k(calibration, k);

    return blend(rows, calibration->exact_windows[rows.low],
                 calibration->exact_windows[rows.high]) *
           fmax((double)k / ann_calibrated_ks[rows.high], 1);
}

static Estimate estimate_among_live(const AnnPart *part, uint32_t k, float target_recall)
{
    const AnnCalibration *calibration = &part->segment.info.calibration;
    Estimate chosen = estimate(calibration, k, target_recall);

    if (part->n_dead_ranked == 0)
        return chosen;

    /* Among dead rows, the k nearest live ones are as far away as a larger number once were. */
    double spread = (double)k * part->n_ranked / (part->n_ranked - part->n_dead_ranked);
    Estimate wider = estimate(calibration, spread, target_recall);

    chosen.breadth =
        isnan(wider.breadth) ? chosen.breadth * spread / k : fmax(wider.breadth, chosen.breadth);
    chosen.margin = fmax(wider.margin, chosen.margin);
    return chosen;
}

/* These two are false where only an exact round will do. */
static bool plan_probes(const AnnPart *part, const AnnSearchParams *params, uint32_t k,
                        bool is_masked, AnnEffort *effort)
{
    const AnnCalibration *calibration = &part->segment.info.calibration;
    uint32_t n_live = effort->mask.n_ranked;

    if (params->target_recall >= 1 || k >= n_live / (is_masked ? 1 : EXACT_SHARE))
        return false;

    Estimate chosen = estimate_among_live(part, k, params->target_recall);

    if (is_masked)
        chosen.breadth = part->ivfpq.n_lists;
    if (isnan(chosen.refine_ratio)) {
        if (params->n_probes == 0 && params->refine_ratio <= 0)
            return false;
        chosen = (Estimate){part->ivfpq.n_lists, FALLBACK_REFINE_RATIO, 0};
    }
    if (params->n_probes > 0 && !is_masked)
        chosen = (Estimate){params->n_probes, chosen.refine_ratio, 0};
    if (params->refine_ratio > 0)
        chosen.refine_ratio = params->refine_ratio;

    effort->window = round_count(k * chosen.refine_ratio, k, n_live);
    effort->probe = (AnnProbe){
        .n_probes = round_count(chosen.breadth, 1, part->ivfpq.n_lists),
        .lut_dtype = params->lut_dtype ? params->lut_dtype : calibration->lut_dtype,
        .distance_dtype = params->distance_dtype,
        .margin = (float)chosen.margin,
    };
    return true;
}

static bool plan_walk(const AnnPart *part, const AnnSearchParams *params, uint32_t k,
                      bool is_masked, AnnEffort *effort)
{
    uint32_t n_live = effort->mask.n_ranked;
    bool is_signs = part->flat.encoding == ANN_ENCODING_SIGNS;

    if (params->target_recall >= 1 || k >= n_live / (is_masked ? 1 : EXACT_SHARE))
        return false;

    Estimate chosen = estimate_among_live(part, k, params->target_recall);

    if (isnan(chosen.refine_ratio)) {
        if (params->itopk_size == 0 && params->refine_ratio <= 0)
            return false;
        chosen = (Estimate){INFINITY, is_signs ? FALLBACK_REFINE_RATIO : 1, 0};
    }
    if (params->itopk_size > 0)
        chosen = (Estimate){params->itopk_size, chosen.refine_ratio, 0};
    if (params->refine_ratio > 0)
        chosen.refine_ratio = params->refine_ratio;
    effort->window = round_count(k * chosen.refine_ratio, k, n_live);

    /* Dead rows take their share of the beam. */
    double beam = fmax(chosen.breadth, (double)effort->window * part->n_ranked / n_live);

    /* Reading every row is then the better way, and only signs are too coarse to do it exactly. */
    if (is_masked ||
        beam > (params->itopk_size ? ANN_MAX_BEAM : ann_graph_max_beam(part->n_ranked)))
        return is_signs;
    effort->walk = ann_graph_walk(round_count(beam, ANN_OPENED_ROOTS, ANN_MAX_BEAM),
                                  params->search_width, part->segment.info.graph.degree);
    effort->walk.margin = (float)chosen.margin;
    effort->walk.anchor = ANN_MIN(k, effort->walk.beam) - 1;
    return true;
}

AnnEffort ann_part_plan(const AnnPart *part, const AnnSearchParams *params, const AnnMask *mask)
{
    uint32_t k = ANN_MAX(params->k, 1);
    AnnMask live = {part->tombstones.device, part->n_ranked - part->n_dead_ranked};
    AnnEffort effort = {.mask = mask ? *mask : live};

    if (part->kind == ANN_PART_IVFPQ && plan_probes(part, params, k, mask != nullptr, &effort))
        return effort;
    if (part->kind == ANN_PART_GRAPH && plan_walk(part, params, k, mask != nullptr, &effort))
        return effort;
    /* One more than there are shows the caller that none is left. */
    effort.window = round_count(exact_window(part, k), k, effort.mask.n_ranked + 1);
    effort.exact = true;
    effort.probe = ann_exact_probe(part->ivfpq.n_lists);
    return effort;
}
