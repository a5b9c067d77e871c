#include "postgres.h"

#include "utils/memutils.h"

#include "pg/scan/ahead.h"

/* A block's queries, and its k rows for each, stay within about this. */
#define BLOCK_BYTES ((size_t)4 << 20)
#define MAX_BLOCK_QUERIES 1024
#define NO_ANSWER PG_UINT32_MAX

struct AnnAhead {
    MemoryContext context; /* of the block */

    /* What the scan asked first for the latest row. A second question is a rerun's. */
    AnnQuestion model;
    uint32 dims; /* 0 while there is no model */
    bool wants_model;

    AnnQuestion question;
    AnnAnswer *answers;
    uint32 *numbers; /* of each vector's query and answer */
    uint32 n_vectors;
    uint32 position;
    uint32 n_taken;
};

AnnAhead *ann_ahead_create(void)
{
    AnnAhead *ahead = palloc0(sizeof(*ahead));

    ahead->context =
        AllocSetContextCreate(CurrentMemoryContext, "ann read-ahead", ALLOCSET_DEFAULT_SIZES);
    ahead->wants_model = true;
    return ahead;
}

uint32 ann_ahead_most_queries(const AnnAhead *ahead)
{
    size_t bytes = ahead->dims * sizeof(float) + 2 * sizeof(AnnCandidate) * ahead->model.params.k;

    return ahead->dims == 0 ? 0 : (uint32)Min(BLOCK_BYTES / bytes, MAX_BLOCK_QUERIES);
}

static void prepare_queries(AnnAhead *ahead, Relation index, uint32 width,
                            const AnnVector *const *vectors, uint32 n_vectors)
{
    AnnColumn column = ann_column(index);
    float *queries = palloc(sizeof(float) * ahead->dims * n_vectors);

    ahead->question = ahead->model;
    ahead->question.queries = queries;
    ahead->question.n_queries = 0;
    ahead->numbers = palloc(sizeof(uint32) * n_vectors);
    for (uint32 i = 0; i < n_vectors; i++) {
        float *query = queries + (size_t)ahead->question.n_queries * ahead->dims;
        bool is_ranked = vectors[i] && ann_column_width(&column, vectors[i]) == width &&
                         ann_column_read(&column, vectors[i], query) == ANN_ROW_RANKED;

        ahead->numbers[i] = is_ranked ? ahead->question.n_queries++ : NO_ANSWER;
    }
}

void ann_ahead_search(AnnAhead *ahead, Relation index, const AnnVector *const *vectors,
                      uint32 n_vectors)
{
    MemoryContextReset(ahead->context);
    ahead->n_vectors = ahead->n_taken = 0;
    if (n_vectors > ann_ahead_most_queries(ahead))
        return;

    MemoryContext caller = MemoryContextSwitchTo(ahead->context);
    AnnMetaHeader header = ann_meta_read_header(index);

    prepare_queries(ahead, index, header.width, vectors, n_vectors);
    ahead->answers = palloc(sizeof(AnnAnswer) * n_vectors);
    if (ahead->question.n_queries > 0 && ann_ask(index, &header, &ahead->question, ahead->answers))
        ahead->n_vectors = n_vectors;
    MemoryContextSwitchTo(caller);
}

void ann_ahead_seek(AnnAhead *ahead, uint32 position)
{
    ahead->position = position;
    ahead->wants_model = true;
}

uint32 ann_ahead_count_taken(const AnnAhead *ahead)
{
    return ahead->n_taken;
}

static bool is_same_question(const AnnAhead *ahead, uint32 number, const AnnQuestion *question)
{
    const float *query = ahead->question.queries + (size_t)number * ahead->dims;

    /* NOLINTBEGIN(bugprone-suspicious-memory-comparison): equal bits are what is meant */
    return question->mask == ahead->question.mask &&
           memcmp(&question->params, &ahead->question.params, sizeof(question->params)) == 0 &&
           memcmp(question->queries, query, sizeof(float) * ahead->dims) == 0;
    /* NOLINTEND(bugprone-suspicious-memory-comparison) */
}

bool ann_ahead_take(AnnAhead *ahead, const AnnQuestion *question, uint32 dims, AnnAnswer *answer)
{
    if (ahead->wants_model) {
        ahead->model = *question;
        ahead->dims = dims;
        ahead->wants_model = false;
    }

    uint32 number =
        ahead->position < ahead->n_vectors ? ahead->numbers[ahead->position] : NO_ANSWER;

    if (number == NO_ANSWER || !is_same_question(ahead, number, question))
        return false;
    *answer = ahead->answers[number];

    size_t bytes = answer->result.n_candidates * sizeof(AnnCandidate);

    answer->candidates = memcpy(palloc(bytes), answer->candidates, bytes);
    answer->result.engine_ns /= ahead->question.n_queries;
    ahead->n_taken++;
    return true;
}

void ann_ahead_forget(AnnAhead *ahead)
{
    ahead->dims = ahead->n_vectors = 0;
}
