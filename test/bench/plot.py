"""Recall against throughput and against latency."""

from pathlib import Path

from bench.options import K
from bench.results import COMPARED_RECALL, NOT_PERSISTENT, Run


def write(run: Run, folder: Path) -> None:
    from matplotlib.figure import Figure

    swept = [result for result in run.methods if result.points]
    if not swept:
        return
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    throughput, latency = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for result in swept:
        points = sorted(
            (p for p in result.points if p.setting != NOT_PERSISTENT),
            key=lambda point: point.recall,
        )
        recalls = [point.recall for point in points]
        throughput.plot(recalls, [p.best_throughput for p in points], "o-", label=result.method)
        latency.plot(recalls, [p.median_ms for p in points], "o-")
    throughput.set_ylabel("queries/s, best client count")
    latency.set_ylabel("median ms, one client")
    for axes in (throughput, latency):
        axes.set(xlabel=f"recall@{K}", yscale="log")
        axes.axvline(COMPARED_RECALL, color="grey", linestyle=":")
        axes.grid(which="both", alpha=0.25)
    throughput.legend()
    figure.suptitle("\n".join(run.description[:2]), fontsize="medium")
    figure.savefig(folder / f"{run.name}.png", dpi=110)
