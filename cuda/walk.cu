/* Graph search by an ordinary launch, with a block for each query. */
#include "batch.cuh"
#include "walk.cuh"

struct GraphSearch {
    AnnPass pass;
    AnnWalkJob job;
    const uint32_t *host_avoided; /* of the whole batch */
    uint32_t *avoided;            /* [n_queries], if there are any */
};

/* With two blocks on a multiprocessor, one reads rows while the other merges. */
static __global__ void __launch_bounds__(ANN_WALK_THREADS, 2) walk_kernel(GraphSearch search)
{
    __shared__ AnnWalkJob job;

    if (threadIdx.x == 0) {
        job = search.job;
        job.k = search.pass.k;
        job.query = search.pass.queries + (size_t)blockIdx.x * job.graph.flat.dims;
        job.hits = search.pass.hits + (size_t)blockIdx.x * job.k;
        if (search.host_avoided)
            job.avoided = search.avoided[blockIdx.x];
    }
    __syncthreads();
    ann_walk<false>(job);
}

static void lay_out(GraphSearch *search, AnnArena *arena)
{
    search->avoided = ann_arena_take<uint32_t>(arena, search->pass.n_queries);
}

static void launch_search(AnnQueue *queue, const GraphSearch &search)
{
    const AnnPass &pass = search.pass;

    if (search.host_avoided)
        ann_cuda_upload(queue, search.avoided, search.host_avoided + pass.first_query,
                        pass.n_queries * sizeof(uint32_t));
    ann_launch(queue, walk_kernel,
               {pass.n_queries, ANN_WALK_THREADS, ann_walk_shared_bytes(search.job)}, search);
}

AnnStatus ann_cuda_graph_search(AnnQueue *queue, const AnnGraph *graph, const AnnWalk *walk,
                                const AnnBatch *batch)
{
    GraphSearch search = {{}, ann_walk_job(graph, walk, batch), walk->avoided, nullptr};

    return ann_run_batch(queue, search, batch, graph->flat.dims, graph->flat.n_rows);
}
