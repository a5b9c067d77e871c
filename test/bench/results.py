"""What a run measures, and how methods compare at one recall."""

from collections.abc import Callable
from dataclasses import dataclass, field

COMPARED_RECALL = 0.95
# Stands for a method where there is no vector index.
SORTING = "filter and sort"
# The default target, with ordinary launches in place of the persistent kernel.
NOT_PERSISTENT = "not persistent"


@dataclass
class Point:
    """One search setting."""

    setting: str
    recall: float
    queries_judged: int
    median_ms: float
    p99_ms: float
    queries_per_second: dict[int, float]

    @property
    def best_clients(self) -> int:
        return max(self.queries_per_second, key=self.queries_per_second.__getitem__)

    @property
    def best_throughput(self) -> float:
        return self.queries_per_second[self.best_clients]


@dataclass
class FilterPoint:
    kind: str
    share: float
    median_ms: float
    recall: float
    queries_judged: int
    is_sorted: bool  # the planner chose not to use the method's index


@dataclass
class BatchResult:
    recall: float
    queries_per_second: float
    repeated_queries_per_second: float  # the backend has by then mapped the buffers that it reads
    parallel_queries_per_second: float
    repeated_parallel_queries_per_second: float  # the engine has by then a queue for each worker


@dataclass
class MethodResult:
    method: str
    build_seconds: float | None = None
    default_build_seconds: float | None = None
    index_megabytes: float | None = None
    first_query_ms: float | None = None
    restart_query_ms: float | None = None
    points: list[Point] = field(default_factory=list)


@dataclass
class Run:
    name: str
    description: list[str]
    methods: list[MethodResult] = field(default_factory=list)
    batches: dict[str, BatchResult] = field(default_factory=dict)
    filters: dict[str, list[FilterPoint]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    complete: bool = False


@dataclass
class Speed:
    """A method's speed at the compared recall, and the measurements behind it."""

    basis: str
    throughput: float
    median_ms: float
    p99_ms: float


def measured_speed(points: list[Point], recall: float = COMPARED_RECALL) -> Speed | None:
    """The fastest point that reaches the recall."""
    reaching = [p for p in points if p.recall >= recall and p.setting != NOT_PERSISTENT]
    if not reaching:
        return None
    best = max(reaching, key=lambda point: point.best_throughput)
    basis = f"{best.setting}, recall {best.recall:.3f}"
    return Speed(basis, best.best_throughput, best.median_ms, best.p99_ms)


def interpolated_speed(points: list[Point], recall: float = COMPARED_RECALL) -> Speed | None:
    """Between the two points round the recall, linear in the logarithm of each figure."""
    below = [point for point in points if point.recall < recall]
    above = [point for point in points if point.recall >= recall]
    if not below or not above:
        return measured_speed(points, recall)
    low = max(below, key=lambda point: point.recall)
    high = min(above, key=lambda point: point.recall)
    weight = (recall - low.recall) / (high.recall - low.recall)

    def between(figure: Callable[[Point], float]) -> float:
        return float(figure(low) ** (1 - weight) * figure(high) ** weight)

    return Speed(
        "interpolated",
        between(lambda point: point.best_throughput),
        between(lambda point: point.median_ms),
        between(lambda point: point.p99_ms),
    )
