"""The benchmark's command line."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.process import core_count
from harness.vectors import ELEMENT_FORMATS, OPERATORS

PEER = "hnsw"
OWN_METHODS = ["gpu_ivfpq", "gpu_cagra", "gpu_flat"]
METHODS = [*OWN_METHODS, PEER]
# A method with options of its own, which is only built and swept.
VARIANTS = {
    name: f"quantization = {name.partition('-')[2]}"
    for name in ("gpu_cagra-int8", "gpu_cagra-binary", "gpu_flat-int8")
}
EXACT_METHODS = ["gpu_flat", "gpu_flat-int8"]
DEFAULT = "default"
K = 10


@dataclass
class DataOptions:
    workload: str
    rows: int | None
    width: int | None
    queries: int
    query_file: Path | None
    metric: str | None
    type: str


@dataclass
class Options(DataOptions):
    methods: list[str]
    device: str
    index_options: str
    set: list[tuple[str, str]]
    targets: list[str]
    ef_search: list[int]
    clients: list[int]
    threads: int
    seconds: float
    batch: int | None
    filters: bool
    scan: bool
    one_build: bool
    restart: bool
    memory: bool
    output: Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def duration(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise ValueError(text)
    return float(text)


def counts(text: str) -> list[int]:
    return sorted({positive(item) for item in text.split(",")})


def methods(text: str, known: Sequence[str]) -> list[str]:
    names = text.split(",")
    if unknown := set(names) - set(known):
        raise argparse.ArgumentTypeError(f"{min(unknown)} is not one of {', '.join(known)}")
    # The peer's build takes minutes, so a fault of ann's should show before it.
    return sorted(dict.fromkeys(names), key=PEER.__eq__)


def recalls(text: str) -> list[str]:
    items = [item for item in text.split(",") if item != DEFAULT]
    if not all(0 < float(item) <= 1 for item in items):
        raise ValueError(text)
    return [DEFAULT, *items]


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name.strip(), value.strip()


def add_method_options(
    add: Callable[..., object], usual: Sequence[str], known: Sequence[str] = (*METHODS, *VARIANTS)
) -> None:
    """Adds --methods and --device through a parser's or a group's add_argument."""
    choices = f"some of {','.join(known)} (%(default)s)"
    add("--methods", type=partial(methods, known=known), default=",".join(usual), help=choices)
    add("--device", choices=["auto", "gpu", "cpu"], default="auto", help="ann.device (%(default)s)")


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    kinds = "emb768, emb128, fashion, or a .hdf5, .fvecs or .fbin file"
    add("workload", nargs="?", default="fashion", help=f"{kinds} (%(default)s)")
    add("--rows", type=positive, help="emb: rows to make (1000000); others: use only so many")
    add("--width", type=positive, help="emb: dimensions, in place of 768 or 128")
    add("--queries", type=positive, default=10_000, help="at most so many (%(default)s)")
    add("--query-file", type=Path, help="for .fvecs and .fbin (else the last rows are held out)")
    add("--metric", choices=list(OPERATORS), help="(an HDF5 file's own, else l2)")
    add("--type", choices=list(ELEMENT_FORMATS), default="vector", help="(%(default)s)")


def add_index_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("indexes").add_argument
    add_method_options(add, ["gpu_ivfpq", "gpu_cagra", PEER])
    add("--index-options", default="", help="for ann's WITH (...), such as n_lists=1024,pq_dim=96")
    add("--set", type=assignment, action="append", default=[], help="a server setting: name=value")
    add("--one-build", action="store_true", help="skip ann's build with default parallel settings")
    add("--restart", action="store_true", help="also time the first query after a restart")
    add("--memory", action="store_true", help="also sample the peak memory of ann's builds")


def add_sweep_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sweep").add_argument
    cores = core_count()
    targets = "values of ann.target_recall beside the default (%(default)s)"
    add("--targets", type=recalls, default="0.8,0.9,0.98,0.99", help=targets)
    efforts = "values of hnsw.ef_search; the sweep ends at recall 0.99 (%(default)s)"
    add("--ef-search", type=counts, default="10,20,40,80,120,200,300,400,600,1000", help=efforts)
    clients = f"{cores},{2 * cores},{4 * cores}"
    add("--clients", type=counts, default=clients, help="beside a single client (%(default)s)")
    add("--threads", type=positive, default=max(1, cores // 4), help="of the client (%(default)s)")
    add("--seconds", type=duration, default=1.0, help="for each measurement (%(default)s)")
    add("--batch", type=positive, help="also time so many searches in one LATERAL statement")
    add("--filters", action="store_true", help="also time filters, which adds two columns")
    add("--scan", action="store_true", help="also time a sequential scan")
    output = Path("build/bench")
    add("--output", type=Path, default=output, help="folder for the results (%(default)s)")


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="bench", description="ann beside pgvector's HNSW")
    add_data_options(parser)
    add_index_options(parser)
    add_sweep_options(parser)
    options = Options(**vars(parser.parse_args()))
    options.clients = sorted({1, *options.clients})
    return options
