# The private PostgreSQL and the tools that dev.mk uses. PG_VERSION replaces the major version.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - postgresql=18
  - pgvector
  # This PostgreSQL's PGXS works only with the compiler that built it. The old sysroot lets a
  # bundle run on any current Linux.
  - gcc_linux-64=16
  - sysroot_linux-64=2.17
  - openblas
  - python=3.14
  - h5py
  - matplotlib-base
  - numpy
  - psycopg
  - pytest
  - pytest-xdist
  - cppcheck
  - mypy
  - ruff
