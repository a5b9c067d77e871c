#include "postgres.h"

#include "miscadmin.h"
#include "utils/guc.h"

#include "pg/owner.h"

AnnIdentity ann_become_owner(Relation table)
{
    AnnIdentity caller;

    GetUserIdAndSecContext(&caller.user, &caller.security_context);
    SetUserIdAndSecContext(table->rd_rel->relowner,
                           caller.security_context | SECURITY_RESTRICTED_OPERATION);
    caller.settings_level = NewGUCNestLevel();
#if PG_VERSION_NUM >= 170000
    RestrictSearchPath();
#endif
    return caller;
}

void ann_restore_identity(AnnIdentity identity)
{
    AtEOXact_GUC(false, identity.settings_level);
    SetUserIdAndSecContext(identity.user, identity.security_context);
}
