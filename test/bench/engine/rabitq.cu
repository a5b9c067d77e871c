/* cuVS's IVF-RaBitQ has no Python interface, so rabitq.py compiles this one. */
#include <cuvs/neighbors/ivf_rabitq.hpp>

namespace rabitq = cuvs::neighbors::ivf_rabitq;
using Index = rabitq::index<int64_t>;

template <typename T> static auto matrix(T *data, int64_t n_rows, int64_t width)
{
    return raft::make_device_matrix_view<T, int64_t>(data, n_rows, width);
}

template <typename Work> static const char *failure_of(Work work)
{
    static std::string message;

    try {
        work();
        return nullptr;
    } catch (const std::exception &error) {
        message = error.what();
        return message.c_str();
    }
}

/* Both return NULL, or what went wrong. An index lasts as long as the process. */
extern "C" const char *build(const raft::resources *resources, const float *rows, int64_t n_rows,
                             int64_t dims, int64_t n_lists, int64_t bits, Index **index)
{
    rabitq::index_params parameters;

    parameters.n_lists = n_lists;
    parameters.bits_per_dim = bits;
    parameters.kmeans_n_iters = 10;
    parameters.max_train_points_per_cluster = 128;
    return failure_of([&] {
        *index = new Index(rabitq::build(*resources, parameters, matrix(rows, n_rows, dims)));
    });
}

extern "C" const char *search(const raft::resources *resources, Index *index, int64_t n_probes,
                              const float *queries, int64_t n_queries, int64_t dims, int64_t k,
                              int64_t *ids, float *distances)
{
    rabitq::search_params parameters;

    parameters.n_probes = n_probes;
    return failure_of([&] {
        rabitq::search(*resources, parameters, *index, matrix(queries, n_queries, dims),
                       matrix(ids, n_queries, k), matrix(distances, n_queries, k));
    });
}
