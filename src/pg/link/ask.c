#include "postgres.h"

#include <sched.h>

#include "miscadmin.h"
#include "utils/wait_event.h"

#include "pg/link/ask.h"
#include "pg/link/upload.h"
#include "pg/settings.h"
#include "protocol/clock.h"

/* A signal that comes just before the sleep, or the engine's death, is seen this late at most. */
#define SLEEP_NS (20 * ANN_NS_PER_MS)
#define MAX_RESTARTS 5
/* Indexes that keep evicting each other must not hold a query for ever. */
#define MAX_UPLOADS 20
#define FIRST_CAPACITY 64

typedef struct Inquiry {
    AnnSearchRequest request;
    const AnnQuestion *question;
    AnnAnswer *answers;
    uint32 lifetime_ms;
} Inquiry;

static void keep_answer(AnnAnswer *answer, const AnnSearchResult *result,
                        const AnnCandidate *candidates)
{
    size_t bytes = result->n_candidates * sizeof(AnnCandidate);

    answer->result = *result;
    answer->candidates = palloc_extended(bytes, MCXT_ALLOC_HUGE);
    memcpy(answer->candidates, candidates, bytes);
}

/* Yielding lets other backends run, and spares the engine a system call to wake this one. */
static bool await_slot(const AnnLink *link, AnnSlot *slot)
{
    int64 spin_until_ns = ann_clock_ns() + link->slots->lanes[ann_slot_lane(slot)].backend_spin_ns;

    while (!ann_slot_is_done(slot) && ann_clock_ns() < spin_until_ns)
        sched_yield();
    while (!ann_slot_is_done(slot)) {
        pgstat_report_wait_start(ann_link_wait_event());
        ann_slot_sleep(slot, SLEEP_NS);
        pgstat_report_wait_end();
        CHECK_FOR_INTERRUPTS();
        if (!ann_slot_is_done(slot) && ann_link_has_hung_up(link))
            return false;
    }
    return true;
}

static AnnStatus use_slot(const AnnLink *link, AnnSlot *slot, Inquiry *inquiry)
{
    slot->request = inquiry->request;
    slot->request.capacity = ANN_SLOT_CANDIDATES;
    slot->lifetime_ms = inquiry->lifetime_ms;
    memcpy(slot->query, inquiry->question->queries, inquiry->request.dims * sizeof(float));
    ann_slot_submit(link->slots, slot, link->id);
    if (!await_slot(link, slot))
        return ANN_GONE;
    if (slot->status == ANN_OK)
        keep_answer(inquiry->answers, &slot->result, slot->candidates);
    else if (slot->status == ANN_TOO_LARGE)
        inquiry->request.capacity = Max(inquiry->request.capacity, slot->result.n_candidates);
    return slot->status;
}

static AnnStatus ask_by_slot(const AnnLink *link, Inquiry *inquiry)
{
    AnnSlot *slot = ann_slot_claim(link->slots, link->id);
    volatile AnnStatus status = ANN_TOO_LARGE;

    if (!slot)
        return status;
    PG_TRY();
    {
        status = use_slot(link, slot, inquiry);
    }
    PG_FINALLY();
    {
        ann_slot_release(slot, link->id);
    }
    PG_END_TRY();
    return status;
}

static AnnRequest make_request(const AnnSearchRequest *each, const AnnQuestion *question)
{
    return (AnnRequest){
        .kind = ANN_REQUEST_SEARCH,
        .search = {*each, question->n_queries, question->n_mask_tids, question->left_out}};
}

static AnnStatus send_question(AnnLink *link, const AnnRequest *request,
                               const AnnQuestion *question, AnnError *error)
{
    AnnSearchLayout layout = ann_search_layout(request);

    if (ann_link_reserve(link, layout.end, error) != ANN_OK)
        return error->status;
    memcpy(link->scratch, question->queries, layout.results);
    if (question->n_mask_tids > 0)
        memcpy(link->scratch + layout.mask, question->mask, layout.end - layout.mask);
    ann_link_send(link, request);
    return ANN_OK;
}

/* With ANN_TOO_LARGE, sets the capacity to offer next time. */
static AnnStatus await_answers(AnnLink *link, const AnnRequest *request, AnnAnswer *answers,
                               uint32 *capacity, AnnError *error)
{
    AnnSearchLayout layout = ann_search_layout(request);

    if (ann_link_await(link, nullptr, error) != ANN_OK && error->status != ANN_TOO_LARGE)
        return error->status;

    const AnnSearchResult *results = (const AnnSearchResult *)(link->scratch + layout.results);
    const AnnCandidate *candidates = (const AnnCandidate *)(link->scratch + layout.candidates);

    if (error->status == ANN_TOO_LARGE)
        *capacity = results[0].n_candidates;
    for (size_t q = 0; error->status == ANN_OK && q < request->search.n_queries; q++)
        keep_answer(&answers[q], &results[q], candidates + q * request->search.request.capacity);
    return error->status;
}

static AnnStatus ask_by_socket(AnnLink *link, Inquiry *inquiry, AnnError *error)
{
    AnnRequest request = make_request(&inquiry->request, inquiry->question);

    if (send_question(link, &request, inquiry->question, error) == ANN_OK &&
        await_answers(link, &request, inquiry->answers, &inquiry->request.capacity, error) ==
            ANN_OK &&
        inquiry->question->n_queries == 1)
        ann_link_trim(link);
    return error->status;
}

static AnnStatus ask_once(AnnLink *link, Inquiry *inquiry, AnnError *error)
{
    const AnnQuestion *question = inquiry->question;

    if (question->n_queries == 1 && question->n_mask_tids == 0 && question->left_out.offset == 0 &&
        inquiry->request.capacity <= ANN_SLOT_CANDIDATES) {
        AnnStatus status = ask_by_slot(link, inquiry);

        if (status == ANN_GONE)
            ann_link_close(link);
        if (status == ANN_OK || status == ANN_STALE || status == ANN_GONE)
            return status;
    }
    return ask_by_socket(link, inquiry, error);
}

static void warn_alone(Relation index, const char *reason)
{
    ereport(WARNING, (errcode(ERRCODE_INSUFFICIENT_RESOURCES),
                      errmsg("the ann engine cannot search index \"%s\", so the table is read",
                             RelationGetRelationName(index)),
                      errdetail("The reason: %s.", reason)));
}

bool ann_ask(Relation index, const AnnMetaHeader *header, const AnnQuestion *question,
             AnnAnswer *answers)
{
    Inquiry inquiry = {{ann_meta_key(index, header), header->version, header->dims, FIRST_CAPACITY,
                        question->params},
                       question,
                       answers,
                       ann_persistent_lifetime_ms(index)};
    int n_restarts = 0;
    int n_uploads = 0;
    AnnLink *link;

    while ((link = ann_link_of_session())) {
        AnnError error;

        error.status = ANN_OK;

        AnnStatus status = ask_once(link, &inquiry, &error);

        if (status == ANN_OK)
            return true;
        if (status == ANN_STALE) {
            error.status = ANN_OK;
            status = n_uploads++ < MAX_UPLOADS
                         ? ann_upload_index(link, index, &error)
                         : ann_fail(&error, ANN_NO_MEMORY, "other indexes keep evicting it");
        }
        if (status == ANN_NO_MEMORY || (status == ANN_GONE && n_restarts++ == MAX_RESTARTS)) {
            warn_alone(index, status == ANN_GONE ? "the engine keeps stopping" : error.message);
            break;
        }
        if (status != ANN_OK && status != ANN_GONE && status != ANN_TOO_LARGE)
            ann_link_raise(index, &error);
    }
    return false;
}

struct AnnCourier {
    AnnLink link;
    AnnRequest request;
    uint32 capacity;
    bool is_out;
};

AnnCourier *ann_courier_create(void)
{
    AnnCourier *courier = palloc0(sizeof(*courier));

    courier->capacity = FIRST_CAPACITY;
    ann_link_tie_to_context(&courier->link);
    return courier;
}

void ann_courier_send(AnnCourier *courier, Relation index, const AnnMetaHeader *header,
                      const AnnQuestion *question)
{
    AnnSearchRequest each = {ann_meta_key(index, header), header->version, header->dims,
                             courier->capacity, question->params};
    AnnError error = {};

    courier->request = make_request(&each, question);
    courier->is_out = ann_link_open(&courier->link) &&
                      send_question(&courier->link, &courier->request, question, &error) == ANN_OK;
}

bool ann_courier_collect(AnnCourier *courier, AnnAnswer *answers)
{
    bool was_out = courier->is_out;
    AnnError error = {};

    courier->is_out = false;
    return was_out && await_answers(&courier->link, &courier->request, answers, &courier->capacity,
                                    &error) == ANN_OK;
}

void ann_courier_abandon(AnnCourier *courier)
{
    if (courier->is_out)
        ann_link_close(&courier->link);
    courier->is_out = false;
}
