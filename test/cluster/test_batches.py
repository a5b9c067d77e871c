"""Many searches in one statement, which AnnBatch sends to the device in blocks."""

import numpy as np
import psycopg
import pytest

from harness.cluster import scalar
from harness.plans import analyze, explain, nodes
from harness.vectors import copy_rows, literal
from items import EXACT_METHODS, Items, sample
from live import kill_engine

ROWS, QUERIES = sample(8000, query_count=1200)
NEAREST = "SELECT id FROM items {where} ORDER BY items.v <-> {vector} LIMIT {limit}"


def nearest(where="", vector="q.v", limit="10"):
    return NEAREST.format(where=where and f"WHERE {where}", vector=vector, limit=limit)


def lateral(outer="queries q", **inner):
    return f"SELECT q.id, n.id FROM {outer}, LATERAL ({nearest(**inner)}) n"


FEW = "(SELECT * FROM queries WHERE id < 100) q"


@pytest.fixture(scope="module")
def db(module_db, method):
    Items(module_db, method).create(ROWS).index()
    module_db.execute("CREATE TABLE queries (id integer, v vector)")
    copy_rows(module_db, QUERIES, table="queries")
    module_db.execute("ANALYZE queries; SET jit = off; SET max_parallel_workers_per_gather = 0")
    return module_db


def without_index(db, query, *parameters):
    with db.transaction():
        db.execute("SET LOCAL enable_indexscan = off")
        return db.execute(query, parameters or None).fetchall()


def assert_agrees(db, method, query, *parameters):
    found = db.execute(query, parameters or None).fetchall()
    expected = without_index(db, query, *parameters)
    assert sorted(row[0] for row in found) == sorted(row[0] for row in expected)
    if method in EXACT_METHODS:
        assert sorted(found) == sorted(expected)
    assert len(set(found) & set(expected)) >= 0.92 * len(set(expected))


def rows_read_ahead(db, query, *parameters):
    return sum(
        node["Rows Read Ahead"] for node in nodes(analyze(db, query, *parameters), "AnnBatch")
    )


@pytest.mark.parametrize(
    "query",
    [
        lateral(FEW),
        lateral(FEW, where="mod(id, 3) = 0"),
        lateral(FEW, where="mod(id, 200) = 0"),
        lateral(FEW, where="id < 2000"),
        lateral(FEW, where="mod(id, 10) = mod(q.id, 10)"),
        lateral(FEW, where="items.v <-> q.v < 0.8"),
        lateral(FEW, vector="q.v + q.v"),
        lateral("(SELECT * FROM items WHERE id < 100) q", where="id <> q.id"),
        f"SELECT q.id, n.id FROM {FEW} LEFT JOIN LATERAL ({nearest('id < q.id * 50')}) n ON true",
        f"SELECT q.id, ({nearest(limit=1)}) FROM {FEW}",
        f"SELECT q.id, unnest(array({nearest()})) FROM {FEW}",
        f"SELECT q.id, vote FROM {FEW}, LATERAL (SELECT min(id) AS vote FROM ({nearest()}) n) m",
    ],
)
def test_shapes_that_are_batched(db, method, query):
    assert rows_read_ahead(db, query) > 0
    assert_agrees(db, method, query)


def test_each_answer_of_a_block_is_used_once(db):
    def count_searches():
        return scalar(db, "SELECT searches FROM ann_indexes")

    before = count_searches()
    plan = analyze(db, lateral())
    (batch,), (limit,) = nodes(plan, "AnnBatch"), nodes(plan, "AnnLimit")
    assert batch["Rows Read Ahead"] == len(QUERIES) - 1
    assert batch["Blocks"] < 10
    assert count_searches() - before == limit["Rounds"] < 1.1 * len(QUERIES)


def test_batched_answers_equal_single_ones(db):
    batched = db.execute(f"SELECT array({nearest()}) FROM {FEW}").fetchall()
    single = f"SELECT array({nearest(vector='%s')})"
    alike = [db.execute(single, [literal(QUERIES[i])]).fetchone() == batched[i] for i in range(100)]
    # A device may round a block's sums otherwise.
    assert np.mean(alike) >= 0.97


@pytest.mark.parametrize("count", [0, 1, 2, 9, 50])
def test_array_with_nulls(db, count):
    vectors = [literal(vector) for vector in QUERIES[:count]]
    query = lateral("unnest(%s::vector[]) WITH ORDINALITY AS q (v, id)")
    assert "AnnBatch" in explain(db, query, vectors)
    with db.transaction():
        db.execute("SET LOCAL ann.target_recall = 1")
        assert db.execute(query, [vectors]).fetchall() == without_index(db, query, vectors)
    with_nulls = db.execute(query, [[None, *vectors, None, *vectors]]).fetchall()
    assert [row[0] for row in with_nulls] == np.repeat(np.arange(1, 2 * count + 3), 10).tolist()


def test_wrong_width_fails_only_if_its_row_is_reached(db):
    vectors = [*map(literal, QUERIES[:5]), "[1,2]"]
    outer = "unnest(%s::vector[]) WITH ORDINALITY AS q (v, id)"
    for run in (db.execute, lambda query, values: without_index(db, query, *values)):
        with pytest.raises(psycopg.DataError, match="different vector dimensions 32 and 2"):
            run(lateral(outer), [vectors])
    assert len(db.execute(lateral(outer) + " LIMIT 50", [vectors]).fetchall()) == 50
    assert db.execute(lateral(outer, limit=0), [vectors]).fetchall() == []


def test_limit_that_varies_by_row(db, method):
    assert_agrees(db, method, lateral(FEW, limit="mod(q.id, 12)"))
    assert rows_read_ahead(db, lateral(limit="1 + mod(q.id, 12)")) < len(QUERIES) / 10


def test_outer_limit_reads_little_ahead(db):
    assert rows_read_ahead(db, lateral() + " LIMIT 30") <= 8


@pytest.mark.parametrize(
    "query",
    [
        lateral() + " WHERE random() + q.id < 50",
        lateral(FEW) + " FOR SHARE OF q",
        lateral(vector="q.v::text::vector") + " LIMIT 500",
    ],
)
def test_shapes_that_run_one_by_one(db, query):
    plan = explain(db, query)
    assert "AnnLimit" in plan
    assert "AnnBatch" not in plan
    assert len(db.execute(query).fetchall()) >= 500


def test_toasted_queries_and_rescans(cluster, method):
    rows, queries = sample(2500, 600, query_count=40)
    with cluster.connect() as db, db.transaction(force_rollback=True):
        Items(db, method).create(rows).index()
        db.execute("CREATE TABLE queries (id integer, v vector)")
        copy_rows(db, queries, table="queries")
        inner = lateral("(SELECT * FROM queries WHERE mod(id, 2) = part) q")
        query = f"SELECT pairs.* FROM generate_series(0, 1) part, LATERAL ({inner} OFFSET 0) pairs"
        assert rows_read_ahead(db, query) == 39
        assert_agrees(db, method, query)
        passed_on = f"SELECT q.id, q.v, n.id FROM queries q, LATERAL ({nearest()}) n ORDER BY 1, 3"
        db.execute("SET LOCAL enable_indexscan = on; SET LOCAL ann.target_recall = 1")
        # A worker could take every row, and EXPLAIN has only the leader's count.
        db.execute("SET LOCAL max_parallel_workers_per_gather = 0")
        assert rows_read_ahead(db, passed_on) == 39
        assert db.execute(passed_on).fetchall() == without_index(db, passed_on)


@pytest.mark.parametrize("where", ["", "id <> q.id AND id > 9"])
def test_parallel_workers_share_the_queries(db, method, where):
    with db.transaction():
        db.execute("SET LOCAL max_parallel_workers_per_gather = 2")
        query = f"SELECT q.id, min(n.id) FROM items q, LATERAL ({nearest(where)}) n GROUP BY 1"
        plan = analyze(db, query)
        (gather,) = [node for node in nodes(plan) if "Workers Launched" in node]
        assert gather["Workers Launched"] == 2
        assert nodes(gather, "AnnBatch")
        shared = db.execute(query).fetchall()
    alone = db.execute(query).fetchall()
    assert len(shared) == len(ROWS)
    assert len(set(shared) & set(alone)) >= (1 if method in EXACT_METHODS else 0.97) * len(ROWS)


def test_temporary_table_stays_out_of_workers(db, method):
    with db.transaction(force_rollback=True):
        db.execute(f"""
            SET LOCAL max_parallel_workers_per_gather = 2;
            CREATE TEMPORARY TABLE items AS TABLE items;
            CREATE INDEX ON items USING {method} (v)""")
        plan = explain(db, f"SELECT count(*) FROM public.items q, LATERAL ({nearest()}) n")
    assert "AnnBatch" in plan
    assert "Gather" not in plan


def test_memory_stays_flat(db):
    """The sizes are read from within the statement, at its 3,000th and 24,000th search."""
    size = """(SELECT sum(total_bytes) + 0 * q.id FROM pg_backend_memory_contexts)"""
    outer = "(SELECT v, row_number() OVER () AS id FROM queries, generate_series(1, 20)) q"
    query = f"""SELECT {size} FROM {outer}, LATERAL ({nearest(limit=1)}) n
        WHERE q.id + 0 * n.id IN (3000, 24000)"""
    assert "AnnBatch" in explain(db, query)
    (early,), (late,) = db.execute(query)
    assert late - early < 1 << 20


def test_engine_killed_while_a_block_is_out(own_cluster, method):
    with own_cluster.connect() as db, own_cluster.connect() as other:
        Items(db, method).create(ROWS).index()
        query = lateral("(SELECT * FROM items WHERE id < 1500) q")
        db.execute("SET ann.target_recall = 1; SET max_parallel_workers_per_gather = 0")
        expected = db.execute(query).fetchall()
        with db.transaction():
            db.execute(f"DECLARE pairs CURSOR FOR {query}")
            found = []
            while rows := db.execute("FETCH 3000 FROM pairs").fetchall():
                found += rows
                kill_engine(other)
    assert found == expected


def test_value_from_a_query_further_out_keeps_the_search_out_of_workers(db):
    search = nearest("mod(id, 2)::text = side", limit=1)
    query = f"""
        SELECT (SELECT sum(mod(n.id, 2)) FROM items q, LATERAL ({search}) n WHERE q.id < 2000)
        FROM (VALUES ('0'), ('1')) AS sides (side)"""
    with db.transaction():
        db.execute("SET LOCAL max_parallel_workers_per_gather = 2")
        assert db.execute(query).fetchall() == [(0,), (2000,)]


def test_vector_that_a_condition_guards_is_not_computed(db):
    outer = "(SELECT id, CASE WHEN id <> 5 THEN v::text ELSE '' END AS t FROM queries OFFSET 0) q"
    query = lateral(outer, where="q.t <> ''", vector="q.t::vector", limit=1)
    assert len(db.execute(query).fetchall()) == len(QUERIES) - 1
