/* ann_recall() and ann_tune(): search for some of an index's own rows, and judge the answers. */
#include "postgres.h"

#include "access/genam.h"
#include "access/xlog.h"
#include "common/pg_prng.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/float.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "pg/build/maintain.h"
#include "pg/compat.h"
#include "pg/fetch.h"
#include "pg/link/calls.h"
#include "pg/owner.h"
#include "pg/scan/guide.h"
#include "pg/store/entries.h"
#include "pg/target.h"
#include "protocol/clock.h"

#define MAX_K 10000
#define MAX_QUERIES 10000
/* Some entries are of rows that the snapshot cannot see. */
#define SPARE_FACTOR 4

typedef struct Probe {
    ItemPointerData tid;
    Datum vector;
    int n_true;   /* k, unless the table has fewer other rows */
    double reach; /* the distance of the last of those */
} Probe;

typedef struct Survey {
    AnnTarget target;
    int k;
    AnnFetcher *fetcher;
    IndexScanDesc scan;
    ScanKeyData key;
    FmgrInfo distance;
    LimitState limit;
    AnnGuide guide;
    ItemPointerData *found;
    Probe *queries;
    int n_queries;
} Survey;

typedef struct Reservoir {
    pg_prng_state random;
    ItemPointerData *tids;
    uint64 capacity;
    uint64 n_offered;
} Reservoir;

/* Every prefix of the reservoir is a fair sample too. */
static void offer(void *context, uint32 number, const AnnEntry *entry, const float *vector)
{
    Reservoir *reservoir = context;

    if (entry->row_class != ANN_ROW_RANKED)
        return;

    uint64 last = reservoir->n_offered++;
    uint64 place = pg_prng_uint64_range(&reservoir->random, 0, last);

    if (last < reservoir->capacity)
        reservoir->tids[last] = reservoir->tids[place];
    if (place < reservoir->capacity)
        reservoir->tids[place] = ann_tid_unpack(entry->tid);
}

static const AnnVector *read_vector(const Survey *survey, const ItemPointerData *tid)
{
    bool is_null = !ann_fetcher_find(survey->fetcher, tid, GetActiveSnapshot());
    Datum value = is_null ? 0 : ann_fetcher_value(survey->fetcher, &is_null);

    return is_null ? nullptr : ann_toast_read(survey->fetcher->toast, value, false);
}

static void sample_queries(Survey *survey, int n_wanted)
{
    Reservoir reservoir = {.capacity = (uint64)n_wanted * SPARE_FACTOR};
    AnnMeta meta;

    reservoir.tids = palloc0(reservoir.capacity * sizeof(ItemPointerData));
    do {
        pg_prng_seed(&reservoir.random, 0);
        reservoir.n_offered = 0;
        ann_meta_read(survey->target.index, &meta);
    } while (!ann_entries_visit_all(survey->target.index, &meta, offer, &reservoir));

    survey->queries = palloc(n_wanted * sizeof(Probe));
    for (uint64 i = 0;
         i < Min(reservoir.n_offered, reservoir.capacity) && survey->n_queries < n_wanted; i++) {
        const AnnVector *vector = read_vector(survey, &reservoir.tids[i]);

        if (vector)
            survey->queries[survey->n_queries++] =
                (Probe){.tid = reservoir.tids[i],
                        .vector = PointerGetDatum(
                            memcpy(palloc(VARSIZE(vector)), vector, VARSIZE(vector)))};
    }
}

typedef enum Purpose {
    PURPOSE_TRUTH,
    PURPOSE_RECALL,
    PURPOSE_TIME, /* leaving a row out takes a slower path than a user's query does */
} Purpose;

/* Fills found with the nearest visible rows, and counts them. */
static int search(Survey *survey, Probe *query, Purpose purpose)
{
    ItemPointer tid;
    int count = 0;

    survey->guide.may_approximate = purpose != PURPOSE_TRUTH;
    survey->guide.left_out = ann_tid_pack(&query->tid);
    if (purpose == PURPOSE_TIME)
        survey->guide.left_out.offset = InvalidOffsetNumber;
    survey->key.sk_argument = query->vector;
    index_rescan(survey->scan, nullptr, 0, &survey->key, 1);
    while (count < survey->k && (tid = index_getnext_tid(survey->scan, ForwardScanDirection)))
        if ((purpose == PURPOSE_TIME || !ItemPointerEquals(tid, &query->tid)) &&
            ann_fetcher_find(survey->fetcher, tid, GetActiveSnapshot()))
            survey->found[count++] = *tid;
    return count;
}

static double distance_to(Survey *survey, const Probe *query, const ItemPointerData *tid)
{
    const AnnVector *vector = read_vector(survey, tid);

    return vector ? DatumGetFloat8(
                        FunctionCall2(&survey->distance, PointerGetDatum(vector), query->vector))
                  : get_float8_nan();
}

static void start_scan(Survey *survey)
{
    Relation index = survey->target.index;
    Oid type = index->rd_opcintype[0];
    int16 strategy = (int16)ann_column(index).metric;
    Oid function = get_opcode(ann_column_operator(index));

    fmgr_info(function, &survey->distance);
    ScanKeyEntryInitialize(&survey->key, SK_ORDER_BY, 1, strategy, type, InvalidOid, function, 0);
    survey->limit.count = survey->k;
    survey->guide.limit = &survey->limit;
    ann_guide_attach(&survey->guide, &survey->key);
    survey->scan = ann_index_scan_begin(survey->target.table, index, GetActiveSnapshot(), 0, 1);
}

static int get_count(FunctionCallInfo fcinfo, int argument, const char *name, int most)
{
    int count = PG_GETARG_INT32(argument);

    if (count < 1 || count > most)
        ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                        errmsg("%s must be between 1 and %d", name, most)));
    return count;
}

static Survey *start_survey(AnnTarget target, int k, int n_queries)
{
    Survey *survey = palloc0(sizeof(*survey));

    survey->target = target;
    survey->k = k;
    survey->fetcher = ann_fetcher_open(target.table, target.index);
    survey->found = palloc(k * sizeof(ItemPointerData));
    sample_queries(survey, n_queries);
    start_scan(survey);
    for (Probe *query = survey->queries; query < survey->queries + survey->n_queries; query++) {
        query->n_true = search(survey, query, PURPOSE_TRUTH);
        if (query->n_true > 0)
            query->reach = distance_to(survey, query, &survey->found[query->n_true - 1]);
    }
    return survey;
}

static void end_survey(Survey *survey)
{
    index_endscan(survey->scan);
    ann_fetcher_close(survey->fetcher);
}

/* NaN if there is nothing to find. A row that ties with a true neighbour is as good. */
static double measure_recall(Survey *survey)
{
    double n_true = 0;
    double n_hits = 0;

    for (Probe *query = survey->queries; query < survey->queries + survey->n_queries; query++) {
        int count = search(survey, query, PURPOSE_RECALL);

        n_true += query->n_true;
        for (int i = 0; i < count; i++)
            n_hits += float8_le(distance_to(survey, query, &survey->found[i]), query->reach);
    }
    return n_true > 0 ? n_hits / n_true : get_float8_nan();
}

static double measure_mean_ms(Survey *survey)
{
    int64 start_ns = ann_clock_ns();

    for (Probe *query = survey->queries; query < survey->queries + survey->n_queries; query++)
        search(survey, query, PURPOSE_TIME);
    return (double)(ann_clock_ns() - start_ns) / ANN_NS_PER_MS / Max(survey->n_queries, 1);
}

PG_FUNCTION_INFO_V1(ann_recall);
Datum ann_recall(PG_FUNCTION_ARGS)
{
    int k = get_count(fcinfo, 1, "k", MAX_K);
    int n_queries = get_count(fcinfo, 2, "queries", MAX_QUERIES);
    AnnTarget target = ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_READ, AccessShareLock);
    AnnIdentity caller = ann_become_owner(target.table);
    Survey *survey = start_survey(target, k, n_queries);
    double recall = measure_recall(survey);

    end_survey(survey);
    ann_restore_identity(caller);
    ann_target_close(target);
    fcinfo->isnull = isnan(recall);
    PG_RETURN_FLOAT8(recall);
}

static void add_point(ReturnSetInfo *result, Survey *survey, double target_recall)
{
    set_config_option("ann.target_recall", psprintf("%g", target_recall), PGC_USERSET,
                      PGC_S_SESSION, GUC_ACTION_SAVE, true, ERROR, false);

    double recall = measure_recall(survey);
    Datum values[] = {Float8GetDatum(target_recall), Float8GetDatum(recall),
                      Float8GetDatum(measure_mean_ms(survey))};
    bool nulls[lengthof(values)] = {false};

    if (!isnan(recall))
        tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
}

PG_FUNCTION_INFO_V1(ann_tune);
Datum ann_tune(PG_FUNCTION_ARGS)
{
    static const double TARGETS[] = {0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 1};
    int k = get_count(fcinfo, 1, "k", MAX_K);
    int n_queries = get_count(fcinfo, 2, "queries", MAX_QUERIES);

    PreventCommandDuringRecovery("ann_tune()");
    InitMaterializedSRF(fcinfo, 0);
    ann_target_close(ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_READ, AccessShareLock));

    AnnTarget target =
        ann_target_open(PG_GETARG_OID(0), ANN_RIGHT_MAINTAIN, ShareUpdateExclusiveLock);

    /* Whatever has changed since it was calibrated is built, and so calibrated, afresh. */
    if (ann_maintain_index(target.table, target.index, ANN_PACE_FULL) == ANN_UPKEEP_NO_ENGINE)
        ann_report_no_engine();

    AnnIdentity caller = ann_become_owner(target.table);
    Survey *survey = start_survey(target, k, n_queries);

    for (size_t i = 0; i < lengthof(TARGETS); i++)
        add_point((ReturnSetInfo *)fcinfo->resultinfo, survey, TARGETS[i]);
    end_survey(survey);
    ann_restore_identity(caller);
    ann_target_close(target);
    return 0;
}
