"""Order and count hold whatever surrounds the ORDER BY."""

import numpy as np
import pytest

from harness.cluster import scalar
from harness.plans import explain
from harness.vectors import literal
from items import INDEX, NORMAL_RECALL, Items, sample

ROW_COUNT = 60_000
ROWS, QUERIES = sample(ROW_COUNT)
FEW = QUERIES[:5]


@pytest.fixture(scope="module")
def items(module_db, method):
    """Shared, so tests leave it unchanged."""
    return Items(module_db, method).create(ROWS).index()


@pytest.mark.parametrize("passing", [2, 20, 1000])
def test_filter_that_passes_one_row_in(items, passing):
    where = f"mod(id, {passing}) = 1"
    assert items.recall(QUERIES[:100], where=where) >= NORMAL_RECALL


@pytest.mark.parametrize("passing", [0, 3, 10])
def test_filter_that_passes_few_rows(items, passing):
    where = f"id + 0 < {passing}"
    assert items.recall(FEW, where=where) == 1
    assert [len(ids) for ids in items.search(FEW, where=where)] == [passing] * len(FEW)


def test_filter_that_passes_only_far_rows(items):
    recalls = [
        items.recall([query], where=f"v <-> '{literal(query)}' > 1.6") for query in QUERIES[:20]
    ]
    assert np.mean(recalls) >= NORMAL_RECALL


@pytest.mark.parametrize("limit", [1, 100, 1024, 1025, 50_000])
def test_limits(items, limit):
    queries = QUERIES[: max(1, 1000 // limit)]
    assert items.recall(queries, limit=f"LIMIT {limit}") >= NORMAL_RECALL


@pytest.mark.parametrize("limit", ["", "LIMIT ALL", "LIMIT NULL", "OFFSET 100", "LIMIT 70000"])
def test_no_limit_is_exact(items, limit):
    (found,) = items.search(FEW[:1], limit=limit)
    (expected,) = items.oracle(FEW[:1], limit=limit)
    assert items.judge(FEW[0], found, expected) == 1
    assert sorted(found) == sorted(expected)


def test_pages_by_offset(items):
    queries = QUERIES[:50]
    pages = [items.search(queries, limit=f"LIMIT 10 OFFSET {start}") for start in range(0, 60, 10)]
    expected = items.oracle(queries, limit="LIMIT 60")
    joined = np.concatenate(pages, axis=1).tolist()
    recalls = [items.judge(*answer) for answer in zip(queries, joined, expected, strict=True)]
    assert np.mean(recalls) >= NORMAL_RECALL


@pytest.mark.parametrize("limit", ["", "LIMIT 3000"])
def test_cursor(items, limit):
    query, vector, found = items.query(limit=limit), literal(FEW[0]), []
    with items.through_index(f"DECLARE near CURSOR FOR {query}", vector), items.db.transaction():
        items.db.execute(f"DECLARE near CURSOR FOR {query}", [vector])
        while batch := items.db.execute("FETCH 700 FROM near").fetchall():
            found += [row_id for (row_id,) in batch]
    assert items.judge(FEW[0], found, *items.oracle(FEW[:1], limit=limit)) >= NORMAL_RECALL


def test_threshold_with_fewer_rows_in_range_than_the_limit(items):
    for vector in FEW:
        distances = np.sort(np.linalg.norm(ROWS - vector, axis=1))
        where = f"v <-> '{literal(vector)}' < {distances[8:10].mean()}"
        assert len(items.search([vector], where=where, limit="LIMIT 20")[0]) == 9
        assert items.recall([vector], where=where, limit="LIMIT 20") == 1


def test_prepared_statement_with_a_bound_limit(items):
    db = items.db
    db.execute("PREPARE near (vector, int) AS SELECT id FROM items ORDER BY v <-> $1 LIMIT $2")
    for vector, limit in zip(QUERIES, [10] * 6 + [1, 500, 2000, 0], strict=False):
        statement = f"EXECUTE near('{literal(vector)}', {limit})"
        assert INDEX in explain(db, statement)
        found = [row_id for (row_id,) in db.execute(statement)]
        items.judge(vector, found, *items.oracle([vector], limit=f"LIMIT {limit}"))
    generic = "SELECT generic_plans FROM pg_prepared_statements WHERE name = 'near'"
    assert scalar(db, generic) > 0


def test_lateral_join(items):
    query = """
        SELECT array(SELECT id FROM items ORDER BY v <-> probe.v LIMIT 10)
        FROM items AS probe WHERE probe.id < 100 ORDER BY probe.id"""
    with items.through_index(query):
        found = [ids for (ids,) in items.db.execute(query)]
    answers = zip(ROWS[:100], found, items.oracle(ROWS[:100]), strict=True)
    assert np.mean([items.judge(*answer) for answer in answers]) >= NORMAL_RECALL


def test_descending_order_does_without_the_index(items):
    query = f"SELECT id FROM items ORDER BY v <-> '{literal(FEW[0])}' DESC LIMIT 5"
    assert INDEX not in explain(items.db, query)
    farthest = np.argsort(-np.linalg.norm(ROWS - FEW[0], axis=1))[:5]
    assert [row_id for (row_id,) in items.db.execute(query)] == farthest.tolist()


def test_count_with_sequential_scans_off(db, method):
    Items(db, method, "cosine").create(ROWS[:5000]).insert(0 * ROWS[:7]).insert_nulls(3).index()
    db.execute("ALTER TABLE items DROP CONSTRAINT items_pkey")
    db.execute("DELETE FROM items WHERE id < 10")
    db.execute("SET enable_seqscan = off")
    assert scalar(db, "SELECT count(*) FROM items") == 5000


def test_fetch_with_ties(db, method):
    items = Items(db, method).create(np.tile(ROWS[:2000], (4, 1))).index()
    limit = "FETCH FIRST 10 ROWS WITH TIES"
    assert items.recall(QUERIES, limit=limit) >= NORMAL_RECALL
    assert {len(ids) for ids in items.search(QUERIES, limit=limit)} == {12}


def test_row_security(db, method):
    items = Items(db, method).create(ROWS[:20_000]).index()
    reader = f"reader_of_{db.info.dbname}"
    db.execute(f"""
        CREATE ROLE {reader};
        GRANT SELECT ON items TO {reader};
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY few ON items USING (mod(id, 400) = 0);
        SET ROLE {reader}""")
    assert scalar(db, "SELECT count(*) FROM items") == 50
    assert items.recall(QUERIES[:100]) >= NORMAL_RECALL


def test_nearest_rows_deleted(db, method):
    items = Items(db, method).create(ROWS[:20_000]).index()
    recalls = []
    for vector in QUERIES[:10]:
        (nearest,) = items.oracle([vector], limit="LIMIT 1000")
        db.execute("DELETE FROM items WHERE id = ANY (%s)", [nearest])
        recalls.append(items.recall([vector]))
    assert np.mean(recalls) >= NORMAL_RECALL
