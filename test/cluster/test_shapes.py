"""Seeded random queries, compared with the plans that have no ann index.

ANN_SHAPES_QUERIES and ANN_SHAPES_SEED make a longer or a different run.
"""

import os
import re
from dataclasses import dataclass

import numpy as np
import pytest

from harness.plans import explain
from harness.vectors import OPERATORS, copy_rows, literal
from items import EXACT_METHODS, sample, sort_key

QUERY_COUNT = int(os.environ.get("ANN_SHAPES_QUERIES", "250"))
SEED = int(os.environ.get("ANN_SHAPES_SEED", "0"))
ROWS, VECTORS = sample(9000, 24)

FILTERS = [
    "true",
    "true",
    "tag = 3",
    "tag < 40",
    "tag = 1000",
    "tag IN (1, 2) OR id < 30",
    "tag < 50 AND mod(id, 7) = 0",
    "id BETWEEN 100 AND 900",
    "mod(id, 3) = 0",
    "mod(id, 1500) = 0",
    "side",
    "meta @> '{\"k\": 2}'",
    "meta ->> 'k' = '4'",
    "tag IN (SELECT tag FROM tags WHERE mod(tag, 9) = 0)",
    "tag NOT IN (SELECT tag FROM tags WHERE tag > 20)",
    "tag = (SELECT max(tag) FROM tags)",
    "v IS NOT NULL",
    "now() > '2000-01-01' AND tag < 10",
]
BOUNDS = ["{d} < {t}", "{t} >= {d}", "1 - ({d}) > 1 - {t}", "1 + ({d}) <= 1 + {t}", "{d} > {t}"]
# The sort key, its direction, and whether NaNs and NULLs come first.
ORDERS = [
    *[("{d}", "", False, False)] * 4,
    ("{d}", "NULLS FIRST", False, True),
    ("1 + ({d})", "", False, False),
    ("1 - ({d})", "DESC", True, True),
    ("1 - ({d})", "DESC NULLS LAST", True, False),
    ("({d}) * -1", "DESC", True, True),
    ("1 - ({d}) / 2", "DESC", True, True),
]
FORMS = [
    *["SELECT id, {key} AS key FROM {table} WHERE {where} ORDER BY key {direction} {limit}"] * 2,
    *["SELECT id FROM {table} WHERE {where} ORDER BY {key} {direction} {limit}"] * 2,
    "SELECT id FROM {table} WHERE {where} ORDER BY {key} {direction}, id {limit}",
    """SELECT id FROM {table} WHERE {where} ORDER BY {key} {direction} {limit}
        FOR UPDATE SKIP LOCKED""",
    """SELECT id, {key} AS key FROM {table} JOIN tags USING (tag) WHERE {where} AND name <> 'tag 5'
        ORDER BY key {direction} {limit}""",
    """SELECT id FROM {table} LEFT JOIN tags USING (tag)
        WHERE {where} AND coalesce(name, '') < 'tag 4' ORDER BY {key} {direction} {limit}""",
    """SELECT id, key FROM (SELECT id, {key} AS key FROM {table} WHERE {where}
        ORDER BY key {direction} OFFSET 0) AS sorted {limit}""",
    """WITH ranked AS (SELECT id, rank() OVER (ORDER BY {key} {direction}) FROM {table}
        WHERE {where} ORDER BY {key} {direction} {limit}) SELECT id FROM ranked ORDER BY rank""",
]
LIMITS = [*["LIMIT 10"] * 4, "LIMIT 1", "LIMIT 70", "LIMIT 900", "LIMIT 5 OFFSET 12", "LIMIT 0", ""]


@pytest.fixture(scope="module")
def db(module_db, method):
    """`plain` and the partitioned `parts`, with NULLs, zeros, copies, updates and dead rows."""
    db = module_db
    db.execute("CREATE TABLE source (id integer, v vector(24))")
    copy_rows(db, np.concatenate([ROWS, 0 * ROWS[:4], ROWS[:30], 1e30 * ROWS[:2]]), table="source")
    db.execute("""
        INSERT INTO source SELECT generate_series(20000, 20004);
        CREATE TABLE tags AS SELECT tag, 'tag ' || tag AS name FROM generate_series(0, 99) AS tag;
        ALTER TABLE tags ADD PRIMARY KEY (tag);
        CREATE TABLE plain (
            id integer PRIMARY KEY, v vector(24), tag integer, side boolean, meta jsonb, note int
        ) WITH (fillfactor = 80, autovacuum_enabled = off);
        CREATE TABLE parts (LIKE plain) PARTITION BY HASH (id);
        CREATE TABLE part_0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE part_1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1)""")
    for table in ("plain", "parts"):
        fill = f"""INSERT INTO {table} SELECT id, v, mod(id * 37, 100), (v::real[])[1] > 0.25,
            jsonb_build_object('k', mod(id, 11)) FROM source WHERE"""
        db.execute(f"{fill} mod(id, 20) <> 1")
        for metric in OPERATORS:
            db.execute(f"CREATE INDEX ON {table} USING {method} (v vector_{metric}_ops)")
        db.execute(f"""
            CREATE INDEX ON {table} (tag);
            CREATE INDEX ON {table} (side);
            CREATE INDEX ON {table} USING gin (meta);
            {fill} mod(id, 20) = 1;
            UPDATE {table} SET note = 1 WHERE mod(id, 9) = 0;
            DELETE FROM {table} WHERE mod(id, 31) = 5;
            ANALYZE {table}""")
    db.execute("ANALYZE tags; SET jit = off")
    return db


@dataclass
class Query:
    """Its text has <first> and <second> for the vector, which clients bind once or twice."""

    text: str
    all_rows: str
    vector: str
    nans_first: bool
    nulls_first: bool
    falls: bool
    is_limited: bool

    def place(self, key):
        kind, value = sort_key(key)
        is_first = [False, self.nans_first, self.nulls_first][kind]
        return (-kind if is_first else kind, -value if self.falls else value)


def pick(random, choices):
    return choices[random.integers(len(choices))]


def draw_bound(random, db, operator, vector):
    rank = pick(random, [0, 4, 30, 2000])
    nth = f"SELECT v {operator} {vector} FROM source ORDER BY 1 OFFSET {rank} LIMIT 1"
    threshold = db.execute(nth).fetchone()[0]
    threshold = "NULL::float8" if threshold is None else f"'{threshold!r}'::float8"
    return pick(random, BOUNDS).format(d=f"v {operator} <second>", t=threshold)


def draw(random, db):
    operator = pick(random, list(OPERATORS.values()))
    unusual = ["NULL::vector", f"'{literal(0 * ROWS[0])}'::vector", f"'{literal(ROWS[3])}'::vector"]
    usual = f"'{literal(pick(random, VECTORS))}'::vector"
    vector = pick(random, unusual) if random.random() < 0.08 else usual
    where = f"({pick(random, FILTERS)})"
    if random.random() < 0.35:
        where += " AND " + draw_bound(random, db, operator, vector)
    key, direction, nans_first, nulls_first = pick(random, ORDERS)
    key = key.format(d=pick(random, [f"v {operator} <first>"] * 5 + [f"<first> {operator} v"]))
    limit = pick(random, LIMITS)
    parts = {"table": pick(random, ["plain", "plain", "parts"]), "where": where, "key": key}
    form = pick(random, FORMS)
    source = re.search(r"FROM {table}.*?(?=ORDER BY)", form, re.DOTALL)[0]
    return Query(
        form.format(direction=direction, limit=limit, **parts),
        f"SELECT id, {key} {source.format(**parts)}",
        vector,
        nans_first,
        nulls_first,
        falls=direction.startswith("DESC"),
        is_limited=bool(limit),
    )


def inline(text, vector):
    return text.replace("<first>", vector).replace("<second>", vector)


def run_with_index(db, random, query):
    """Returns the rows and the plan."""
    with db.transaction():
        if random.random() < 0.7:
            db.execute("SET LOCAL enable_sort = off")
        statement = inline(query.text, query.vector)
        if random.random() < 0.3:
            text = query.text.replace("<first>", "$1").replace("<second>", "$2")
            db.execute("DEALLOCATE ALL; SET LOCAL plan_cache_mode = force_generic_plan")
            db.execute(f"PREPARE generic (vector, vector) AS {text}")
            statement = f"EXECUTE generic({query.vector}, {query.vector})"
        return db.execute(statement).fetchall(), explain(db, statement)


def run_without_index(db, statement):
    with db.transaction():
        db.execute("SET LOCAL enable_indexscan = off")
        return db.execute(statement).fetchall()


def check(db, query, found, is_exact):
    """Returns how many of the rows are as near as the true ones."""
    keys = dict(run_without_index(db, inline(query.all_rows, query.vector)))
    expected = run_without_index(db, inline(query.text, query.vector))
    ids = [row[0] for row in found]
    assert len(set(ids)) == len(ids) == len(expected), "count"
    assert set(ids) <= set(keys), "membership"
    places = [query.place(keys[row_id]) for row_id in ids]
    true_places = [query.place(keys[row[0]]) for row in expected]
    assert places == sorted(places), "order"
    assert all(query.place(row[1]) == query.place(keys[row[0]]) for row in found if len(row) > 1)
    if is_exact or not query.is_limited:
        assert places == true_places, "exactness"
    return sum(place <= true_places[-1] for place in places)


def test_random_queries(db, method):
    random = np.random.default_rng(SEED)
    plans, recalls = [], []
    for _ in range(QUERY_COUNT):
        query = draw(random, db)
        found, plan = run_with_index(db, random, query)
        try:
            hits = check(db, query, found, method in EXACT_METHODS)
        except AssertionError as error:
            raise AssertionError(f"{inline(query.text, query.vector)}\n{plan}") from error
        plans.append(plan)
        if found and "AnnLimit" in plan and "OFFSET 12" not in query.text:
            recalls.append(hits / len(found))
    assert np.mean(recalls) >= 0.95
    for sign in ("AnnLimit", "AnnSearch", "Merge Append", "Nested Loop", "WindowAgg", "LockRows"):
        assert sum(sign in plan and "Order By" in plan for plan in plans) >= 5, sign
