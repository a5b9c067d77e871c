#include "postgres.h"

#include <limits.h>

#include "utils/guc.h"
#include "utils/guc_tables.h"

#include "pg/handler.h"
#include "pg/options.h"
#include "pg/settings.h"

bool ann_background_maintenance;

static int device;
static int gpu_memory_limit_mb;
static int host_memory_limit_mb;

static double target_recall;
static int n_probes;
static double refine_ratio;
static int lut_dtype;
static int distance_dtype;
static int itopk_size;
static int search_width;
static bool persistent;
static int persistent_lifetime_ms;

static const struct config_generic *target_recall_setting;

static const struct config_enum_entry devices[] = {{"auto", ANN_DEVICE_AUTO, false},
                                                   {"gpu", ANN_DEVICE_GPU, false},
                                                   {"cpu", ANN_DEVICE_CPU, false},
                                                   {nullptr, 0, false}};

static const struct config_enum_entry lut_dtypes[] = {{"auto", ANN_DTYPE_AUTO, false},
                                                      {"fp32", ANN_DTYPE_FP32, false},
                                                      {"fp16", ANN_DTYPE_FP16, false},
                                                      {"fp8", ANN_DTYPE_FP8, false},
                                                      {nullptr, 0, false}};

static const struct config_enum_entry distance_dtypes[] = {{"auto", ANN_DTYPE_AUTO, false},
                                                           {"fp32", ANN_DTYPE_FP32, false},
                                                           {"fp16", ANN_DTYPE_FP16, false},
                                                           {nullptr, 0, false}};

static bool check_refine_ratio(double *value, void **extra, GucSource source)
{
    GUC_check_errdetail("Valid values are 0, for automatic, and 1 to %d.", ANN_MAX_REFINE_RATIO);
    return *value == 0 || *value >= 1;
}

/* These are PGC_SIGHUP because a library that loads on demand cannot define PGC_POSTMASTER ones. */
static void define_engine_settings(void)
{
    DefineCustomEnumVariable("ann.device", "Device that builds and searches indexes.",
                             "auto uses a GPU where there is one.", &device, ANN_DEVICE_AUTO,
                             devices, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("ann.gpu_memory_limit", "GPU memory for indexes and builds.",
                            "0 means 80% of the card.", &gpu_memory_limit_mb, 0, 0, INT_MAX,
                            PGC_SIGHUP, GUC_UNIT_MB, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("ann.host_memory_limit",
                            "Host memory for indexes and builds on the CPU device.",
                            "0 means 40% of the machine.", &host_memory_limit_mb, 0, 0, INT_MAX,
                            PGC_SIGHUP, GUC_UNIT_MB, nullptr, nullptr, nullptr);
}

static void define_search_settings(void)
{
    DefineCustomRealVariable("ann.target_recall", "Share of the true nearest rows to aim for.",
                             "1 makes every search exact.", &target_recall, 0.95,
                             ANN_MIN_TARGET_RECALL, 1, PGC_USERSET, GUC_EXPLAIN, nullptr, nullptr,
                             nullptr);
    DefineCustomIntVariable("ann.n_probes", "Lists that a gpu_ivfpq search reads at first.",
                            "0 follows ann.target_recall.", &n_probes, 0, 0, ANN_MAX_LISTS,
                            PGC_USERSET, GUC_EXPLAIN, nullptr, nullptr, nullptr);
    DefineCustomRealVariable(
        "ann.refine_ratio", "Candidates to check against the table for each row returned.",
        "0 follows ann.target_recall.", &refine_ratio, 0, 0, ANN_MAX_REFINE_RATIO, PGC_USERSET,
        GUC_EXPLAIN, check_refine_ratio, nullptr, nullptr);
    DefineCustomEnumVariable("ann.lut_dtype", "Least precision of gpu_ivfpq's lookup tables.",
                             nullptr, &lut_dtype, ANN_DTYPE_AUTO, lut_dtypes, PGC_USERSET,
                             GUC_EXPLAIN, nullptr, nullptr, nullptr);
    DefineCustomEnumVariable("ann.internal_distance_dtype",
                             "Least precision of gpu_ivfpq's sums over lookup tables.", nullptr,
                             &distance_dtype, ANN_DTYPE_AUTO, distance_dtypes, PGC_USERSET,
                             GUC_EXPLAIN, nullptr, nullptr, nullptr);
    target_recall_setting = find_option("ann.target_recall", false, false, ERROR);
}

static void define_graph_settings(void)
{
    DefineCustomIntVariable("ann.itopk_size", "Rows that a gpu_cagra search keeps as it walks.",
                            "0 follows ann.target_recall.", &itopk_size, 0, 0, ANN_MAX_BEAM,
                            PGC_USERSET, GUC_EXPLAIN, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("ann.search_width", "Rows whose edges each step of that walk follows.",
                            "0 follows ann.itopk_size.", &search_width, 0, 0, ANN_MAX_SEARCH_WIDTH,
                            PGC_USERSET, GUC_EXPLAIN, nullptr, nullptr, nullptr);
    DefineCustomBoolVariable("ann.persistent", "Sends gpu_cagra queries to the persistent kernel.",
                             "Otherwise they are batched and launched.", &persistent, true,
                             PGC_USERSET, GUC_EXPLAIN, nullptr, nullptr, nullptr);
    DefineCustomIntVariable("ann.persistent_lifetime",
                            "How long the persistent kernel waits for another query.", nullptr,
                            &persistent_lifetime_ms, 2000, 1, INT_MAX, PGC_SIGHUP, GUC_UNIT_MS,
                            nullptr, nullptr, nullptr);
}

void ann_settings_define(void)
{
    define_engine_settings();
    define_search_settings();
    define_graph_settings();
    DefineCustomBoolVariable(
        "ann.background_maintenance", "Seals, merges and shrinks indexes in a background worker.",
        nullptr, &ann_background_maintenance, true, PGC_SIGHUP, 0, nullptr, nullptr, nullptr);
    MarkGUCPrefixReserved("ann");
}

AnnEngineSettings ann_engine_settings(void)
{
    return (AnnEngineSettings){device, gpu_memory_limit_mb, host_memory_limit_mb};
}

uint32 ann_persistent_lifetime_ms(Relation index)
{
    return persistent && ann_method_kind(index) == ANN_PART_GRAPH ? persistent_lifetime_ms : 0;
}

AnnSearchParams ann_search_params(Relation index)
{
    const AnnOptions *options = (const AnnOptions *)index->rd_options;
    AnnSearchParams params = {.target_recall = (float)target_recall,
                              .n_probes = n_probes,
                              .refine_ratio = (float)refine_ratio,
                              .lut_dtype = lut_dtype,
                              .distance_dtype = distance_dtype,
                              .itopk_size = itopk_size,
                              .search_width = search_width};

    /* A session that names a recall means it, whatever effort the index was given. */
    if (!options || target_recall_setting->source >= PGC_S_CLIENT)
        return params;
    if (options->target_recall > 0)
        params.target_recall = (float)options->target_recall;
    if (params.n_probes == 0)
        params.n_probes = options->n_probes;
    if (params.itopk_size == 0)
        params.itopk_size = options->itopk_size;
    if (params.search_width == 0)
        params.search_width = options->search_width;
    if (params.refine_ratio == 0)
        params.refine_ratio = (float)options->refine_ratio;
    return params;
}
