/* The entries of the CUDA device's table. device.h has their contracts. */
#ifndef ANN_CUDA_OPERATIONS_CUH
#define ANN_CUDA_OPERATIONS_CUH

#include "device/device.h"

AnnQueue *ann_cuda_queue_open(const AnnDevice *device, AnnError *error);
void ann_cuda_queue_close(AnnQueue *queue);
AnnStatus ann_cuda_finish(AnnQueue *queue);
void *ann_cuda_alloc(AnnQueue *queue, size_t bytes);
void *ann_cuda_resize(AnnQueue *queue, void *block, size_t kept_bytes, size_t bytes);
void ann_cuda_release(AnnQueue *queue, void *block);
void ann_cuda_zero(AnnQueue *queue, void *block, size_t bytes);
void ann_cuda_upload(AnnQueue *queue, void *to, const void *host_from, size_t bytes);
AnnStatus ann_cuda_download(AnnQueue *queue, void *host_to, const void *from, size_t bytes);
void ann_cuda_pin(AnnQueue *queue, void *host, size_t bytes);
void ann_cuda_unpin(AnnQueue *queue, void *host);

void ann_cuda_combine(AnnQueue *queue, AnnRows to, AnnRows a, float a_weight, AnnRows b,
                      float b_weight, size_t n_rows, uint32_t width);
void ann_cuda_norms(AnnQueue *queue, float *norms2, AnnRows rows, size_t n_rows, uint32_t width);
void ann_cuda_products(AnnQueue *queue, AnnRows to, AnnRows a, size_t n_a, AnnRows b, size_t n_b,
                       uint32_t width);
void ann_cuda_gram(AnnQueue *queue, float *to, AnnRows rows, size_t n_rows, uint32_t width);

void ann_cuda_assign(AnnQueue *queue, uint32_t *labels, const float *points, const float *centroids,
                     uint32_t width, const AnnGroup *host_groups, uint32_t n_groups);
void ann_cuda_average(AnnQueue *queue, float *centroids, uint32_t *counts, uint32_t *members,
                      uint32_t n_centroids, const float *points, const uint32_t *labels,
                      size_t n_points, uint32_t width);

void ann_cuda_flat_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                        uint32_t n_rows);
AnnStatus ann_cuda_flat_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch);

/* What those two pass on. */
void ann_cuda_scan_pack(AnnQueue *queue, const AnnFlat *flat, uint32_t first_row, const float *rows,
                        uint32_t n_rows);
AnnStatus ann_cuda_scan_search(AnnQueue *queue, const AnnFlat *flat, const AnnBatch *batch);

void ann_cuda_pq_encode(AnnQueue *queue, const AnnIvfPq *index, uint32_t first_row,
                        const float *residuals, const uint32_t *lists, uint32_t n_rows,
                        const float *rotated_centroids);
AnnStatus ann_cuda_pq_search(AnnQueue *queue, const AnnIvfPq *index, const AnnProbe *probe,
                             const AnnBatch *batch);

void ann_cuda_pair(AnnQueue *queue, uint32_t *nearest, const AnnPairing *pairing);
void ann_cuda_invert(AnnQueue *queue, uint32_t *counts, uint32_t *rows, const uint32_t *starts,
                     const AnnLabels *labels);
void ann_cuda_join(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *reverse,
                   const uint32_t *counts, uint32_t room, uint32_t n_rows);
void ann_cuda_prune(AnnQueue *queue, uint32_t *edges, uint32_t degree, const uint32_t *nearest,
                    uint32_t k, uint32_t n_rows);
AnnStatus ann_cuda_graph_search(AnnQueue *queue, const AnnGraph *graph, const AnnWalk *walk,
                                const AnnBatch *batch);
AnnProgress ann_cuda_post(AnnQueue *queue, const AnnErrand *errand, void **ticket);
AnnProgress ann_cuda_collect(AnnQueue *queue, void *ticket, AnnHit *hits);

#endif
