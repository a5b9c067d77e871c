"""Data that breaks vector indexes."""

import numpy as np
import psycopg
import pytest

from harness.vectors import literal
from items import METRICS, NORMAL_RECALL, ROWS, TYPES, WIDTH, Items, sample

LARGEST_OPTIONS = {
    "n_lists": 65536,
    "pq_dim": 16000,
    "pq_bits": 8,
    "codebook_kind": "cluster",
    "kmeans_n_iters": 1000,
    "kmeans_trainset_fraction": 1,
    "rotation": "pca",
}
SMALLEST_OPTIONS = {
    "n_lists": 1,
    "pq_dim": 1,
    "pq_bits": 4,
    "kmeans_n_iters": 1,
    "kmeans_trainset_fraction": 1e-6,
    "rotation": "random",
}
OPTION_SETS = {
    "gpu_ivfpq": [{}, SMALLEST_OPTIONS, LARGEST_OPTIONS],
    "gpu_cagra": [{}, {"graph_degree": 4}, {"graph_degree": 128, "quantization": "binary"}],
}


def with_random_lengths(vectors, spread):
    lengths = np.random.default_rng(len(vectors)).lognormal(0, spread, (len(vectors), 1))
    return vectors * lengths.astype(np.float32)


@pytest.mark.parametrize("row_count", [0, 1, 2, 65, 101])
def test_build_on_few_rows(db, method, row_count):
    rows, queries = sample(row_count, query_count=5)
    items = Items(db, method).create(rows)
    for options in OPTION_SETS.get(method, [{}]):
        items.index(**options)
        assert items.recall(queries) == 1
        assert items.recall(queries, limit="LIMIT 200") == 1
        db.execute("DROP INDEX items_index")


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("metric", METRICS)
def test_types_and_metrics(db, method, metric, type_name):
    rows, queries = (with_random_lengths(vectors, 0.1) for vectors in sample())
    items = Items(db, method, metric, type_name).create(rows).index()
    assert items.recall(queries) >= NORMAL_RECALL


@pytest.mark.parametrize("width", [1, 3, 257, 1000, 3072, 16000])
def test_widths(db, method, width):
    # Unit vectors of one dimension would have only two values.
    rows, queries = (with_random_lengths(vectors, 0.1) for vectors in sample(2200, width))
    items = Items(db, method).create(rows).index()
    assert items.recall_among(rows, queries) >= NORMAL_RECALL


@pytest.mark.parametrize("built_on", [0, ROWS])
def test_undeclared_width_comes_from_the_first_row(db, method, built_on):
    rows, queries = sample()
    items = Items(db, method).create(rows[:built_on], declare_width=False).index()
    items.insert(rows[built_on:])
    wider = np.ones((1, WIDTH + 1), np.float32)
    with pytest.raises(psycopg.DataError, match=f"expected {WIDTH} dimensions, not {WIDTH + 1}"):
        items.insert(wider)
    with pytest.raises(psycopg.DataError, match="dimensions"):
        items.search(wider)
    assert items.recall(queries) >= NORMAL_RECALL
    assert len(items.search(queries[:1], limit="")[0]) == ROWS


def test_mixed_widths_fail_the_build(db, method):
    rows, queries = sample()
    items = Items(db, method).create(rows, declare_width=False).insert(np.ones((1, 3), np.float32))
    with pytest.raises(psycopg.DataError, match="dimensions"):
        items.index()
    db.execute("DELETE FROM items WHERE vector_dims(v) = 3")
    db.execute("VACUUM items")
    assert items.index().recall(queries) >= NORMAL_RECALL


@pytest.mark.parametrize("added", ["before the build", "after the build"])
def test_null_and_zero_vectors_under_cosine(db, method, added):
    rows, queries = sample()
    items = Items(db, method, "cosine").create(rows)
    if added == "after the build":
        items.index()
    items.insert_nulls(40).insert(np.zeros((40, WIDTH), np.float32))
    if added == "before the build":
        items.index()
    assert items.recall(queries) >= NORMAL_RECALL
    for limit in ("", f"LIMIT {ROWS + 20}", f"LIMIT {ROWS + 60}"):
        assert items.recall(queries[:2], limit=limit) == 1
    assert items.recall(queries[:2], where=f"id + 5 >= {ROWS}", limit="LIMIT 60") == 1


@pytest.mark.parametrize("filler", ["nulls", "zeros"])
def test_no_row_has_a_distance(db, method, filler):
    rows, queries = sample(0, query_count=2)
    items = Items(db, method, "cosine").create(rows)
    if filler == "nulls":
        items.insert_nulls(ROWS)
    else:
        items.insert(np.zeros((ROWS, WIDTH), np.float32))
    assert items.index().recall(queries) == 1


@pytest.mark.parametrize("metric", METRICS)
def test_zero_query_vector(db, method, metric):
    items = Items(db, method, metric).create(sample()[0]).insert_nulls(5).index()
    zero = [np.zeros(WIDTH, np.float32)]
    items.recall(zero)
    assert items.recall(zero, limit="") == 1


@pytest.mark.parametrize("limit", [10, ROWS + 100])
def test_null_query_vector(db, method, limit):
    items = Items(db, method, "cosine").create(sample()[0]).insert_nulls(5).index()
    # The planner would drop an ORDER BY on a constant NULL.
    query = f"SELECT id FROM items ORDER BY v <=> (SELECT NULL::vector) LIMIT {limit}"
    with items.through_index(query):
        found = db.execute(query).fetchall()
    assert len(found) == len(set(found)) == min(limit, items.row_count)


def test_many_copies_of_one_vector(db, method):
    rows, queries = sample(50_000)
    copied = rows[0].copy()
    rows[::10] = copied
    items = Items(db, method).create(rows).index()
    is_copy = f"v <-> '{literal(copied)}' <= 0"
    (copies,) = items.search([copied], where=is_copy, limit="LIMIT 5000")
    assert sorted(copies) == list(range(0, 50_000, 10))
    assert items.recall([copied], limit="LIMIT 5000") >= NORMAL_RECALL
    assert items.recall(queries) >= NORMAL_RECALL


@pytest.mark.parametrize(
    ("metric", "copies", "noise"),
    [("l2", 2, 0), ("ip", 2, 0), ("cosine", 5, 1e-4), ("l2", 3, 0.02), ("l2", 30, 0)],
)
def test_every_row_stored_several_times(db, method, metric, copies, noise):
    rows, queries = sample(3 * ROWS // copies, 64, query_count=500)
    rows = np.tile(rows, (copies, 1))
    rows += np.random.default_rng(0).normal(0, noise, rows.shape).astype(np.float32)
    items = Items(db, method, metric).create(rows).index()
    for k in (1, 10):
        assert items.recall_among(rows, queries, k) >= NORMAL_RECALL


@pytest.mark.parametrize("metric", METRICS)
def test_nearest_rows_that_fp16_cannot_tell_apart(db, method, metric):
    rows, queries = sample(4 * ROWS, 3, query_count=500)
    items = Items(db, method, metric).create(rows).index()
    assert items.recall_among(rows, queries, 1) >= NORMAL_RECALL


def test_a_fifth_of_all_places_crowd_into_one_town(db, method):
    places = np.random.default_rng(0).uniform(-50, 50, (2 * ROWS, 2)).astype(np.float32)
    places[::5] = 30 + places[::5] / 1000
    items = Items(db, method).create(places[100:]).index()
    assert items.recall(places[:100]) >= NORMAL_RECALL


def test_all_rows_equal(db, method):
    rows, queries = sample(query_count=5)
    rows[:] = rows[0]
    assert Items(db, method).create(rows).index().recall([rows[0], *queries]) == 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("type_name", "scale"),
    [
        pytest.param("vector", 1e7, id="beyond fp16"),
        pytest.param("vector", 1e17, id="squares near the limit of fp32"),
        pytest.param("vector", 1e-9, id="below fp16"),
        pytest.param("vector", 1e-18, id="squares near zero in fp32"),
        pytest.param("halfvec", 3e4, id="sums beyond fp16"),
        pytest.param("halfvec", 1e-4, id="subnormal in fp16"),
    ],
)
def test_extreme_scales(db, method, metric, type_name, scale):
    rows, queries = (vectors * np.float32(scale) for vectors in sample())
    items = Items(db, method, metric, type_name).create(rows).index()
    assert items.recall(queries) >= NORMAL_RECALL


@pytest.mark.parametrize("metric", METRICS)
def test_a_few_enormous_rows(db, method, metric):
    rows, queries = sample()
    for first, scale in enumerate([1e6, 1e15, 1e30, 1e-30]):
        rows[first::2000] *= np.float32(scale)
    items = Items(db, method, metric).create(rows).index()
    assert items.recall(queries) >= NORMAL_RECALL
    assert items.recall([queries[0], *rows[:4]], limit="") == 1


@pytest.mark.parametrize("spread", [0.3, 1.5])
def test_inner_product_on_unequal_lengths(db, method, spread):
    rows, queries = (with_random_lengths(vectors, spread) for vectors in sample())
    assert Items(db, method, "ip").create(rows).index().recall(queries) >= NORMAL_RECALL


def test_rows_in_topic_order(db, method):
    rows, queries = sample(20_000)
    topics = (rows @ rows[:50].T).argmax(axis=1)
    rows = rows[np.argsort(topics, kind="stable")]
    items = Items(db, method).create(rows).index()
    assert items.recall_among(rows, queries) >= NORMAL_RECALL


def test_rows_that_drift_after_the_build(db, method):
    rows, queries = sample(2 * ROWS)
    shift = np.linspace(-1, 1, WIDTH, dtype=np.float32)
    items = Items(db, method).create(rows[:ROWS]).index().insert(3 * rows[ROWS:] + shift)
    drifted = 3 * queries + shift
    assert items.recall(drifted) >= NORMAL_RECALL
    db.execute("SELECT ann_maintain('items_index')")
    assert items.recall(drifted) >= NORMAL_RECALL
    assert items.recall(queries) >= NORMAL_RECALL
