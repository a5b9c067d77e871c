#include "postgres.h"

#include "utils/memutils.h"

#include "pg/scan/ahead.h"

/* A block's queries, and its k rows for each, stay within about this. */
#define BLOCK_BYTES ((size_t)4 << 20)
#define MAX_BLOCK_QUERIES 1024
#define NO_ANSWER PG_UINT32_MAX

typedef struct QueryBlock {
    MemoryContext context;
    AnnMetaHeader header;
    AnnQuestion question;
    AnnAnswer *answers;
    const AnnVector *const *vectors;
    uint32 *numbers;  /* of each vector's query and answer */
    uint32 n_vectors; /* 0 where there are no answers to be had */
    uint32 n_previewed;
} QueryBlock;

struct AnnAhead {
    Relation index;

    /* What the scan asked first for the latest row. A second question is a rerun's. */
    AnnQuestion model;
    uint32 dims; /* 0 while there is no model */
    bool wants_model;

    QueryBlock present;
    QueryBlock next;
    AnnCourier *courier;
    uint32 position;
    uint32 n_taken;
};

AnnAhead *ann_ahead_create(Relation index)
{
    AnnAhead *ahead = palloc0(sizeof(*ahead));

    ahead->index = index;
    ahead->present.context =
        AllocSetContextCreate(CurrentMemoryContext, "ann read-ahead", ALLOCSET_DEFAULT_SIZES);
    ahead->next.context =
        AllocSetContextCreate(CurrentMemoryContext, "ann read-ahead", ALLOCSET_DEFAULT_SIZES);
    ahead->courier = ann_courier_create();
    ahead->wants_model = true;
    return ahead;
}

uint32 ann_ahead_most_queries(const AnnAhead *ahead)
{
    size_t bytes = ahead->dims * sizeof(float) + 2 * sizeof(AnnCandidate) * ahead->model.params.k;

    return ahead->dims == 0 ? 0 : (uint32)Min(BLOCK_BYTES / bytes, MAX_BLOCK_QUERIES);
}

static void read_queries(QueryBlock *block, const AnnColumn *column)
{
    const AnnVector *const *vectors = block->vectors;
    size_t dims = block->header.dims;
    float *queries = palloc(sizeof(float) * dims * block->n_vectors);

    block->question.queries = queries;
    block->question.n_queries = 0;
    block->numbers = palloc(sizeof(uint32) * block->n_vectors);
    for (uint32 i = 0; i < block->n_vectors; i++) {
        float *query = queries + block->question.n_queries * dims;
        bool is_ranked = vectors[i] &&
                         ann_column_width(column, vectors[i]) == block->header.width &&
                         ann_column_read(column, vectors[i], query) == ANN_ROW_RANKED;

        block->numbers[i] = is_ranked ? block->question.n_queries++ : NO_ANSWER;
    }
}

void ann_ahead_prepare(AnnAhead *ahead, const AnnVector *const *vectors, uint32 n_vectors,
                       bool is_early)
{
    QueryBlock *block = &ahead->next;

    ann_courier_abandon(ahead->courier);
    MemoryContextReset(block->context);
    *block = (QueryBlock){.context = block->context};
    if (n_vectors == 0 || n_vectors > ann_ahead_most_queries(ahead))
        return;

    MemoryContext caller = MemoryContextSwitchTo(block->context);
    AnnColumn column = ann_column(ahead->index);

    *block = (QueryBlock){.context = block->context,
                          .header = ann_meta_read_header(ahead->index),
                          .question = ahead->model,
                          .answers = palloc(sizeof(AnnAnswer) * n_vectors),
                          .vectors = vectors,
                          .n_vectors = n_vectors};
    read_queries(block, &column);
    MemoryContextSwitchTo(caller);
    if (block->question.n_queries == 0)
        block->n_vectors = 0;
    else if (is_early)
        ann_courier_send(ahead->courier, ahead->index, &block->header, &block->question);
}

void ann_ahead_advance(AnnAhead *ahead)
{
    QueryBlock block = ahead->next;
    MemoryContext caller = MemoryContextSwitchTo(block.context);

    if (block.n_vectors > 0 && !ann_courier_collect(ahead->courier, block.answers) &&
        !ann_ask(ahead->index, &block.header, &block.question, block.answers))
        block.n_vectors = 0;
    MemoryContextSwitchTo(caller);
    ahead->next = (QueryBlock){.context = ahead->present.context};
    ahead->present = block;
    ahead->n_taken = 0;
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

/* NULL if the block has none for the expected vector. */
static const float *expected_query(const AnnAhead *ahead)
{
    const QueryBlock *block = &ahead->present;

    if (ahead->position >= block->n_vectors || block->numbers[ahead->position] == NO_ANSWER)
        return nullptr;
    return block->question.queries + (size_t)block->numbers[ahead->position] * block->header.dims;
}

const float *ann_ahead_query(const AnnAhead *ahead, const AnnVector *vector, AnnMetaHeader *header)
{
    const float *query = expected_query(ahead);

    if (!query || ahead->present.vectors[ahead->position] != vector)
        return nullptr;
    *header = ahead->present.header;
    return query;
}

static bool is_expected(const AnnAhead *ahead, const AnnQuestion *question)
{
    const QueryBlock *block = &ahead->present;
    const float *query = expected_query(ahead);

    /* NOLINTBEGIN(bugprone-suspicious-memory-comparison): equal bits are what is meant */
    return query && question->mask == block->question.mask &&
           memcmp(&question->params, &block->question.params, sizeof(question->params)) == 0 &&
           (question->queries == query ||
            memcmp(question->queries, query, sizeof(float) * block->header.dims) == 0);
    /* NOLINTEND(bugprone-suspicious-memory-comparison) */
}

bool ann_ahead_take(AnnAhead *ahead, const AnnQuestion *question, uint32 dims, AnnAnswer *answer)
{
    const QueryBlock *block = &ahead->present;

    if (ahead->wants_model) {
        ahead->model = *question;
        ahead->dims = dims;
        ahead->wants_model = false;
    }
    if (!is_expected(ahead, question))
        return false;
    *answer = block->answers[block->numbers[ahead->position]];

    size_t bytes = answer->result.n_candidates * sizeof(AnnCandidate);

    answer->candidates = memcpy(palloc(bytes), answer->candidates, bytes);
    answer->result.engine_ns /= block->question.n_queries;
    ahead->n_taken++;
    return true;
}

uint32 ann_ahead_preview(AnnAhead *ahead, uint32 most, const AnnAnswer **answers)
{
    QueryBlock *block = &ahead->present;
    uint32 number = block->numbers[ahead->position];

    if (number < block->n_previewed)
        return 0;
    block->n_previewed = Min(number + most, block->question.n_queries);
    *answers = &block->answers[number];
    return block->n_previewed - number;
}

void ann_ahead_forget(AnnAhead *ahead)
{
    ahead->dims = ahead->present.n_vectors = ahead->next.n_vectors = 0;
}
