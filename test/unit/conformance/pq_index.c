#include "pq_index.h"

/* Each block is a reflection with its rows shifted by one, so that it is not its own transpose. */
static float *make_rotation(uint32_t rot_dim, uint32_t rot_block)
{
    float *rotation = host_array((size_t)rot_dim * rot_block, sizeof(float));

    for (size_t start = 0; start < rot_dim; start += rot_block) {
        size_t size = ANN_MIN(rot_block, rot_dim - start);
        const float *axis = random_matrix(DATA_NORMAL, 1, size);
        double factor = 2 / exact_dot(axis, axis, size);

        for (size_t i = 0; i < size; i++)
            for (size_t j = 0; j < size; j++)
                rotation[(start + (i + 1) % size) * rot_block + j] =
                    (float)((i == j) - factor * axis[i] * axis[j]);
    }
    return rotation;
}

void pq_index_rotate(const PqIndex *index, float *to, const float *vector)
{
    const AnnIvfPq *host = &index->host;

    for (size_t j = 0; j < index->rot_dim; j++) {
        size_t start = host->rotation ? j / host->rot_block * host->rot_block : j;

        if (start >= host->dims)
            to[j] = 0;
        else if (host->rotation)
            to[j] = (float)exact_dot(host->rotation + j * host->rot_block, vector + start,
                                     ANN_MIN(host->rot_block, host->dims - start));
        else
            to[j] = vector[j];
    }
}

/* One list takes a quarter of the rows, and every third is empty. */
static void deal_rows(PqIndex *index)
{
    AnnIvfPq *host = &index->host;
    uint32_t *starts = host_array(host->n_lists + 1, sizeof(uint32_t));

    for (uint32_t row = 0; row < host->n_rows; row++) {
        uint32_t list = random_below(4) == 0 ? host->n_lists / 2 : random_below(host->n_lists);

        starts[1 + list - (list % 3 == 1)]++;
    }
    index->lists = host_array(host->n_rows, sizeof(uint32_t));
    for (uint32_t list = 0; list < host->n_lists; list++) {
        host->longest_list = ANN_MAX(host->longest_list, starts[list + 1]);
        starts[list + 1] += starts[list];
        for (uint32_t row = starts[list]; row < starts[list + 1]; row++)
            index->lists[row] = list;
    }
    host->list_starts = starts;
}

static void make_rows(PqIndex *index, Data data)
{
    size_t n_rows = index->host.n_rows, dims = index->host.dims;
    float *residual = host_array(dims, sizeof(float));

    index->rows = random_matrix(data, n_rows, dims);
    index->residuals = host_array(n_rows * index->rot_dim, sizeof(float));
    for (size_t row = 0; row < n_rows; row++) {
        const float *centroid = index->host.centroids + index->lists[row] * dims;

        for (size_t i = 0; i < dims; i++) {
            index->rows[row * dims + i] += centroid[i];
            residual[i] = index->rows[row * dims + i] - centroid[i];
        }
        pq_index_rotate(index, index->residuals + row * index->rot_dim, residual);
    }
}

size_t pq_index_codewords(const PqIndex *index)
{
    const AnnIvfPq *host = &index->host;
    size_t n_books = host->codebook_kind == ANN_CODEBOOK_CLUSTER ? host->n_lists : host->pq_dim;

    return n_books << host->pq_bits;
}

/* Codewords have about the scale of a residual's subspace. */
static float *make_codebooks(const PqIndex *index, Data data)
{
    size_t n_floats = pq_index_codewords(index) * index->host.pq_len;

    return random_matrix(data >= DATA_TIES ? DATA_NORMAL : data,
                         ANN_DIV_CEIL(n_floats, index->host.dims), index->host.dims);
}

PqIndex pq_index_make(const PqShape *shape)
{
    Data residual_data = shape->data == DATA_OFFSET ? DATA_NORMAL : shape->data;
    PqIndex index = {.host = {.dims = shape->dims,
                              .n_rows = shape->n_rows,
                              .n_lists = shape->n_lists,
                              .pq_dim = shape->pq_dim,
                              .pq_len = ANN_DIV_CEIL(shape->dims, shape->pq_dim),
                              .pq_bits = shape->pq_bits,
                              .rot_block = shape->rot_block,
                              .codebook_kind = shape->codebook_kind}};
    AnnIvfPq *host = &index.host;

    index.rot_dim = host->pq_dim * host->pq_len;
    host->centroids = random_matrix(shape->data, host->n_lists, host->dims);
    host->codebooks = make_codebooks(&index, residual_data);
    if (host->rot_block > 0)
        host->rotation = make_rotation(index.rot_dim, host->rot_block);
    deal_rows(&index);
    make_rows(&index, residual_data);
    index.rotated_centroids = host_array((size_t)host->n_lists * index.rot_dim, sizeof(float));
    for (size_t list = 0; list < host->n_lists; list++)
        pq_index_rotate(&index, index.rotated_centroids + list * index.rot_dim,
                        host->centroids + list * host->dims);
    return index;
}

static size_t code_words(const AnnIvfPq *host)
{
    return ANN_ROUND_UP((size_t)host->n_rows, ANN_PQ_GROUP_ROWS) *
           ann_pq_words(host->pq_dim, host->pq_bits);
}

AnnIvfPq pq_index_upload(const PqIndex *index, Rig rig)
{
    const AnnIvfPq *host = &index->host;
    AnnIvfPq copy = *host;

    copy.centroids = to_device(rig, host->centroids, host->n_lists, host->dims * sizeof(float));
    copy.rotation = to_device(rig, host->rotation, index->rot_dim, host->rot_block * sizeof(float));
    copy.codebooks =
        to_device(rig, host->codebooks, pq_index_codewords(index), host->pq_len * sizeof(float));
    copy.list_starts = to_device(rig, host->list_starts, host->n_lists + 1, sizeof(uint32_t));
    copy.list_reach = to_device(rig, host->list_reach, host->n_lists, sizeof(float));
    copy.codes = to_device(rig, host->codes, code_words(host), sizeof(uint32_t));
    copy.terms = to_device(rig, host->terms, host->n_rows, sizeof(AnnPqTerms));
    return copy;
}

static float *measure_reach(const PqIndex *index)
{
    const AnnIvfPq *host = &index->host;
    float *reach = host_array(host->n_lists, sizeof(float));

    for (size_t row = 0; row < host->n_rows; row++) {
        size_t list = index->lists[row];
        double sum = exact_norm(host->centroids + list * host->dims, host->dims) +
                     exact_norm(index->residuals + row * index->rot_dim, index->rot_dim) +
                     host->terms[row].error;

        reach[list] = fmaxf(reach[list], nextafterf((float)sum, INFINITY));
    }
    return reach;
}

/* Encodes in two calls, as a streaming build does. */
void pq_index_encode(PqIndex *index, Rig rig)
{
    AnnIvfPq *host = &index->host;
    AnnIvfPq copy = pq_index_upload(index, rig);
    size_t n_rows = host->n_rows, row_bytes = index->rot_dim * sizeof(float);
    size_t split = n_rows / 2 / ANN_PQ_GROUP_ROWS * ANN_PQ_GROUP_ROWS;
    const float *residuals = to_device(rig, index->residuals, n_rows, row_bytes);
    const uint32_t *lists = to_device(rig, index->lists, n_rows, sizeof(uint32_t));
    const float *centroids = to_device(rig, index->rotated_centroids, host->n_lists, row_bytes);

    copy.codes = device_array(rig, code_words(host), sizeof(uint32_t));
    copy.terms = device_array(rig, n_rows, sizeof(AnnPqTerms));
    rig.device->pq_encode(rig.queue, &copy, 0, residuals, lists, split, centroids);
    rig.device->pq_encode(rig.queue, &copy, split, residuals + split * index->rot_dim,
                          lists + split, n_rows - split, centroids);
    host->codes = to_host(rig, copy.codes, code_words(host), sizeof(uint32_t));
    host->terms = to_host(rig, copy.terms, n_rows, sizeof(AnnPqTerms));
    host->list_reach = measure_reach(index);
}

/* Bit by bit, straight from the definition. Bits past the last word read as zero. */
uint32_t pq_index_code(const PqIndex *index, size_t row, uint32_t subspace)
{
    const AnnIvfPq *host = &index->host;
    size_t n_words = ann_pq_words(host->pq_dim, host->pq_bits);
    uint32_t code = 0;

    for (uint32_t i = 0; i < host->pq_bits; i++) {
        uint32_t bit = subspace * host->pq_bits + i;

        if (bit / 32 < n_words)
            code |= (host->codes[(row / 32 * n_words + bit / 32) * 32 + row % 32] >> bit % 32 & 1)
                    << i;
    }
    return code;
}

const float *pq_index_codeword(const PqIndex *index, size_t row, uint32_t subspace, uint32_t code)
{
    const AnnIvfPq *host = &index->host;
    size_t book = host->codebook_kind == ANN_CODEBOOK_CLUSTER ? index->lists[row] : subspace;

    return host->codebooks + ((book << host->pq_bits) + code) * host->pq_len;
}
