/* Gives the free pages of an index back to the file system. */
#ifndef ANN_SHRINK_H
#define ANN_SHRINK_H

#include "pg/store/meta.h"

bool ann_shrink_is_due(Relation table, Relation index, const AnnMeta *meta);
/* The caller is the only maintainer. Returns false if other users kept it from finishing. */
bool ann_shrink(Relation table, Relation index);

#endif
