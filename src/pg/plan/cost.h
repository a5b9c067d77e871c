/* What the planner is told a scan costs. */
#ifndef ANN_COST_H
#define ANN_COST_H

#include "nodes/pathnodes.h"

/* Corrects the table's rows and paths for a bound on the distance, which reads each vector. */
void ann_cost_correct_for_radius(const IndexOptInfo *index);
/*
 * Lowers the costs of a path, which start as those of its plain index scan, by what a radius and a
 * bitmap will save. bitmap may be NULL.
 */
void ann_cost_search(PlannerInfo *root, Path *path, const IndexOptInfo *index, bool has_radius,
                     Path *bitmap);
/* How many rows a scan hands out in the time that this sort is expected to take. */
double ann_cost_in_rows(const IndexOptInfo *index, const Path *sort);

#endif
