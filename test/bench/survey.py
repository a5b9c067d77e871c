"""One client's latency over table sizes, widths and limits, with each index and with none."""

import argparse
from dataclasses import dataclass
from itertools import product

from bench.load_generator import Load, LoadGenerator
from bench.options import OWN_METHODS, add_method_options, counts, duration
from bench.report import number, table
from bench.server import LOADING_SETTINGS, common_settings
from bench.sweep import INDEX, create_index, timed
from harness import datasets, truth
from harness.cluster import Cluster
from harness.datasets import Dataset
from harness.plans import explain, scans_index
from harness.process import run_main
from harness.progress import step
from harness.vectors import ELEMENT_FORMATS, OPERATORS, copy_rows_in_parallel, literal

QUERIES = 1001
NO_INDEX = "no index"


@dataclass
class Survey:
    cluster: Cluster
    dataset: Dataset
    options: argparse.Namespace

    def measure(self) -> list[list[str]]:
        rows, queries = self.dataset.rows, self.dataset.queries
        true_ids = {
            k: truth.nearest(rows, queries, self.options.metric, min(k, len(rows)))
            for k in self.options.limits
        }
        self._load_table()
        lines = []
        for method in [NO_INDEX, *self.options.methods]:
            build = number(None if method == NO_INDEX else self._build(method))
            cells = [self._latency(method, k, ids) for k, ids in true_ids.items()]
            lines.append([f"{len(rows):,} x {rows.shape[1]:,}", method, build, *cells])
            self.cluster.execute(f"DROP INDEX IF EXISTS {INDEX}")
        self.cluster.execute("DROP TABLE items")
        return lines

    def _load_table(self) -> None:
        column = f"{self.options.type}({self.dataset.rows.shape[1]})"
        self.cluster.execute(f"CREATE TABLE items (id integer, v {column})")
        copy_rows_in_parallel(self.cluster, self.dataset.rows, self.options.type)
        self.cluster.execute("VACUUM (FREEZE, ANALYZE) items")

    def _build(self, method: str) -> float:
        with self.cluster.connect() as connection:
            return timed(connection, create_index(method, self.options.type, self.options.metric))

    def _latency(self, method: str, k: int, true_ids: truth.Ids) -> str:
        query = f"SELECT id FROM items ORDER BY v {OPERATORS[self.options.metric]} $1 LIMIT {k}"
        with self.cluster.connect() as connection:
            plan = explain(connection, query.replace("$1", f"'{literal(self.dataset.queries[0])}'"))
        load = Load(query, self.dataset.queries, self.options.type, k)
        with LoadGenerator(self.cluster, load) as generator:
            generator.begin_point("RESET ALL")
            median_ms = generator.warm_latency_ms(self.options.seconds)
            recall, _ = generator.recall(true_ids)
        if method == NO_INDEX:
            return number(median_ms)
        return f"{number(median_ms)} ({f'{recall:.2f}' if scans_index(plan, INDEX) else 'sorted'})"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="survey", description=__doc__)
    add = parser.add_argument
    add("--rows", type=counts, default="100,1000,10000,50000", help="(%(default)s)")
    add("--widths", type=counts, default="3,100,384,1536,3072", help="(%(default)s)")
    add("--limits", type=counts, default="1,10,100,1000", help="(%(default)s)")
    add_method_options(add, OWN_METHODS)
    add("--metric", choices=list(OPERATORS), default="l2", help="(%(default)s)")
    add("--type", choices=list(ELEMENT_FORMATS), default="vector", help="(%(default)s)")
    add("--seconds", type=duration, default=0.2, help="for each measurement (%(default)s)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    largest = max(options.rows), max(options.widths)
    settings = common_settings(largest, options.device, options.methods) | LOADING_SETTINGS
    headings = ["table", "median ms (recall)", "build s", *(f"LIMIT {k}" for k in options.limits)]
    lines = []
    with Cluster.temporary(settings) as cluster:
        cluster.execute("CREATE EXTENSION ann CASCADE; TABLE ann_devices")
        try:
            for rows, width in product(options.rows, options.widths):
                with step(f"{rows:,} rows of {width:,} dimensions"):
                    dataset = datasets.embeddings(rows, width, query_count=QUERIES)
                    lines += Survey(cluster, dataset, options).measure()
        finally:
            print(table(headings, lines))


if __name__ == "__main__":
    run_main(main)
