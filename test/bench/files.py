"""Readers for the usual files of vectors."""

from pathlib import Path

import numpy as np

from harness.datasets import Vectors
from harness.process import HarnessError

HDF5_METRICS = {"euclidean": "l2", "angular": "cosine", "cosine": "cosine", "dot": "ip", "ip": "ip"}


def read_words(path: Path) -> Vectors:
    size = path.stat().st_size
    if size < 8 or size % 4 != 0:
        raise HarnessError(f"{path} has {size} bytes, which cannot be a {path.suffix} file.")
    return np.memmap(path, "<f4", mode="r")


def read_fvecs(path: Path) -> Vectors:
    """Each row is its width as an int32, then its elements."""
    words = read_words(path)
    width = int(words[:1].view("<i4")[0])
    if width < 1 or len(words) % (width + 1) != 0:
        raise HarnessError(f"{path} does not hold whole rows of its first row's width, {width}.")
    records = words.reshape(-1, width + 1)
    if (records.view("<i4")[:, 0] != width).any():
        raise HarnessError(f"The rows of {path} differ in width.")
    return records[:, 1:]


def read_fbin(path: Path) -> Vectors:
    """The row count and the width as uint32, then all elements."""
    words = read_words(path)
    count, width = words[:2].view("<u4").tolist()
    if count * width != len(words) - 2 or width == 0:
        raise HarnessError(
            f"{path} declares {count} rows of {width} elements, but holds {len(words) - 2}."
        )
    return words[2:].reshape(count, width)


def write_fbin(path: Path, vectors: Vectors) -> None:
    with path.open("wb") as file:
        np.array(vectors.shape, "<u4").tofile(file)
        vectors.tofile(file)


def read_matrix(path: Path) -> Vectors:
    readers = {".fvecs": read_fvecs, ".fbin": read_fbin}
    if path.suffix not in readers:
        raise HarnessError(f"The name {path} does not end in .fvecs or .fbin.")
    return readers[path.suffix](path)


def read_hdf5(path: Path, row_limit: int | None) -> tuple[Vectors, Vectors, str]:
    """The rows, the queries and the metric of a file from ann-benchmarks."""
    import h5py

    with h5py.File(path, "r") as file:
        distance = file.attrs.get("distance", "euclidean")
        distance = distance.decode() if isinstance(distance, bytes) else str(distance)
        if distance not in HDF5_METRICS:
            raise HarnessError(f"{path} is for the distance {distance}, which ann lacks.")
        for name in ("train", "test"):
            matrix = file.get(name)
            if getattr(matrix, "ndim", 0) != 2 or matrix.dtype.kind not in "fiu":
                raise HarnessError(f'{path} has no matrix of numbers named "{name}".')
        return file["train"][:row_limit], file["test"][:], HDF5_METRICS[distance]
