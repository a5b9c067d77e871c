"""The option of gpu_flat takes effect, and its searches stay exact."""

import numpy as np
import psycopg
import pytest

from harness.cluster import scalar
from items import INDEX, METRICS, Items, sample

METHOD = "gpu_flat"


def quantizations(items):
    return [part["quantization"] for part in items.parts() if part["kind"] == "flat"]


@pytest.mark.parametrize("metric", [*METRICS, "l1"])
def test_bytes_are_exact(db, metric):
    # More rows than the persistent kernel takes.
    rows, queries = sample(10_000, query_count=10)
    items = Items(db, METHOD, metric).create(rows).index(quantization="int8")
    assert items.recall(queries) == 1
    assert quantizations(items) == ["int8"]
    assert items.recall(queries, limit="LIMIT 300") == 1
    assert items.recall(queries, where="id %% 40 = 0") == 1


def test_bytes_take_half_the_room(db):
    rows, queries = sample(2500, 768, query_count=3)
    items = Items(db, METHOD).create(rows).index()
    size = scalar(db, "SELECT pg_relation_size(%s)", INDEX)
    db.execute(f"ALTER INDEX {INDEX} SET (quantization = int8)")
    assert items.recall(queries) == 1
    assert quantizations(items) == ["fp16"]
    db.execute(f"REINDEX INDEX {INDEX}")
    assert items.recall(queries) == 1
    assert scalar(db, "SELECT pg_relation_size(%s)", INDEX) < 0.55 * size


def test_merges_keep_bytes(db):
    rows, queries = sample(6000, query_count=5)
    items = Items(db, METHOD).create(rows[:0]).index(quantization="int8").insert(rows)
    db.execute("SELECT ann_maintain(%s)", [INDEX])
    assert items.recall(queries) == 1
    assert set(quantizations(items)) == {"int8"}


@pytest.mark.parametrize(
    ("metric", "type_name", "quantization", "message"),
    [
        ("l2", "vector", "binary", "invalid value for enum option"),
        ("hamming", "bit", "int8", "does not apply to bit"),
    ],
)
def test_bad_quantization(db, metric, type_name, quantization, message):
    items = Items(db, METHOD, metric, type_name).create(np.zeros((0, 8), np.float32))
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
        items.index(quantization=quantization)
