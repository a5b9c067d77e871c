"""The tables, in Markdown, and the raw figures, in JSON."""

import json
from dataclasses import asdict, astuple
from pathlib import Path

from bench.options import PEER
from bench.results import (
    COMPARED_RECALL,
    BatchResult,
    FilterPoint,
    MethodResult,
    Point,
    Run,
    Speed,
    interpolated_speed,
    measured_speed,
)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(more: float | None, less: float | None) -> str:
    return f"{number(more / less)}x" if more and less else "-"


def table(headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def builds_table(run: Run) -> str:
    headings = ["method", "build s", "default build s", "size MB", "first query ms", "restarted ms"]

    def row(result: MethodResult) -> list[str]:
        builds = (result.build_seconds, result.default_build_seconds, result.index_megabytes)
        queries = (result.first_query_ms, result.restart_query_ms)
        return [result.method, *map(number, builds + queries)]

    return table(headings, [row(result) for result in run.methods if result.build_seconds])


def sweep_table(run: Run) -> str:
    headings = ["method", "setting", "recall", "median ms", "p99 ms", "best queries/s", "clients"]

    def row(method: str, point: Point) -> list[str]:
        figures = map(number, (point.median_ms, point.p99_ms, point.best_throughput))
        return [method, point.setting, f"{point.recall:.4f}", *figures, str(point.best_clients)]

    rows = [row(result.method, point) for result in run.methods for point in result.points]
    return table(headings, rows)


def speed_of(result: MethodResult) -> Speed | None:
    return (interpolated_speed if result.method == PEER else measured_speed)(result.points)


def comparison_table(run: Run) -> str:
    def row(result: MethodResult) -> list[str]:
        speed = speed_of(result)
        if speed is None:
            return [result.method, "not reached", "-", "-", "-"]
        figures = map(number, (speed.throughput, speed.median_ms, speed.p99_ms))
        return [result.method, speed.basis, *figures]

    headings = [f"at recall {COMPARED_RECALL}", "from", "queries/s", "median ms", "p99 ms"]
    return table(headings, [row(result) for result in run.methods if result.points])


def ratios(result: MethodResult, peer: MethodResult) -> list[str]:
    ours, theirs = speed_of(result), speed_of(peer)
    return [
        result.method,
        ratio(ours.throughput, theirs.throughput) if ours and theirs else "-",
        ratio(theirs.median_ms, ours.median_ms) if ours and theirs else "-",
        ratio(peer.build_seconds, result.build_seconds),
        ratio(peer.index_megabytes, result.index_megabytes),
    ]


def ratios_table(run: Run) -> str:
    peers = [result for result in run.methods if result.method == PEER]
    rows = [ratios(result, peer) for peer in peers for result in run.methods if result is not peer]
    return table([f"better than {PEER} by", "throughput", "latency", "build", "size"], rows)


def batches_table(run: Run) -> str:
    def row(method: str, result: BatchResult) -> list[str]:
        recall, *speeds = astuple(result)
        return [method, f"{recall:.4f}", *map(number, speeds)]

    headings = ["one statement", "recall", "queries/s", "repeated", "with workers", "repeated"]
    return table(headings, [row(*item) for item in run.batches.items()])


def filters_table(run: Run) -> str:
    def cell(point: FilterPoint) -> str:
        return (
            f"{number(point.median_ms)} ({'sorted' if point.is_sorted else f'{point.recall:.2f}'})"
        )

    rows = [
        [f"{points[0].kind}, {100 * points[0].share:g}%", *map(cell, points)]
        for points in zip(*run.filters.values(), strict=True)
    ]
    return table(["filter: median ms (recall)", *run.filters], rows)


def markdown(run: Run) -> str:
    notes = run.notes + ([] if run.complete else ["The run did not finish."])
    parts = ["\n".join(f"- {line}" for line in run.description + notes)]
    parts += [builds_table(run), sweep_table(run), comparison_table(run), ratios_table(run)]
    parts += [batches_table(run), filters_table(run)]
    return "\n\n".join(filter(None, parts)) + "\n"


def write(run: Run, folder: Path) -> None:
    (folder / f"{run.name}.md").write_text(markdown(run))
    (folder / f"{run.name}.json").write_text(json.dumps(asdict(run), indent=1) + "\n")
