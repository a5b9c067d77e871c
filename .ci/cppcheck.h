/* cppcheck does not read PostgreSQL's headers. These stand in for the macros that change syntax. */
#define PG_MODULE_MAGIC extern int pg_module_magic
#define PG_FUNCTION_INFO_V1(name) extern int pg_finfo_##name
#define PG_FUNCTION_ARGS FunctionCallInfo fcinfo
#define PG_TRY(...) if (pg_try())
#define PG_CATCH(...) else
#define PG_FINALLY(...)
#define PG_END_TRY(...)
#define PG_VERSION_NUM 180000
#define PGDLLEXPORT
#define INT64_FORMAT "%ld"
#define UINT64_FORMAT "%lu"
#define FLEXIBLE_ARRAY_MEMBER
#define foreach(cell, list) for (cell = list_head(list); cell; cell = lnext(list, cell))
#define pg_attribute_noreturn()
#define pg_attribute_printf(format, first)
