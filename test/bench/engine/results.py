"""Indexes that were built and swept, and the tables that compare them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bench.report import number, ratio, table
from bench.results import Point, Speed, interpolated_speed

# cuVS's kinds of index, and the method that each is compared with.
FAMILIES = {
    "CAGRA": "gpu_cagra",
    "IVF-PQ": "gpu_ivfpq",
    "IVF-RaBitQ": "gpu_ivfpq",
    "Brute force": "gpu_flat",
}
RECALLS = (0.95, 0.99)
# The key of a point's throughput.
BATCH = 0


@dataclass
class Index:
    kind: str  # a family or a method
    name: str
    build_seconds: float
    # Each curve varies one setting, so its points can be interpolated.
    curves: dict[str, list[Point]] = field(default_factory=dict)

    def speeds(self, recall: float) -> list[Speed]:
        found = (interpolated_speed(points, recall) for points in self.curves.values())
        return [speed for speed in found if speed]


def points_table(indexes: list[Index]) -> str:
    rows = [
        [
            f"{index.kind}, {index.name}",
            number(index.build_seconds),
            f"{curve} {point.setting}".strip(),
            f"{point.recall:.4f}",
            number(point.best_throughput),
            number(point.median_ms),
        ]
        for index in indexes
        for curve, points in index.curves.items()
        for point in points
    ]
    return table(["Index", "Build, s", "Setting", "Recall@10", "Queries/s", "One query, ms"], rows)


def best_figures(indexes: list[Index], recall: float) -> list[float | None]:
    """Each from whichever index and settings do best at it."""
    speeds = [speed for index in indexes for speed in index.speeds(recall)]
    return [
        min((index.build_seconds for index in indexes if index.speeds(recall)), default=None),
        min((speed.median_ms for speed in speeds), default=None),
        max((speed.throughput for speed in speeds), default=None),
    ]


def comparison_table(indexes: list[Index]) -> str:
    figures: dict[str, Callable[[float | None, float | None], str]] = {
        "Build, s": lambda ours, theirs: ratio(theirs, ours),
        "One query, ms": lambda ours, theirs: ratio(theirs, ours),
        "Queries/s": ratio,
    }
    rows = []
    for family, method in FAMILIES.items():
        sides = [[index for index in indexes if index.kind == kind] for kind in (method, family)]
        for recall in RECALLS if all(sides) else ():
            ours, theirs = (best_figures(side, recall) for side in sides)
            rows.append([family, str(recall)])
            for gain, pair in zip(figures.values(), zip(ours, theirs, strict=True), strict=True):
                rows[-1] += [*map(number, pair), gain(*pair)]
    headings = [heading for name in figures for heading in (f"{name}: ann", "cuVS", "Gain")]
    return table(["", "Recall@10", *headings], rows)
