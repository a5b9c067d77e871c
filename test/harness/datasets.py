"""Seeded stand-ins for text embeddings, and Fashion-MNIST."""

import gzip
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.process import HarnessError, core_count

Vectors = NDArray[np.float32]

TOPIC_COUNT = 1000
HIDDEN_WIDTH = 256
# Each chunk has its own random stream, so the data does not depend on the number of cores.
CHUNK_ROWS = 2048
FASHION_DIR = Path(os.environ.get("ANN_FASHION_DIR", "/usr/share/datasets/fashion-mnist"))


@dataclass(frozen=True)
class Dataset:
    name: str
    rows: Vectors
    queries: Vectors


def for_each_chunk(vectors: Vectors, work: Callable[[Vectors, int], object]) -> None:
    """Calls work(chunk, first row) on all cores. NumPy releases the interpreter's lock."""
    with ThreadPoolExecutor(core_count()) as pool:
        starts = range(0, len(vectors), CHUNK_ROWS)
        list(pool.map(lambda start: work(vectors[start : start + CHUNK_ROWS], start), starts))


def normalize(vectors: Vectors) -> None:
    """In place. Zero vectors stay zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(norms > 0, norms, 1)[:, None]


def latent_points(count: int, topics: Vectors, seed: int) -> Vectors:
    points = np.empty((count, topics.shape[1]), np.float32)
    decay = np.arange(1, topics.shape[1] + 1, dtype=np.float32) ** -0.3

    def draw(chunk: Vectors, start: int) -> None:
        random = np.random.default_rng([seed, 1, start])
        random.standard_normal(dtype=np.float32, out=chunk)
        chunk += topics[random.integers(len(topics), size=len(chunk))]
        chunk *= decay

    for_each_chunk(points, draw)
    points /= np.sqrt(np.einsum("ij,ij->i", points, points)).mean(dtype=np.float64)
    return points


def add_noise(vectors: Vectors, seed: int) -> None:
    def blur(chunk: Vectors, start: int) -> None:
        noise = np.random.default_rng([seed, 2, start]).standard_normal(chunk.shape, np.float32)
        noise *= (0.01 / chunk.shape[1]) ** 0.5
        normalize(chunk)
        chunk += noise
        normalize(chunk)

    for_each_chunk(vectors, blur)


def embeddings(
    row_count: int, width: int, *, latent_width: int = 48, query_count: int = 10_000, seed: int = 0
) -> Dataset:
    """Unit vectors near a curved surface of few dimensions, gathered round topics."""
    random = np.random.default_rng([seed, 0])
    topics = 0.7 * random.standard_normal((TOPIC_COUNT, latent_width), np.float32)
    to_hidden = random.standard_normal((latent_width, HIDDEN_WIDTH), np.float32)
    to_output = random.standard_normal((HIDDEN_WIDTH, width), np.float32)
    hidden = latent_points(row_count + query_count, topics, seed) @ to_hidden
    for_each_chunk(hidden, lambda chunk, _: np.tanh(chunk, out=chunk))
    points = (hidden @ to_output).astype(np.float32, copy=False)
    add_noise(points, seed)
    return Dataset(f"emb{width}", points[:row_count], points[row_count:])


def fashion_file(part: str) -> Path | None:
    """Debian's package has the files compressed; a bundle has them plain."""
    names = (f"{part}-images-idx3-ubyte", f"{part}-images-idx3-ubyte.gz")
    return next((FASHION_DIR / name for name in names if (FASHION_DIR / name).exists()), None)


def has_fashion() -> bool:
    return all(map(fashion_file, ("train", "t10k")))


def fashion_bytes(part: str) -> bytes:
    path = fashion_file(part)
    if path is None:
        raise HarnessError(
            f"Fashion-MNIST is not in {FASHION_DIR}. Install Debian's dataset-fashion-mnist, "
            "or set ANN_FASHION_DIR to a folder with its image files."
        )
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def fashion() -> Dataset:
    """Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research."""
    rows, queries = (
        np.frombuffer(fashion_bytes(part), np.uint8, offset=16).reshape(-1, 784).astype(np.float32)
        for part in ("train", "t10k")
    )
    return Dataset("fashion", rows, queries)
