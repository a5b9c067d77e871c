/* What the planner is told a scan costs. */
#ifndef ANN_COST_H
#define ANN_COST_H

#include "nodes/pathnodes.h"

/*
 * Lowers the costs of a path, which start as those of its plain index scan, by what a radius and a
 * bitmap will save. bitmap may be NULL.
 */
void ann_cost_search(PlannerInfo *root, Path *path, const IndexOptInfo *index, bool has_radius,
                     Path *bitmap);

#endif
