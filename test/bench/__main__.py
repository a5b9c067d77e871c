"""Loads a workload, measures each method, and keeps what it has if the run is cut short."""

from concurrent.futures import ThreadPoolExecutor

from bench import plot, report, server, workloads
from bench.filters import FilterBench, make_filters
from bench.options import K, Options, parse_options
from bench.results import SORTING, Run
from bench.sweep import Sweep
from harness import truth
from harness.cluster import Cluster
from harness.datasets import Dataset
from harness.process import run_main
from harness.progress import step


def describe(dataset: Dataset, metric: str, options: Options) -> str:
    rows, width = dataset.rows.shape
    data = f"{dataset.name}: {rows:,} x {width} {options.type}, {metric}, LIMIT {K}"
    index_options = f", WITH ({options.index_options})" if options.index_options else ""
    return f"{data}, {options.seconds:g} s a measurement{index_options}"


def load_and_solve(
    cluster: Cluster, dataset: Dataset, metric: str, options: Options
) -> tuple[truth.Ids, FilterBench | None]:
    with step("Loading the table and finding the true neighbours"), ThreadPoolExecutor(1) as pool:
        loading = pool.submit(server.load_table, cluster, dataset, options)
        true_ids = truth.nearest(dataset.rows, dataset.queries, metric, K)
        filters = make_filters(dataset, metric) if options.filters else None
        loading.result()
    # This forks, which deadlocks OpenBLAS while another thread is inside a matrix product.
    server.restore_durability(cluster, options)
    return true_ids, FilterBench(cluster, dataset, metric, options, filters) if filters else None


def measure(cluster: Cluster, dataset: Dataset, metric: str, options: Options) -> None:
    true_ids, filters = load_and_solve(cluster, dataset, metric, options)
    with cluster.connect() as connection:
        description = [describe(dataset, metric, options), *server.describe(connection, options)]
    run = Run(f"{dataset.name}-{options.type}-{metric}", description)
    sweep = Sweep(
        cluster,
        dataset,
        metric,
        true_ids,
        options,
        run,
        lambda: report.write(run, options.output),
        filters,
    )
    try:
        for method in options.methods:
            sweep.measure(method)
            plot.write(run, options.output)
        sweep.measure_filters(SORTING)
        if options.scan:
            sweep.measure_scan()
        run.complete = True
    except Exception:
        print(f"The server's log ends:\n{cluster.log()[-2000:]}")
        raise
    finally:
        report.write(run, options.output)
        print(f"\nWrote {options.output / run.name}.md, .json and .png\n\n{report.markdown(run)}")
        if not run.complete:
            plot.write(run, options.output)


def main() -> None:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    with step(f"Preparing {options.workload}"):
        dataset, metric = workloads.load(options)
    with Cluster.temporary(server.settings(dataset, options)) as cluster:
        measure(cluster, dataset, metric, options)


if __name__ == "__main__":
    run_main(main)
