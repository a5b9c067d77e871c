#include "protocol/status.h"

#include <stdarg.h>
#include <stdio.h>

AnnStatus ann_fail(AnnError *error, AnnStatus status, const char *format, ...)
{
    if (error->status == ANN_OK) {
        va_list arguments;

        va_start(arguments, format);
        (void)vsnprintf(error->message, sizeof(error->message), format, arguments);
        va_end(arguments);
        error->status = status;
    }
    return error->status;
}
