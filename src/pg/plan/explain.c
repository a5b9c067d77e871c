#include "postgres.h"

#include "pg/plan/explain.h"
#include "pg/scan/guide.h"

static AnnScanStats sum_stats(const List *guides)
{
    AnnScanStats sum = {};
    ListCell *cell;

    foreach (cell, guides) {
        const AnnScanStats *stats = &((const AnnGuide *)lfirst(cell))->stats;

        sum.n_rounds += stats->n_rounds;
        sum.n_exact_rounds += stats->n_exact_rounds;
        sum.n_masked_rounds += stats->n_masked_rounds;
        sum.n_mask_rows += stats->n_mask_rows;
        sum.n_persistent_rounds += stats->n_persistent_rounds;
        sum.breadth += stats->breadth;
        sum.n_candidates += stats->n_candidates;
        sum.n_refined += stats->n_refined;
        sum.engine_ns += stats->engine_ns;
        sum.used_gpu |= stats->used_gpu;
        sum.used_cpu |= stats->used_cpu;
        sum.searched_alone |= stats->searched_alone;
    }
    return sum;
}

void ann_explain_scans(const List *guides, ExplainState *output)
{
    AnnScanStats stats = sum_stats(guides);
    List *devices = NIL;

    if (stats.used_gpu)
        devices = lappend(devices, "gpu");
    if (stats.used_cpu)
        devices = lappend(devices, "cpu");
    if (stats.searched_alone)
        devices = lappend(devices, "backend");
    ExplainPropertyList("Device", devices, output);
    ExplainPropertyUInteger("Rounds", nullptr, stats.n_rounds, output);
    ExplainPropertyUInteger("Exact Rounds", nullptr, stats.n_exact_rounds, output);
    if (stats.n_persistent_rounds > 0)
        ExplainPropertyUInteger("Persistent Rounds", nullptr, stats.n_persistent_rounds, output);
    if (stats.n_mask_rows > 0) {
        ExplainPropertyUInteger("Masked Rounds", nullptr, stats.n_masked_rounds, output);
        ExplainPropertyUInteger("Mask Rows", nullptr, stats.n_mask_rows, output);
    }
    ExplainPropertyUInteger("Search Effort", nullptr, stats.breadth, output);
    ExplainPropertyUInteger("Candidates", nullptr, stats.n_candidates, output);
    ExplainPropertyUInteger("Heap Refinements", nullptr, stats.n_refined, output);
    if (output->timing)
        ExplainPropertyFloat("Engine Time", "ms", (double)stats.engine_ns / 1e6, 3, output);
}
