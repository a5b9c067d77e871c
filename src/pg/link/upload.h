/* Brings the engine's copy of an index up to date. The engine never reads relation files. */
#ifndef ANN_UPLOAD_H
#define ANN_UPLOAD_H

#include "pg/link/link.h"

AnnStatus ann_upload_index(AnnLink *link, Relation index, AnnError *error);

#endif
