"""Recall with every option and setting at its default."""

import pytest

from harness import datasets
from items import Items

QUERIES = 1000


@pytest.mark.skipif(not datasets.has_fashion(), reason="dataset-fashion-mnist is not installed")
def test_fashion(db, method):
    fashion = datasets.fashion()
    items = Items(db, method).create(fashion.rows).index()
    assert items.recall_among(fashion.rows, fashion.queries[:QUERIES]) >= 0.95


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_emb768(db, method, metric):
    made = datasets.embeddings(20_000, 768, query_count=QUERIES)
    items = Items(db, method, metric).create(made.rows).index()
    assert items.recall_among(made.rows, made.queries) >= 0.95


@pytest.mark.gpu
def test_emb768_at_scale(db, method):
    made = datasets.embeddings(200_000, 768, query_count=QUERIES)
    items = Items(db, method).create(made.rows).index()
    assert items.recall_among(made.rows, made.queries) >= 0.95
