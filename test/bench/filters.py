"""One client's latency and recall under filters of several selectivities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.load_generator import Load, LoadGenerator
from bench.options import PEER, K, Options
from bench.results import SORTING, FilterPoint
from harness import truth
from harness.cluster import Cluster
from harness.datasets import Dataset
from harness.plans import explain
from harness.vectors import OPERATORS, literal

SHARES = [0.0001, 0.001, 0.01, 0.1, 0.5]
QUERIES = 1001
SPREAD_FACTOR, SPREAD_VALUES = 7919, 10_000
# `spread` has nothing to do with a row's vector or its place in the table. `region` is a direction
# in space, so a narrow range of it is far from most queries.
COLUMNS = f""",
    spread integer GENERATED ALWAYS AS (mod(id::bigint * {SPREAD_FACTOR}, {SPREAD_VALUES})) STORED,
    region real GENERATED ALWAYS AS ((subvector(v, {{column}}, 1)::real[])[1]) STORED"""
INDEXES = "CREATE INDEX ON items (spread); CREATE INDEX ON items (region)"
SETTINGS = {
    # pgvector's own planner would often sort instead, which is measured apart.
    PEER: "SET hnsw.iterative_scan = strict_order; SET hnsw.ef_search = 300; SET enable_sort = off"
}


def region_coordinate(dataset: Dataset) -> int:
    """The one that varies most, from 0."""
    return int(dataset.rows[:10_000].var(axis=0).argmax())


def columns(dataset: Dataset) -> str:
    return COLUMNS.format(column=region_coordinate(dataset) + 1)


@dataclass
class Filter:
    kind: str
    share: float
    condition: str
    true_ids: truth.Ids


def make_filters(dataset: Dataset, metric: str) -> list[Filter]:
    spread = np.arange(len(dataset.rows)) * SPREAD_FACTOR % SPREAD_VALUES
    kinds: dict[str, NDArray[Any]] = {
        "spread": spread,
        "region": dataset.rows[:, region_coordinate(dataset)],
    }
    filters = []
    for kind, values in kinds.items():
        for share in SHARES:
            bound = np.quantile(values, share, method="lower").item()
            passing = np.flatnonzero(values <= bound)
            if len(passing) >= K:
                found = truth.nearest(dataset.rows[passing], dataset.queries[:QUERIES], metric, K)
                filters.append(Filter(kind, share, f"{kind} <= '{bound!r}'", passing[found]))
    return filters


@dataclass
class FilterBench:
    cluster: Cluster
    dataset: Dataset
    metric: str
    options: Options
    filters: list[Filter]

    def measure(self, method: str) -> list[FilterPoint]:
        """With the index of this method in place, or with none for SORTING."""
        return [self._measure(method, chosen) for chosen in self.filters]

    def _query(self, chosen: Filter, vector: str) -> str:
        order = f"v {OPERATORS[self.metric]} {vector}"
        return f"SELECT id FROM items WHERE {chosen.condition} ORDER BY {order} LIMIT {K}"

    def _measure(self, method: str, chosen: Filter) -> FilterPoint:
        setting = SETTINGS.get(method, "RESET ann.target_recall")
        with self.cluster.connect() as connection:
            connection.execute(setting)
            plan = explain(connection, self._query(chosen, f"'{literal(self.dataset.queries[0])}'"))
        load = Load(self._query(chosen, "$1"), self.dataset.queries[:QUERIES], self.options.type, K)
        with LoadGenerator(self.cluster, load) as generator:
            generator.begin_point(setting)
            median_ms = generator.warm_latency_ms(self.options.seconds / 2)
            recall, judged = generator.recall(chosen.true_ids)
        is_sorted = method != SORTING and "Order By" not in plan
        return FilterPoint(chosen.kind, chosen.share, median_ms, recall, judged, is_sorted)
