/* What the steps of a search take, in nanoseconds, for the planner and for a scan's own choices. */
#ifndef ANN_PRICES_H
#define ANN_PRICES_H

#include "utils/rel.h"

/* Finding a candidate on the device and in the table, and testing the filter on it. */
#define ANN_CANDIDATE_NS 1000.0
/* Finding a row through another index, and then sending it as part of a mask. */
#define ANN_BITMAP_ROW_NS 40.0
#define ANN_MASK_ROW_NS 10.0
/* A sequential scan that tests the filter. */
#define ANN_TABLE_PAGE_NS 1500.0
#define ANN_TABLE_ROW_NS 50.0

typedef struct AnnPrices {
    double vector_ns; /* reading a row's vector and computing its distance */
    double search_ns;
    double masked_search_ns;
    bool reads_every_row; /* the search is exact, and its codes are too coarse to rule rows out */
} AnnPrices;

AnnPrices ann_prices(Relation index);
/* Only the engine knows what ann.device = auto means, so prices follow its latest answer. */
void ann_prices_note_device(bool is_gpu);
/* Up to how many rows reading all their vectors beats a masked search for k of them. */
double ann_prices_few_rows(const AnnPrices *prices, double k);

#endif
