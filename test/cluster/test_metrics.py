"""L1 distance and bit strings, which gpu_cagra and gpu_flat have and gpu_ivfpq lacks."""

import numpy as np
import psycopg
import pytest

from harness.vectors import literal
from items import INDEX, NORMAL_RECALL, ROWS, TYPES, Items, sample

BIT_METRICS = ["hamming", "jaccard"]


@pytest.fixture(scope="session", params=["gpu_cagra", "gpu_flat"])
def method(request):
    return request.param


def bit_sample(row_count=ROWS, width=200, query_count=100):
    return [vectors > 0 for vectors in sample(row_count, width, query_count)]


@pytest.mark.parametrize("type_name", TYPES)
def test_l1(db, method, type_name):
    rows, queries = sample(query_count=100)
    items = Items(db, method, "l1", type_name).create(rows[:-500]).index().insert(rows[-500:])
    assert items.recall(queries) >= NORMAL_RECALL
    assert items.recall(queries[:2], limit="") == 1


@pytest.mark.parametrize("metric", BIT_METRICS)
def test_bits_in_a_segment_and_a_log(db, method, metric):
    rows, queries = bit_sample()
    rows[::500] = False
    rows[1::500] = True
    items = Items(db, method, metric, "bit").create(rows[:-500]).index()
    items.insert(rows[-500:]).insert_nulls(3)
    db.execute("DELETE FROM items WHERE id % 10 = 3")
    db.execute("VACUUM items")
    assert items.recall(queries) >= NORMAL_RECALL
    assert items.recall([queries[0], rows[0], rows[1]], limit="") == 1
    db.execute(f"SELECT ann_maintain('{INDEX}'), ann_verify('{INDEX}')")
    assert items.recall(queries) >= NORMAL_RECALL


@pytest.mark.parametrize("width", [1, 33, 64000])
def test_bit_widths(db, method, width):
    rows, queries = bit_sample(2100, min(width, 200), query_count=30)
    rows, queries = (np.tile(bits, width // bits.shape[1]) for bits in (rows, queries))
    items = Items(db, method, "hamming", "bit").create(rows).index()
    assert items.recall(queries) >= NORMAL_RECALL


def test_too_many_bits(db, method):
    items = Items(db, method, "hamming", "bit").create(np.zeros((0, 64001), bool))
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="1 to 64000 bits, not 64001"):
        items.index()


def test_lengths_that_pad_to_the_same_words_are_told_apart(db, method):
    db.execute("CREATE TABLE items (id integer PRIMARY KEY, v varbit(40))")
    rows, queries = bit_sample(50, 35, query_count=2)
    items = Items(db, method, "hamming", "bit").insert(rows).index()
    with pytest.raises(psycopg.DataError, match="expected 35 dimensions, not 36"):
        items.insert(np.ones((1, 36), bool))
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="bits, not 0"):
        items.insert(np.ones((1, 0), bool))
    with pytest.raises(psycopg.DataError, match="different bit lengths"):
        items.search(np.ones((1, 36), bool))
    assert items.recall(queries) == 1


def test_expression_index_on_binary_quantize(db, method):
    rows, queries = sample(width=200, query_count=100)
    items = Items(db, method).create(rows)
    expression = "binary_quantize(v)::bit(200)"
    db.execute(f"CREATE INDEX {INDEX} ON items USING {method} (({expression}) bit_hamming_ops)")
    items.distance = f"{expression} <~> binary_quantize(%s::vector)"
    assert items.recall(queries) >= NORMAL_RECALL
    nearest = f"SELECT id FROM items ORDER BY {items.distance} LIMIT 1"
    assert db.execute(nearest, [literal(rows[7])]).fetchall() == [(7,)]
