float:
  any:
    - name: pg_ann-cagra
      module: ann_benchmarks.algorithms.pg_ann
      constructor: PgAnn
      docker_tag: ann-benchmarks-pg_ann
      disabled: false
      base_args: ['@metric']
      run_groups:
        automatic:
          args: [gpu_cagra]
          query_args: [[0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995]]
    - name: pg_ann-ivfpq
      module: ann_benchmarks.algorithms.pg_ann
      constructor: PgAnn
      docker_tag: ann-benchmarks-pg_ann
      disabled: false
      base_args: ['@metric']
      run_groups:
        automatic:
          args: [gpu_ivfpq]
          query_args: [[0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995]]
    - name: pg_ann-flat
      module: ann_benchmarks.algorithms.pg_ann
      constructor: PgAnn
      docker_tag: ann-benchmarks-pg_ann
      disabled: false
      base_args: ['@metric']
      run_groups:
        exact:
          args: [gpu_flat]
