/* Index expressions are the table owner's code, so they must not run with the caller's rights. */
#ifndef ANN_OWNER_H
#define ANN_OWNER_H

#include "utils/rel.h"

typedef struct AnnIdentity {
    Oid user;
    int security_context;
    int settings_level;
} AnnIdentity;

/* An error needs no restoring: aborting the transaction does that. */
AnnIdentity ann_become_owner(Relation table);
void ann_restore_identity(AnnIdentity identity);

#endif
