/* Moves work from an Index Scan node into its scan, where it saves reading vectors. */
#ifndef ANN_TAKEOVER_H
#define ANN_TAKEOVER_H

#include "pg/scan/guide.h"

/*
 * Gives the scan a guide, or returns NULL if it is not an ann scan that will run. output is the
 * node that projects its rows. The conditions are taken over only if they are repeatable.
 */
AnnGuide *ann_take_over(IndexScanState *node, ScanState *output, bool is_repeatable);

#endif
