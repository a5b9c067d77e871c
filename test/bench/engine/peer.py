"""cuVS, swept over its builders, data types and search modes.

Like ann's, its builds start with the rows on the GPU, and its searches start and end on the host.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np
import rmm
from cuvs.common import Resources
from cuvs.common.exceptions import CuvsException
from cuvs.neighbors import brute_force, cagra, ivf_pq, refine

from bench.engine.results import BATCH, CUVS, RECALLS, Index
from bench.options import K
from bench.results import Point
from harness import truth
from harness.datasets import Dataset, Vectors
from harness.progress import step

# From queries on the GPU to their rows' numbers there.
Search = Callable[[Any], Any]

POOL_BYTES = 24 << 30
WARM_UP_ROWS = 50_000
LONE_QUERIES = 101
# A mode for lone queries is slow at batches, so its recall rests on fewer queries.
FEW_QUERIES = 2000
BEAMS = (32, 64, 96, 128, 192, 256, 384, 512)
PROBES = (16, 32, 48, 64, 96, 128, 192, 256, 384)
PERSISTENT_SECONDS = 0.05
# Data type, builder and degree.
GRAPHS = [
    ("float16", "ivf_pq", 32),
    ("float16", "ivf_pq", 64),
    ("float16", "nn_descent", 32),
    ("int8", "ivf_pq", 64),
]
GRAPH_MODES: dict[str, dict[str, Any]] = {
    "single_cta": {"algo": "single_cta"},
    "single_cta, width 4": {"algo": "single_cta", "search_width": 4},
    "multi_cta": {"algo": "multi_cta"},
    "persistent, width 8": {
        "algo": "single_cta",
        "search_width": 8,
        "persistent": True,
        "persistent_lifetime": PERSISTENT_SECONDS,
    },
}
# Lists for each square root of the rows, dimensions for each code, and its bits.
CODES = [(1, 8, 8), (2, 4, 8), (4, 2, 5)]
REFINED = (2 * K, 4 * K, 8 * K)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def pinned(vectors: Any) -> Any:
    copy = cupyx.empty_pinned(vectors.shape, vectors.dtype)
    copy[:] = vectors
    return copy


@contextmanager
def unless_refused(title: str) -> Iterator[None]:
    """cuVS does not support every combination at every width."""
    try:
        yield
    except CuvsException as error:
        print(f"cuVS refused {title}: {str(error)[:300]}")


class Peer:
    def __init__(self, dataset: Dataset, true_ids: truth.Ids) -> None:
        rmm.reinitialize(pool_allocator=True, initial_pool_size=POOL_BYTES)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self.resources = Resources(stream=self.stream.ptr)
        self.true_ids = true_ids
        self.queries = dataset.queries
        self.rows = cupy.asarray(dataset.rows)
        self.byte_scale = 127 / float(abs(self.rows).max())

    def convert(self, vectors: Any, type_name: str) -> Any:
        if type_name == "int8":
            vectors = (vectors * self.byte_scale).round().clip(-127, 127)
        return vectors.astype(type_name)

    def build(self, builder: Callable[..., Any], type_name: str) -> tuple[float, Any]:
        """A small build comes first, which loads and links the kernels."""

        def run(rows: Any) -> Any:
            index = builder(rows, resources=self.resources)
            self.stream.synchronize()
            return index

        run(self.convert(self.rows[:WARM_UP_ROWS], type_name))
        rows = self.convert(self.rows, type_name)
        self.stream.synchronize()
        seconds, index = timed(partial(run, rows))
        # An index may only point at its rows.
        return seconds, (index, rows)

    def searcher(self, search: Callable[..., Any], k: int, id_type: str = "int64") -> Search:
        def run(queries: Any) -> Any:
            ids, distances = (cupy.empty((len(queries), k), kind) for kind in (id_type, "float32"))
            search(queries, k, ids, distances, resources=self.resources)
            return ids

        return run

    def after_stream(self, search: Search, queries: Any) -> Any:
        """The persistent kernel does not wait for the copy of its queries."""
        self.stream.synchronize()
        return search(queries)

    def refined(self, search: Search) -> Search:
        def settle(queries: Any, *outputs: Any, resources: Any) -> None:
            k, ids, distances = outputs
            candidates = search(queries).astype("int64", copy=False)
            refine(
                self.rows,
                queries,
                candidates,
                k,
                "sqeuclidean",
                ids,
                distances,
                resources=resources,
            )

        return self.searcher(settle, K)

    def point(self, setting: str, search: Search, queries: Vectors) -> Point:
        def ask(host: Any, device: Any) -> Any:
            device.set(host, self.stream)
            return search(device).get(self.stream)

        device = cupy.empty(queries.shape, queries.dtype)
        seconds, found = min(
            (timed(partial(ask, queries, device)) for _ in range(2)), key=lambda run: run[0]
        )
        first = device[:1]
        lone = [
            timed(partial(ask, queries[i : i + 1], first))[0]
            for i in range(min(LONE_QUERIES, len(queries)))
        ]
        recall = truth.recall(found.astype(np.int64), self.true_ids[: len(found)])
        median_ms, p99_ms = 1e3 * np.percentile(lone, [50, 99])
        return Point(setting, recall, len(found), median_ms, p99_ms, {BATCH: len(found) / seconds})

    def curve(
        self, efforts: Sequence[int], search: Callable[[int], Search], queries: Vectors
    ) -> list[Point]:
        points: list[Point] = []
        for effort in efforts:
            with unless_refused(f"effort {effort}"):
                points.append(self.point(str(effort), search(effort), queries))
            if not points or points[-1].recall >= max(RECALLS):
                break
        return points

    def graph(self, type_name: str, builder: str, degree: int) -> Index:
        parameters = cagra.IndexParams(
            graph_degree=degree, intermediate_graph_degree=degree * 3 // 2, build_algo=builder
        )
        seconds, built = self.build(partial(cagra.build, parameters), type_name)
        index = Index(CUVS, "gpu_cagra", f"CAGRA, {type_name}, {builder}, degree {degree}", seconds)
        queries = pinned(self.convert(self.queries, type_name))

        def search(mode: dict[str, Any], beam: int) -> Search:
            settings = cagra.SearchParams(itopk_size=beam, **mode)
            run = self.searcher(partial(cagra.search, settings, built[0]), K, "uint32")
            return partial(self.after_stream, run) if "persistent" in mode else run

        for name, mode in GRAPH_MODES.items():
            asked = queries if name.startswith("single_cta") else queries[:FEW_QUERIES]
            index.curves[f"{name}, itopk"] = self.curve(BEAMS, partial(search, mode), asked)
        return index

    def lists(self, density: int, code_width: int, bits: int) -> Index:
        count, width = self.rows.shape
        n_lists, pq_dim = density << round(np.log2(count) / 2), -(-width // code_width // 8) * 8
        parameters = ivf_pq.IndexParams(
            n_lists=n_lists,
            pq_dim=pq_dim,
            pq_bits=bits,
            kmeans_n_iters=10,
            kmeans_trainset_fraction=min(128 * n_lists / count, 1),
        )
        seconds, built = self.build(partial(ivf_pq.build, parameters), "float32")
        index = Index(
            CUVS, "gpu_ivfpq", f"IVF-PQ, {n_lists} lists, {pq_dim} x {bits} bits", seconds
        )
        queries = pinned(self.queries)

        def search(k: int, n_probes: int) -> Search:
            half = np.float16
            settings = ivf_pq.SearchParams(
                n_probes=min(n_probes, n_lists),
                lut_dtype=half,
                internal_distance_dtype=half,
                coarse_search_dtype=half,
            )
            return self.refined(self.searcher(partial(ivf_pq.search, settings, built[0]), k))

        for k in REFINED:
            index.curves[f"refine {k}, probes"] = self.curve(PROBES, partial(search, k), queries)
            if index.speeds(max(RECALLS)):
                break
        return index

    def flat(self, type_name: str) -> Index:
        seconds, built = self.build(brute_force.build, type_name)
        search = self.searcher(partial(brute_force.search, built[0]), K)
        point = self.point("exact", search, pinned(self.convert(self.queries, type_name)))
        return Index(CUVS, "gpu_flat", f"brute force, {type_name}", seconds, {"": [point]})

    def overhead(self) -> Index:
        """What Python, the copies and the launches cost when there is next to nothing to search."""
        first = cupy.arange(K, dtype="int64")[None]
        search = self.refined(lambda _: first)
        points = [self.point("", search, pinned(self.queries[:1])) for _ in range(LONE_QUERIES)]
        points.sort(key=lambda point: point.median_ms)
        return Index(CUVS, "", f"refine alone, of {K} rows", 0, {"": [points[len(points) // 2]]})


def measure(dataset: Dataset, true_ids: truth.Ids, methods: list[str]) -> Iterator[Index]:
    peer = Peer(dataset, true_ids)
    sweeps: dict[str, list[Callable[[], Index]]] = {
        "gpu_flat": [partial(peer.flat, type_name) for type_name in ("float32", "float16")],
        "gpu_ivfpq": [partial(peer.lists, *codes) for codes in CODES],
        "gpu_cagra": [partial(peer.graph, *graph) for graph in GRAPHS],
    }
    yield peer.overhead()
    for method, makers in sweeps.items():
        for number, make in enumerate(makers if method in methods else [], 1):
            title = f"cuVS's counterpart of {method}, {number} of {len(makers)}"
            with unless_refused(title), step(f"Measuring {title}"):
                yield make()
