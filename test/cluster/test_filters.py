"""How filters and thresholds are served, which plan wins, and how little of the heap is read."""

import numpy as np
import pytest

from harness.cluster import scalar
from harness.plans import analyze, explain, nodes
from harness.vectors import copy_rows, literal
from items import EXACT_METHODS, INDEX, NORMAL_RECALL, Items, sample

ROW_COUNT = 60_000
ROWS, QUERIES = sample(ROW_COUNT)
# Ids follow a direction in space, so a range of them is a region that few queries are in.
ROWS = ROWS[np.argsort(ROWS[:, 0])]
VECTOR = f"'{literal(QUERIES[0])}'"
FAR = f"'{literal(ROWS[-1])}'"


@pytest.fixture(scope="module")
def items(module_db, method):
    items = Items(module_db, method).create(ROWS).index()
    module_db.execute("CREATE INDEX spread ON items (mod(id * 7919, 10000)); ANALYZE items")
    return items


def search_of(db, query):
    """The node that reports on the scan."""
    (node,) = [node for node in nodes(analyze(db, query)) if "Rounds" in node]
    return node


@pytest.mark.parametrize("share", [0.005, 0.02, 0.1, 0.5])
@pytest.mark.parametrize(
    "where",
    ["id < {rows}", "id + 0 < {rows}", "mod(id * 7919, 10000) < {parts}"],
    ids=["region", "region with no index", "spread"],
)
def test_recall_at_each_selectivity(items, where, share):
    where = where.format(rows=int(share * ROW_COUNT), parts=int(share * 10000))
    assert items.recall(QUERIES[:40], where=where) >= NORMAL_RECALL


@pytest.mark.parametrize("limit", [1, 10, 100, 1000])
@pytest.mark.parametrize("target", [0.9, 0.99])
def test_target_recall_holds_for_each_limit(items, target, limit):
    items.db.execute(f"SET ann.target_recall = {target}")
    try:
        queries = QUERIES[: min(200, 10_000 // limit)]
        found = items.search(queries, limit=f"LIMIT {limit}")
    finally:
        items.db.execute("RESET ann.target_recall")
    true = [np.argpartition(((ROWS - query) ** 2).sum(1), limit)[:limit] for query in queries]
    recalls = [len(set(ids) & set(best)) / limit for ids, best in zip(found, true, strict=True)]
    assert np.mean(recalls) + 2 * np.std(recalls) / len(recalls) ** 0.5 >= target


def test_selective_filter_is_a_mask_from_the_start(items):
    search = search_of(
        items.db, f"SELECT id FROM items WHERE id < 1000 ORDER BY v <-> {FAR} LIMIT 10"
    )
    assert search["Mask Rows"] == 1000
    assert search["Masked Rounds"] == search["Rounds"] > 0


def test_loose_filter_needs_no_mask(items):
    query = f"SELECT id FROM items WHERE id > 30000 ORDER BY v <-> {FAR} LIMIT 10"
    search = search_of(items.db, query)
    assert "Mask Rows" not in search
    assert search["Rounds"] == 1


@pytest.mark.parametrize("column", ["id", "id + 0"])
def test_loose_filter_that_excludes_the_neighbourhood_becomes_a_mask(items, column):
    query = f"SELECT id FROM items WHERE {column} < 20000 ORDER BY v <-> {FAR} LIMIT 10"
    search = search_of(items.db, query)
    assert search["Mask Rows"] == 20000
    assert search["Masked Rounds"] < search["Rounds"]
    assert search["Candidates"] < ROW_COUNT / 5


def test_filter_with_far_fewer_rows_than_estimated_is_sorted(items):
    query = f"SELECT id FROM items WHERE id + 0 < 20 ORDER BY v <-> {FAR} LIMIT 10"
    search = search_of(items.db, query)
    assert (search["Mask Rows"], search["Masked Rounds"], search["Heap Refinements"]) == (20, 0, 20)


@pytest.mark.parametrize(
    "where",
    [
        "id = ANY (array(SELECT generate_series(0, 3000, 2) / 4 * 4))",
        "(id, 0) < (600, 1)",
        "id < 300 OR id BETWEEN 200 AND 700",
    ],
)
def test_masks_from_any_btree_condition(items, where):
    query = f"SELECT id FROM items WHERE {where} ORDER BY v <-> {FAR} LIMIT 10"
    with items.through_index(query):
        mask_rows = search_of(items.db, query)["Mask Rows"]
    assert mask_rows == scalar(items.db, f"SELECT count(*) FROM items WHERE {where}")
    assert items.recall(QUERIES[:20], where=where) >= NORMAL_RECALL


@pytest.mark.parametrize(("row_count", "uses_index"), [(300, False), (3000, True)])
def test_small_table_is_sorted(db, method, row_count, uses_index):
    items = Items(db, method).create(ROWS[:row_count]).index()
    assert (INDEX in explain(db, items.query(), literal(QUERIES[0]))) == uses_index


def test_lossy_bitmap(items):
    with items.db.transaction(force_rollback=True):
        items.db.execute("DROP INDEX spread; ALTER TABLE items DROP CONSTRAINT items_pkey")
        items.db.execute("CREATE INDEX ON items USING brin (id) WITH (pages_per_range = 4)")
        query = f"SELECT id FROM items WHERE id < 3000 ORDER BY v <-> {FAR} LIMIT 10"
        assert 0 < search_of(items.db, query)["Mask Rows"] < 100
        assert items.recall(QUERIES[:20], where="id < 3000") >= NORMAL_RECALL


def test_partial_index_returns_only_its_rows(db, method):
    items = Items(db, method).create(ROWS[:20_000])
    db.execute(f"CREATE INDEX {INDEX} ON items USING {method} (v) WHERE mod(id, 2) = 0")
    db.execute("ANALYZE items")
    for where in ("id + 0 < 30", "id < 600"):
        assert items.recall(QUERIES[:10], where=f"mod(id, 2) = 0 AND {where}") >= NORMAL_RECALL


def test_hundred_rows_from_a_btree_are_sorted(items):
    query = f"SELECT id FROM items WHERE id < 100 ORDER BY v <-> {VECTOR} LIMIT 10"
    assert INDEX not in explain(items.db, query)


@pytest.mark.parametrize(
    "shape",
    [
        "WHERE {d} < {t} ORDER BY {d} LIMIT 20",
        "WHERE 1 - ({d}) > 1 - {t} ORDER BY 1 - ({d}) DESC LIMIT 20",
        "WHERE 1 + ({d}) < 1 + {t} ORDER BY 1 + ({d}) LIMIT 20",
        "WHERE {d} < {t} ORDER BY {d}",
        "WHERE {t} > {d}",
        "WHERE {d} < {t} LIMIT 20",
        "WHERE l2_distance(v, {vector}) < {t} ORDER BY l2_distance({vector}, v) LIMIT 20",
        "WHERE v <-> (SELECT {vector}::vector) < {t} ORDER BY v <-> (SELECT {vector}::vector)",
    ],
)
def test_threshold_stops_the_scan(items, shape):
    distances = np.linalg.norm(ROWS - QUERIES[0], axis=1)
    threshold = np.sort(distances)[8:10].mean()
    query = "SELECT id FROM items " + shape.format(d=f"v <-> {VECTOR}", vector=VECTOR, t=threshold)
    assert [row[0] for row in items.db.execute(query)] == np.argsort(distances)[:9].tolist()
    search = search_of(items.db, query)
    assert search["Exact Rounds"] <= 1 + search.get("Exact Reruns", 0)
    assert search["Heap Refinements"] < 150


def test_threshold_with_the_vector_bound_twice(items):
    db = items.db
    query = "SELECT id, v <-> $1 FROM items WHERE v <-> $2 < $3 ORDER BY v <-> $4 LIMIT 5"
    with db.transaction(force_rollback=True):
        db.execute(f"PREPARE twice (vector, vector, float8, vector) AS {query}")
        db.execute("SET LOCAL plan_cache_mode = force_generic_plan")
        assert search_of(db, f"EXECUTE twice({VECTOR}, {VECTOR}, 0.01, {VECTOR})")["Rounds"] <= 2
        guarded = "SELECT CASE WHEN $2 <> '' THEN v <-> $2::vector END FROM items"
        db.execute(f"PREPARE guarded (vector, text) AS {guarded} ORDER BY v <-> $1 LIMIT 1")
        assert scalar(db, f"EXECUTE guarded({VECTOR}, '')") is None
        # With other vectors, the bound is a filter like any other.
        found = db.execute(f"EXECUTE twice({FAR}, {FAR}, 0.01, {VECTOR})").fetchall()
    assert found == [(ROW_COUNT - 1, 0)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT EXISTS (SELECT FROM items WHERE {})",
        "SELECT id FROM items WHERE {} ORDER BY id LIMIT 10",
        "SELECT max(id) FROM items WHERE {}",
    ],
)
def test_check_for_duplicates_uses_the_index(items, query):
    assert "AnnSearch" in explain(items.db, query.format(f"v <-> {VECTOR} < 0.01"))


def test_window_over_a_threshold_sees_every_row(items):
    with items.db.transaction():
        items.db.execute("SET LOCAL ann.target_recall = 0.5")
        for vector in QUERIES[:10]:
            distances = np.sort(np.linalg.norm(ROWS - vector, axis=1))
            d = f"v <-> '{literal(vector)}'"
            query = f"""SELECT cume_dist() OVER (ORDER BY {d}) FROM items
                WHERE {d} < {distances[39:41].mean()} ORDER BY {d} LIMIT 1"""
            assert "AnnLimit" in explain(items.db, query)
            assert scalar(items.db, query) == 1 / 40


def test_scans_are_counted(items):
    def count_scans():
        items.db.execute("SELECT pg_stat_force_next_flush()")
        query = "SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = %s"
        return scalar(items.db, query, INDEX)

    before = count_scans()
    items.search(QUERIES[:3])
    assert count_scans() == before + 3


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM items ORDER BY {d} LIMIT 10",
        "SELECT id, {d}, 1 - ({d}) FROM items WHERE {d} < 9 ORDER BY {d} LIMIT 10",
        "SELECT id, l2_distance(v, {vector}) FROM items ORDER BY {d} LIMIT 10",
        "SELECT id FROM items ORDER BY 1 - ({d}) DESC LIMIT 10",
        "SELECT id FROM items ORDER BY {d} LIMIT 10 FOR UPDATE",
        "SELECT id, {d} FROM items JOIN sides ON mod(id, 2) = side ORDER BY 2 LIMIT 10",
    ],
)
def test_only_refinement_computes_distances(items, query):
    db, query = items.db, query.format(d=f"v <-> {VECTOR}", vector=VECTOR)
    with db.transaction(force_rollback=True):
        db.execute("""
            CREATE TABLE sides AS SELECT generate_series(0, 1) AS side;
            ANALYZE sides;
            CREATE SEQUENCE calls MINVALUE 0;
            CREATE FUNCTION real_distance(vector, vector) RETURNS float8
                AS '$libdir/vector', 'l2_distance' LANGUAGE C STRICT;
            CREATE OR REPLACE FUNCTION l2_distance(vector, vector) RETURNS float8
                LANGUAGE plpgsql IMMUTABLE STRICT
                AS 'BEGIN RETURN real_distance($1, $2) + 0 * nextval(''calls''); END'""")
        refinements = search_of(db, query)["Heap Refinements"]
        assert scalar(db, "SELECT nextval('calls')") == refinements < 40
    if items.method in EXACT_METHODS and "SELECT id FROM" in query:
        assert refinements < 10


def test_planner_picks_the_index_on_toasted_rows(db, method):
    """The heap is a hundredth of the table, so a sequential scan looks cheap."""
    db.execute("CREATE TABLE items (id integer PRIMARY KEY, v vector(1536))")
    db.execute(f"CREATE INDEX {INDEX} ON items USING {method} (v)")
    copy_rows(db, sample(500, 1536)[0])
    db.execute("ANALYZE items (id)")
    query = "SELECT id FROM items {} ORDER BY v <-> (SELECT v FROM items WHERE id = 1) LIMIT 10"
    assert INDEX in explain(db, query.format(""))
    assert INDEX not in explain(db, query.format("WHERE id < 100"))
    db.execute("UPDATE pg_class SET reltuples = 70000 WHERE relname = 'items'")
    assert INDEX in explain(db, query.format(""))
