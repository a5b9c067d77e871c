"""Each option and setting of gpu_cagra takes effect, and keeps the promises."""

import numpy as np
import psycopg
import pytest

from harness import datasets
from harness.cluster import scalar
from harness.plans import explain
from harness.vectors import literal
from items import INDEX, METRICS, NORMAL_RECALL, ROWS, WIDTH, Items, sample

METHOD = "gpu_cagra"


def build(db, metric="l2", width=WIDTH, **options):
    rows, queries = sample(width=width, query_count=100)
    return Items(db, METHOD, metric).create(rows).index(**options), queries


def shape(items):
    (segment,) = (part for part in items.parts() if part["kind"] == "graph")
    return segment


@pytest.mark.parametrize(
    ("options", "degrees"),
    [
        ({"graph_degree": 4}, (4, 8)),
        ({"graph_degree": 128}, (128, 256)),
        ({"intermediate_graph_degree": 21}, (21, 21)),
        ({"graph_degree": 17, "intermediate_graph_degree": 99}, (17, 99)),
    ],
)
def test_degrees(db, options, degrees):
    items, queries = build(db, **options)
    assert items.recall(queries) >= NORMAL_RECALL
    assert (shape(items)["graph_degree"], shape(items)["intermediate_graph_degree"]) == degrees


@pytest.mark.parametrize(
    ("quantization", "metric"),
    [*((kind, metric) for kind in ("int8", "binary") for metric in METRICS), ("int8", "l1")],
)
def test_quantization(db, quantization, metric):
    items, queries = build(db, metric, 200, quantization=quantization)
    assert items.recall(queries) >= NORMAL_RECALL
    assert shape(items)["quantization"] == quantization
    assert shape(items)["usual_itopk_size"] > 0, "the graph is not used"
    assert items.recall(queries[:30], where="id %% 40 = 0") >= NORMAL_RECALL
    db.execute("SET ann.target_recall = 1")
    assert items.recall(queries[:5]) == 1


@pytest.mark.parametrize(("quantization", "is_used"), [("int8", True), ("binary", False)])
def test_exact_search_over_signs_is_left_to_a_sort(db, quantization, is_used):
    items, queries = build(db, width=200, quantization=quantization)
    assert INDEX in explain(db, items.query(), literal(queries[0]))
    db.execute("SET ann.target_recall = 1")
    assert (INDEX in explain(db, items.query(), literal(queries[0]))) == is_used


def test_quantized_indexes_are_smaller(db):
    items = Items(db, METHOD).create(sample(2500, 768)[0])
    sizes = []
    for quantization in ("fp16", "int8", "binary"):
        items.index(quantization=quantization)
        sizes.append(scalar(db, "SELECT pg_relation_size(%s)", INDEX))
        db.execute(f"DROP INDEX {INDEX}")
    assert sizes[1] < 0.6 * sizes[0]
    assert sizes[2] < 0.2 * sizes[0]


@pytest.mark.skipif(not datasets.has_fashion(), reason="dataset-fashion-mnist is not installed")
@pytest.mark.parametrize("quantization", ["int8", "binary"])
def test_quantized_fashion(db, quantization):
    fashion = datasets.fashion()
    rows, queries = fashion.rows[:10_000], fashion.queries[:1000]
    # Workers deliver rows in any order, which would give another calibration sample each time.
    db.execute("SET max_parallel_maintenance_workers = 0")
    items = Items(db, METHOD).create(rows).index(quantization=quantization)
    assert items.recall_among(rows, queries) >= 0.95
    db.execute("SET ann.target_recall = 0.99")
    assert items.recall_among(rows, queries) >= 0.99


@pytest.mark.parametrize(
    ("metric", "type_name", "options", "message"),
    [
        ("l2", "vector", {"graph_degree": 3}, "out of bounds"),
        ("l2", "vector", {"quantization": "pq"}, "invalid value for enum option"),
        ("l2", "vector", {"n_lists": 5}, "unrecognized parameter"),
        ("l2", "vector", {"graph_degree": 40, "intermediate_graph_degree": 39}, "at least"),
        ("l1", "vector", {"quantization": "binary"}, "does not support L1"),
        ("hamming", "bit", {"quantization": "int8"}, "does not apply to bit"),
    ],
)
def test_bad_options(db, metric, type_name, options, message):
    items = Items(db, METHOD, metric, type_name).create(np.zeros((0, 8), np.float32))
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
        items.index(**options)


def test_itopk_size_and_search_width(db):
    items, queries = build(db, graph_degree=6, itopk_size=10)
    narrow = items.recall(queries)
    db.execute("SET ann.itopk_size = 30")
    db.execute("SET ann.search_width = 1")
    one_at_a_time = items.recall(queries)
    db.execute("SET ann.search_width = 30")
    many_at_a_time = items.recall(queries)
    db.execute("SET ann.itopk_size = 2048")
    assert narrow < one_at_a_time < many_at_a_time < items.recall(queries)
    assert items.recall(queries[:2], limit=f"LIMIT {ROWS}") == 1


def count_persistent_rounds(items, vector):
    with items.through_index(items.query(), literal(vector)):
        explained = f"EXPLAIN (ANALYZE, FORMAT JSON) {items.query()}"
        return scalar(items.db, explained, literal(vector))[0]["Plan"].get("Persistent Rounds", 0)


def test_persistent_kernel_gives_the_same_rows(db):
    items, queries = build(db)
    items.insert(queries[:50] * np.float32(1.01))
    db.execute("DELETE FROM items WHERE id % 9 = 0")
    db.execute("VACUUM items")
    by_errands = items.search(queries)
    # Loading the log keeps the kernel away for a moment, so not every query is sure to meet it.
    assert any(count_persistent_rounds(items, query) for query in queries)
    db.execute("SET ann.persistent = off")
    assert count_persistent_rounds(items, queries[0]) == 0
    assert items.search(queries) == by_errands
    assert items.recall(queries) >= NORMAL_RECALL


def test_islands(db):
    """Far more tight clusters than the build has cells, each too large for an edge to leave it."""
    random = np.random.default_rng(5)
    centres = random.standard_normal((150, WIDTH), np.float32) * 30
    rows, queries = (
        np.repeat(centres, count, axis=0) + random.standard_normal((150 * count, WIDTH), np.float32)
        for count in (40, 1)
    )
    items = Items(db, METHOD).create(rows).index(graph_degree=8)
    assert items.recall(queries) >= NORMAL_RECALL
    assert 0 < shape(items)["usual_itopk_size"] <= 50
