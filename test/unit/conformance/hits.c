/* The part of the contract that all searches share: the k lowest keys, by key and then by row. */
#include <stdlib.h>
#include <string.h>

#include "suite.h"

static uint32_t count_hits(const AnnHit *hits, uint32_t k)
{
    uint32_t count = 0;

    while (count < k && hits[count].row != ANN_NO_ROW)
        count++;
    return count;
}

static bool precedes(AnnHit a, AnnHit b)
{
    return a.key < b.key || (a.key == b.key && a.row < b.row);
}

static bool twin_is_missing(const Expected *rows, const bool *returned, uint32_t row)
{
    uint32_t twin = rows[row].twin;

    while (twin != ANN_NO_ROW && rows[twin].presence != ROW_ELIGIBLE)
        twin = rows[twin].twin;
    return twin != ANN_NO_ROW && !returned[twin];
}

static bool check_returned(const AnnHit *hits, uint32_t count, const Expected *rows,
                           uint32_t n_rows, bool *returned)
{
    for (uint32_t i = 0; i < count; i++) {
        uint32_t row = hits[i].row;

        if (row >= n_rows || rows[row].presence == ROW_EXCLUDED || returned[row])
            return fail("hit %u is row %u, which is absent, excluded or repeated", i, row);
        if (!(hits[i].key >= rows[row].lowest_key && hits[i].key <= rows[row].highest_key))
            return fail("row %u has key %.9g, outside [%.9g, %.9g]", row, hits[i].key,
                        rows[row].lowest_key, rows[row].highest_key);
        if (i > 0 && !precedes(hits[i - 1], hits[i]))
            return fail("hit %u is out of order", i);
        if (twin_is_missing(rows, returned, row))
            return fail("row %u came before an earlier copy of itself", row);
        returned[row] = true;
    }
    return true;
}

static bool check_left_out(const AnnHit *hits, uint32_t count, uint32_t k, const Expected *rows,
                           uint32_t n_rows, const bool *returned)
{
    double last_key = count < k ? INFINITY : k > 0 ? hits[k - 1].key : -INFINITY;

    for (uint32_t i = count; i < k; i++)
        if (hits[i].row != ANN_NO_ROW)
            return fail("hit %u follows an empty place", i);
    for (uint32_t row = 0; row < n_rows; row++)
        if (rows[row].presence == ROW_ELIGIBLE && !returned[row] &&
            rows[row].highest_key < last_key)
            return fail("row %u is missing: its key is at most %.9g and the last of %u is %.9g",
                        row, rows[row].highest_key, count, last_key);
    return true;
}

/* If no key moves by more than the widest allowance, neither does the i-th lowest. */
static bool check_against_reference(const AnnHit *hits, const AnnHit *reference_hits, uint32_t k,
                                    const Expected *rows, uint32_t n_rows)
{
    uint32_t count = count_hits(hits, k);
    double allowance = 0;

    for (uint32_t row = 0; row < n_rows; row++) {
        if (rows[row].presence == ROW_OPTIONAL)
            return true;
        if (rows[row].presence == ROW_ELIGIBLE)
            allowance = fmax(allowance, rows[row].highest_key - rows[row].lowest_key);
    }
    if (count != count_hits(reference_hits, k))
        return fail("%u hits, but the reference has %u", count, count_hits(reference_hits, k));
    for (uint32_t i = 0; i < count; i++)
        if (fabs((double)hits[i].key - reference_hits[i].key) > allowance)
            return fail("key %u is %.9g, but the reference has %.9g", i, hits[i].key,
                        reference_hits[i].key);
    return true;
}

bool check_hits(const AnnHit *hits, const AnnHit *reference_hits, uint32_t k, const Expected *rows,
                uint32_t n_rows)
{
    bool *returned = calloc((size_t)n_rows + 1, sizeof(bool));
    uint32_t count = count_hits(hits, k);

    if (!returned)
        return fail("out of memory");

    bool passed = check_returned(hits, count, rows, n_rows, returned) &&
                  check_left_out(hits, count, k, rows, n_rows, returned) &&
                  check_against_reference(hits, reference_hits, k, rows, n_rows);

    free(returned);
    return passed;
}

uint32_t *find_twins(const float *rows, uint32_t n_rows, uint32_t width)
{
    uint32_t *twins = host_array(n_rows, sizeof(uint32_t));
    const char *bytes = (const char *)rows;
    size_t size = width * sizeof(float);

    for (uint32_t row = 0; row < n_rows; row++) {
        uint32_t twin = row - 1;

        while (twin != ANN_NO_ROW && memcmp(bytes + twin * size, bytes + row * size, size) != 0)
            twin--;
        twins[row] = twin;
    }
    return twins;
}
