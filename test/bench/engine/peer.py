"""cuVS, swept over its builders, data types and search modes.

Like ann's, its builds start with the rows on the GPU, and its searches start and end on the host.
"""

import math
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

from bench.engine import rabitq
from bench.engine.results import BATCH, FAMILIES, RECALLS, Index
from bench.options import K
from bench.results import Point
from harness import truth
from harness.datasets import Dataset, Vectors
from harness.progress import step

# From queries on the host to their rows' numbers there.
Search = Callable[[Any], Any]

POOL_BYTES = 24 << 30
WARM_UP_ROWS = 50_000
LONE_QUERIES = 101
# For searches that are slow at batches.
FEW_QUERIES = 2000
BEAMS = (32, 64, 96, 128, 192, 256, 384, 512)
PROBES = (32, 64, 96, 144, 216, 324, 486)
GRAPH_MODES: dict[str, dict[str, Any]] = {
    "single_cta": {"algo": "single_cta"},
    "single_cta, width 4": {"algo": "single_cta", "search_width": 4},
    "multi_cta": {"algo": "multi_cta"},
}
PERSISTENT_MODE = {
    "algo": "single_cta",
    "search_width": 8,
    "persistent": True,
    "persistent_lifetime": 0.05,
    "persistent_device_usage": 0.9,
}
# Data type, builder, degree and search modes.
GRAPHS = [
    ("float16", "ivf_pq", 32, GRAPH_MODES),
    ("float16", "nn_descent", 32, GRAPH_MODES),
    ("int8", "ivf_pq", 64, GRAPH_MODES),
    ("float16", "ivf_pq", 64, GRAPH_MODES | {"persistent, width 8": PERSISTENT_MODE}),
]
# Lists for each square root of the rows, dimensions for each code, its bits, and rows to refine.
CODES = [(1, 8, 8, 80), (4, 4, 8, 40), (4, 2, 5, 40)]
# Lists likewise, bits for each dimension, and rows to refine or K.
SIGNS = [(4, 8, K), (4, 3, 2 * K)]
BYTES_REFINED = 2 * K
# Brute force is several times slower for a k of 10 than for 65.
FLATS = [("float32", 65), ("float16", 65)]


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
        # The stream that cuVS uses unless told otherwise.
        self.stream = cupy.cuda.Stream.ptds
        self.stream.use()
        self.resources = Resources()
        self.true_ids = true_ids
        self.queries = dataset.queries
        self.host_rows = dataset.rows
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

    def searcher(
        self, search: Callable[..., Any], k: int, id_type: str = "int64", *, waits: bool = False
    ) -> Search:
        def run(host_queries: Any) -> Any:
            queries = cupy.empty(host_queries.shape, host_queries.dtype)
            queries.set(host_queries, self.stream)
            # The persistent kernel does not wait for that copy.
            if waits:
                self.stream.synchronize()
            ids, distances = (cupy.empty((len(queries), k), kind) for kind in (id_type, "float32"))
            search(queries, k, ids, distances, resources=self.resources)
            return ids.get(self.stream, out=cupyx.empty_pinned(ids.shape, ids.dtype))

        return run

    def refined(self, search: Search) -> Search:
        """On the host, as ann's are. That is also faster than cuVS's refinement on the GPU."""

        def run(queries: Any) -> Any:
            candidates = search(queries).astype(np.int64, copy=False)
            return refine(self.host_rows, queries, candidates, K, resources=self.resources)[1]

        return run

    def point(self, setting: str, search: Search, queries: Vectors) -> Point:
        runs = [timed(partial(search, queries)) for _ in range(2)]
        seconds, found = min(seconds for seconds, _ in runs), runs[0][1]
        lone = [timed(partial(search, query.reshape(1, -1)))[0] for query in queries[:LONE_QUERIES]]
        recall = truth.recall(found[:, :K].astype(np.int64), self.true_ids[: len(found)])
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

    def graph(
        self, type_name: str, builder: str, degree: int, modes: dict[str, dict[str, Any]]
    ) -> Index:
        parameters = cagra.IndexParams(
            graph_degree=degree, intermediate_graph_degree=degree * 3 // 2, build_algo=builder
        )
        seconds, built = self.build(partial(cagra.build, parameters), type_name)
        index = Index("CAGRA", f"{type_name}, {builder}, degree {degree}", seconds)
        queries = pinned(self.convert(self.queries, type_name))

        def search(mode: dict[str, Any], beam: int, k: int = K) -> Search:
            run = partial(cagra.search, cagra.SearchParams(itopk_size=beam, **mode), built[0])
            return self.searcher(run, k, "uint32", waits="persistent" in mode)

        def search_and_refine(beam: int) -> Search:
            run = search(GRAPH_MODES["single_cta"], beam, BYTES_REFINED)
            # A batch has been converted beforehand, like those that are not refined.
            return self.refined(
                lambda floats: run(queries if len(floats) > 1 else self.convert(floats, type_name))
            )

        if type_name == "int8":
            curve = self.curve(BEAMS, search_and_refine, self.queries)
            index.curves[f"single_cta, refine {BYTES_REFINED}, itopk"] = curve
        for name, mode in modes.items():
            asked = queries if name.startswith("single_cta") else queries[:FEW_QUERIES]
            index.curves[f"{name}, itopk"] = self.curve(BEAMS, partial(search, mode), asked)
        return index

    def count_lists(self, density: int) -> int:
        return density << round(math.log2(len(self.rows)) / 2)

    def lists(self, density: int, code_width: int, bits: int, k: int) -> Index:
        count, width = self.rows.shape
        n_lists, pq_dim = self.count_lists(density), -(-width // code_width // 8) * 8
        parameters = ivf_pq.IndexParams(
            n_lists=n_lists,
            pq_dim=pq_dim,
            pq_bits=bits,
            kmeans_n_iters=10,
            kmeans_trainset_fraction=min(128 * n_lists / count, 1),
        )
        seconds, built = self.build(partial(ivf_pq.build, parameters), "float32")
        index = Index("IVF-PQ", f"{n_lists} lists, {pq_dim} x {bits} bits", seconds)
        queries = pinned(self.queries)

        def search(n_probes: int) -> Search:
            half = np.float16
            settings = ivf_pq.SearchParams(
                n_probes=min(n_probes, n_lists),
                lut_dtype=half,
                internal_distance_dtype=half,
                coarse_search_dtype=half,
            )
            return self.refined(self.searcher(partial(ivf_pq.search, settings, built[0]), k))

        index.curves[f"refine {k}, probes"] = self.curve(PROBES, search, queries)
        return index

    def signs(self, density: int, bits: int, k: int) -> Index:
        n_lists = self.count_lists(density)
        seconds, built = self.build(partial(rabitq.build, n_lists, bits), "float32")

        def search(n_probes: int) -> Search:
            run = self.searcher(partial(rabitq.search, min(n_probes, n_lists), built[0]), k)
            return self.refined(run) if k > K else run

        curves = {f"k of {k}, probes": self.curve(PROBES, search, pinned(self.queries))}
        return Index("IVF-RaBitQ", f"{n_lists} lists, {bits} bits", seconds, curves)

    def flat(self, type_name: str, k: int) -> Index:
        seconds, built = self.build(brute_force.build, type_name)
        search = self.searcher(partial(brute_force.search, built[0]), k)
        asked = self.queries if type_name == "float16" else self.queries[:FEW_QUERIES]
        point = self.point(f"k of {k}", search, pinned(self.convert(asked, type_name)))
        return Index("Brute force", type_name, seconds, {"": [point]})

    def overhead(self) -> Index:
        """What Python, the copies and the launches cost when there is next to nothing to search."""
        index = brute_force.build(self.rows[:K], resources=self.resources)
        search = self.searcher(partial(brute_force.search, index), K)
        point = self.point("", search, pinned(self.queries[:LONE_QUERIES]))
        return Index("Overhead", f"brute force over {K} rows", 0, {"": [point]})


def measure(dataset: Dataset, true_ids: truth.Ids, methods: list[str]) -> Iterator[Index]:
    peer = Peer(dataset, true_ids)
    sweeps: dict[str, list[Callable[[], Index]]] = {
        "Brute force": [partial(peer.flat, *flat) for flat in FLATS],
        "IVF-PQ": [partial(peer.lists, *codes) for codes in CODES],
        "IVF-RaBitQ": [partial(peer.signs, *signs) for signs in SIGNS],
        "CAGRA": [partial(peer.graph, *graph) for graph in GRAPHS],
    }
    yield peer.overhead()
    for family, makers in sweeps.items():
        for number, make in enumerate(makers if FAMILIES[family] in methods else [], 1):
            title = f"cuVS's {family}, {number} of {len(makers)}"
            with unless_refused(title), step(f"Measuring {title}"):
                yield make()
