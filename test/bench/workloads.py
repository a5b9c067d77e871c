"""From a workload's name to checked rows and queries."""

from pathlib import Path

import numpy as np

from bench import files
from bench.options import DataOptions, K
from harness import datasets
from harness.datasets import Dataset, Vectors
from harness.process import HarnessError

# Width and latent width.
EMBEDDINGS = {"emb768": (768, 48), "emb128": (128, 24)}
MAX_WIDTH = 16_000
LARGEST = {"vector": float(np.finfo(np.float32).max), "halfvec": float(np.finfo(np.float16).max)}


def read_file(path: Path, options: DataOptions) -> tuple[Vectors, Vectors, str]:
    if path.suffix in (".hdf5", ".h5"):
        return files.read_hdf5(path, options.rows)
    rows = files.read_matrix(path)
    if options.query_file is not None:
        return rows, files.read_matrix(options.query_file), "l2"
    split = len(rows) - min(options.queries, max(1, len(rows) // 10))
    return rows[:split], rows[split:], "l2"


def read(options: DataOptions) -> tuple[Vectors, Vectors, str]:
    """Rows, queries and the metric that suits them."""
    if options.workload in EMBEDDINGS:
        width, latent_width = EMBEDDINGS[options.workload]
        made = datasets.embeddings(
            options.rows or 1_000_000, options.width or width, latent_width=latent_width
        )
        return made.rows, made.queries, "l2"
    if options.width is not None:
        raise HarnessError("--width applies only to emb768 and emb128.")
    if options.workload == "fashion":
        fashion = datasets.fashion()
        return fashion.rows, fashion.queries, "l2"
    path = Path(options.workload)
    if not path.is_file():
        raise HarnessError(f"{path} is neither a file nor one of emb768, emb128 and fashion.")
    try:
        return read_file(path, options)
    except OSError as error:
        raise HarnessError(f"Cannot read {error.filename or path}: {error}") from error


def check_shapes(name: str, rows: Vectors, queries: Vectors) -> None:
    width = rows.shape[1]
    if len(rows) < K or len(queries) == 0:
        raise HarnessError(f"{name} needs at least {K} rows and one query.")
    if not 1 <= width <= MAX_WIDTH:
        raise HarnessError(f"{name} has {width} dimensions, not 1 to {MAX_WIDTH}.")
    if queries.shape[1] != width:
        raise HarnessError(f"{name} has rows of width {width}, but queries of {queries.shape[1]}.")


def as_stored(name: str, vectors: Vectors, type_name: str) -> Vectors:
    """The values that the column will hold, which are the ones that recall must be judged on."""
    stored = np.require(vectors, np.float32, ["C", "W", "E"])

    def convert(chunk: Vectors, _: int) -> None:
        if not max(chunk.max(), -chunk.min()) <= LARGEST[type_name]:
            raise HarnessError(f"{name} has a NaN, or a value beyond the range of {type_name}.")
        if type_name == "halfvec":
            chunk[:] = chunk.astype(np.float16)

    datasets.for_each_chunk(stored, convert)
    return stored


def load(options: DataOptions) -> tuple[Dataset, str]:
    """The data and the metric."""
    rows, queries, metric = read(options)
    name = Path(options.workload).stem
    rows, queries = rows[: options.rows], queries[: options.queries]
    check_shapes(name, rows, queries)
    rows, queries = (as_stored(name, vectors, options.type) for vectors in (rows, queries))
    return Dataset(name, rows, queries), options.metric or metric
