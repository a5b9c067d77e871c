"""Seeded properties of exact search: on any data, it gives what a sequential scan does.

ANN_EXACT_CASES sets how many tables are drawn.
"""

import os

import numpy as np
import pytest

from items import EXACT_METHODS, METRICS, TYPES, Items

CASES = int(os.environ.get("ANN_EXACT_CASES", "12"))
# Ranges of powers of ten. The widest reach where the operators underflow and overflow.
SCALES = {"vector": (-25, 22), "halfvec": (-6, 3)}


def near_duplicates(random, rows):
    originals = rows[random.integers(8, size=len(rows))]
    return originals * (1 + 10 ** random.uniform(-7, -2) * rows)


SHAPES = [
    lambda random, rows: rows,
    near_duplicates,
    lambda random, rows: rows * 10 ** random.uniform(-3, 0, (len(rows), 1)),
    lambda random, rows: rows * 10 ** random.uniform(-4, 0, rows.shape[1]),
    lambda random, rows: 1 + rows * 10 ** random.uniform(-5, -1),
    lambda random, rows: np.round(rows) * (random.random(rows.shape) < 0.2),
]


def draw_vectors(random, type_name):
    width = int(2 ** random.uniform(0, 10.2))
    count = int(random.uniform(300, 4000 if width < 200 else 2500))
    scale = 10 ** random.uniform(*SCALES[type_name]) if random.random() < 0.6 else 1
    shape = SHAPES[random.integers(len(SHAPES))]
    return (scale * shape(random, random.standard_normal((count, width)))).astype(np.float32)


@pytest.mark.parametrize("case", range(CASES))
def test_exact_search_equals_a_sort(db, method, case):
    check_against_a_sort(db, method, case)


@pytest.mark.parametrize("case", range(CASES))
def test_flat_bytes_equal_a_sort(db, case):
    check_against_a_sort(db, "gpu_flat", CASES + case, quantization="int8")


def check_against_a_sort(db, method, case, **options):
    random = np.random.default_rng([case, *method.encode()])
    type_name, metric = random.choice(TYPES), random.choice(METRICS)
    vectors = draw_vectors(random, type_name)
    queries, rows, logged = [*vectors[:3], vectors[-1]], vectors[3:-100], vectors[-100:]
    items = Items(db, method, str(metric), str(type_name)).create(rows).index(**options)
    items.insert(logged)
    db.execute("DELETE FROM items WHERE mod(id, 13) = 0")
    if method not in EXACT_METHODS:
        db.execute("SET ann.target_recall = 1")
    for query in queries:
        limit = f"LIMIT {int(2 ** random.uniform(0, 12))}"
        (found,), (expected,) = (
            items.search([query], limit=limit),
            items.oracle([query], limit=limit),
        )
        assert len(set(found)) == len(found)
        assert items.keys(query, found) == items.keys(query, expected)
