/* Moves work from an Index Scan node into its scan, where it saves reading vectors. */
#ifndef ANN_TAKEOVER_H
#define ANN_TAKEOVER_H

#include "pg/scan/guide.h"

void ann_take_over(AnnGuide *guide, bool is_repeatable);

#endif
