#include "postgres.h"

#include "access/heaptoast.h"

#include "pg/column.h"
#include "pg/options.h"
#include "pg/scan/prices.h"
#include "pg/settings.h"

#define ASSUMED_BYTES 3072
#define TOAST_LOOKUP_NS 8000.0
#define TOASTED_BYTE_NS 1.5
#define INLINE_VECTOR_NS 100.0
#define INLINE_BYTE_NS 0.25

#define GPU_SEARCH_NS 100000.0
#define CPU_SEARCH_NS 50000.0
/* A mask goes through the socket. A GPU then reads every list or row, and a CPU only the mask's. */
#define GPU_MASKED_SEARCH_NS 400000.0
#define CPU_MASKED_SEARCH_NS 100000.0

static bool has_seen_cpu;

void ann_prices_note_device(bool is_gpu)
{
    has_seen_cpu = !is_gpu;
}

static double vector_ns(Relation index)
{
    size_t bits = (size_t)ann_column_declared_width(index) * ann_column(index).element_bits;
    size_t bytes = bits == 0 ? ASSUMED_BYTES : bits / BITS_PER_BYTE;

    /* An expression usually shortens a vector that is too wide to index as it is. */
    if (bytes > TOAST_TUPLE_THRESHOLD || index->rd_index->indkey.values[0] == 0)
        return TOAST_LOOKUP_NS + TOASTED_BYTE_NS * (double)bytes;
    return INLINE_VECTOR_NS + INLINE_BYTE_NS * (double)bytes;
}

AnnPrices ann_prices(Relation index)
{
    bool is_cpu = has_seen_cpu || ann_engine_settings().device == ANN_DEVICE_CPU;

    return (AnnPrices){
        .vector_ns = vector_ns(index),
        .search_ns = is_cpu ? CPU_SEARCH_NS : GPU_SEARCH_NS,
        .masked_search_ns = is_cpu ? CPU_MASKED_SEARCH_NS : GPU_MASKED_SEARCH_NS,
        .reads_every_row = ann_build_options(index).quantization == ANN_QUANTIZATION_BINARY &&
                           ann_search_params(index).target_recall >= 1,
    };
}

double ann_prices_few_rows(const AnnPrices *prices, double k)
{
    return k + prices->masked_search_ns / (prices->vector_ns + ANN_CANDIDATE_NS / 2);
}
