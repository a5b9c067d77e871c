/* conda-forge's PostgreSQL was configured with a C library old enough to have this header. */
