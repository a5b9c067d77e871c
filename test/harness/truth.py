"""Exact nearest neighbours, computed outside the database."""

import importlib.util
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.datasets import Vectors

Ids = NDArray[np.int64]

SCORES_AT_ONCE = 1 << 26
GPU_SCORES_AT_ONCE = 1 << 29


def score_terms(rows: Vectors, metric: str) -> tuple[Vectors, Vectors]:
    """Rows rank by `scale * (row . query) + offset`, least first."""
    squares = np.einsum("ij,ij->i", rows, rows)
    if metric == "l2":
        return np.full_like(squares, -2), squares
    if metric == "ip":
        return np.full_like(squares, -1), np.zeros_like(squares)
    is_zero = squares == 0
    scale = -1 / np.sqrt(np.where(is_zero, 1, squares))
    return scale.astype(np.float32), np.where(is_zero, np.inf, 0).astype(np.float32)


def nearest_on_cpu(rows: Vectors, queries: Vectors, metric: str, k: int) -> Ids:
    scale, offset = score_terms(rows, metric)
    step = max(1, SCORES_AT_ONCE // len(rows))
    found = []
    for start in range(0, len(queries), step):
        scores = queries[start : start + step] @ rows.T
        scores *= scale
        scores += offset
        found += [np.argpartition(row, k - 1)[:k].copy() for row in scores]
    return np.array(found, np.int64)


def nearest_on_gpu(rows: Vectors, queries: Vectors, metric: str, k: int) -> Ids:
    import torch

    all_rows = torch.from_numpy(rows).cuda()
    scale, offset = (torch.from_numpy(term).cuda() for term in score_terms(rows, metric))
    found = []
    for batch in torch.from_numpy(queries).split(max(1, GPU_SCORES_AT_ONCE // len(rows))):
        scores = (batch.cuda() @ all_rows.T).mul_(scale).add_(offset)
        found.append(scores.topk(k, largest=False).indices.cpu().numpy())
    # Leave the card's memory to the engine.
    del all_rows, scores
    torch.cuda.empty_cache()
    return np.concatenate(found)


def gpu_has_room_for(rows: Vectors) -> bool:
    # Importing torch takes seconds, which only a large job on a machine with a GPU repays.
    if rows.size < 1e7 or not Path("/dev/nvidiactl").exists():
        return False
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    needed = rows.nbytes + 16 * GPU_SCORES_AT_ONCE
    return bool(torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed)


def nearest(rows: Vectors, queries: Vectors, metric: str, k: int = 10) -> Ids:
    """The row numbers of each query's k nearest rows, in no order."""
    if len(queries) > 1000 and gpu_has_room_for(rows):
        return nearest_on_gpu(rows, queries, metric, k)
    return nearest_on_cpu(rows, queries, metric, k)


def recall(found: Ids, truth: Ids) -> float:
    """The share of the true neighbours that were found."""
    query_numbers = np.arange(len(truth))[:, None] << 40
    return float(np.isin(query_numbers + truth, query_numbers + found).mean())
