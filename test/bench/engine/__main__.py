"""`make bench-engine`: builds and searches by ann's engine alone, and by cuVS on the same GPU."""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench import files, workloads
from bench.engine.results import BATCH, Index, comparison_table, points_table
from bench.options import VARIANTS, DataOptions, K, add_data_options, methods
from bench.results import Point
from harness import datasets, truth
from harness.datasets import Dataset
from harness.installation import Installation, build_dir, cuda_library
from harness.process import HarnessError, run_main
from harness.progress import step

# AnnPartKind and AnnQuantization.
KINDS = {"gpu_flat": 2, "gpu_ivfpq": 3, "gpu_cagra": 4}
QUANTIZATIONS = {"": 0, "int8": 2, "binary": 3}


@dataclass
class Options(DataOptions):
    methods: list[str]
    device: str
    targets: str
    cuvs: bool
    output: Path


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="engine", description="ann's engine beside cuVS")
    add_data_options(parser)
    add = parser.add_argument_group("indexes").add_argument
    known = [*KINDS, *VARIANTS]
    choices = f"some of {','.join(known)} (%(default)s)"
    add("--methods", type=partial(methods, known=known), default=",".join(KINDS), help=choices)
    add("--device", choices=["gpu", "cpu"], default="gpu", help="(%(default)s)")
    add("--targets", default="0.8,0.9,0.95,0.98,0.99", help="of ann.target_recall (%(default)s)")
    add("--cuvs", action="store_true", help="also measure cuVS, which needs its wheels and CuPy")
    add("--output", type=Path, default=Path("build/bench"), help="for the results (%(default)s)")
    return Options(**vars(parser.parse_args()))


def measure_ann(name: str, folder: Path, true_ids: truth.Ids, options: Options) -> Index:
    method, _, quantization = name.partition("-")
    targets = ["1"] if method == "gpu_flat" else options.targets.split(",")
    device = cuda_library() if options.device == "gpu" else "cpu"
    command = [build_dir() / "bench-engine", device, KINDS[method], QUANTIZATIONS[quantization]]
    built, *lines = subprocess.check_output(
        [*map(str, command), *targets],
        cwd=folder,
        # As the server starts its engine.
        env=Installation.chosen().environment() | {"OMP_WAIT_POLICY": "passive"},
        text=True,
    ).splitlines()
    answers = np.fromfile(folder / "answers", np.uint32).astype(np.int64).reshape(len(lines), -1, K)
    points = []
    for target, line, found in zip(targets, lines, answers, strict=True):
        breadth, window, speed, median_ms, p99_ms = map(float, line.split())
        setting = f"target {target}: breadth {breadth:.0f}, window {window:.0f}"
        recall = truth.recall(found, true_ids)
        points.append(Point(setting, recall, len(found), median_ms, p99_ms, {BATCH: speed}))
    seconds, device_name = built.split(maxsplit=1)
    return Index(
        method, f"{quantization or 'default'}, {device_name}", float(seconds), {"": points}
    )


def measure(dataset: Dataset, options: Options) -> Iterator[Index]:
    with step("Finding the true neighbours"):
        true_ids = truth.nearest(dataset.rows, dataset.queries, "l2", K)
    with tempfile.TemporaryDirectory() as folder:
        files.write_fbin(Path(folder, "rows.fbin"), dataset.rows)
        files.write_fbin(Path(folder, "queries.fbin"), dataset.queries)
        for name in options.methods:
            with step(f"Measuring {name}"):
                index = measure_ann(name, Path(folder), true_ids, options)
            yield index
    if options.cuvs:
        from bench.engine import peer

        yield from peer.measure(dataset, true_ids, options.methods)


def main() -> None:
    options = parse_options()
    with step(f"Preparing {options.workload}"):
        dataset, metric = workloads.load(options)
    if metric == "ip":
        raise HarnessError("This benchmark compares by L2 or cosine.")
    if metric == "cosine":
        datasets.normalize(dataset.rows)
        datasets.normalize(dataset.queries)
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / f"engine-{dataset.name}.md"
    indexes: list[Index] = []
    for index in measure(dataset, options):
        indexes.append(index)
        path.write_text(f"{points_table(indexes)}\n\n{comparison_table(indexes)}\n")
    print(f"\nWrote {path}\n\n{path.read_text()}")


if __name__ == "__main__":
    run_main(main)
