"""Recall with every option and setting at its default."""

import numpy as np
import pytest

from harness import datasets
from harness.plans import analyze
from harness.vectors import literal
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


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
@pytest.mark.parametrize(
    ("method", "setting"), [("gpu_ivfpq", "n_probes"), ("gpu_cagra", "itopk_size")]
)
def test_queries_far_from_every_row_get_more_effort(db, method, setting, metric):
    made = datasets.embeddings(40_000, 64, latent_width=24, query_count=8 * QUERIES)
    # Like a question, a blend is not near any one row.
    blends = made.queries.reshape(QUERIES, 8, -1).sum(axis=1)
    datasets.normalize(blends)
    blends += np.random.default_rng(1).standard_normal(blends.shape, np.float32) / 6
    datasets.normalize(blends)
    items = Items(db, method, metric).create(made.rows).index()
    stretched = items.recall_among(made.rows, blends)
    assert stretched >= 0.94
    usual = analyze(db, items.query(), literal(blends[0]))["Search Effort"]
    db.execute(f"SET ann.{setting} = {usual}")
    assert items.recall_among(made.rows, blends) < stretched - 0.01
