"""Vectors that are read out of TOAST without a scan of its index, and when that falls back."""

import pytest

from harness.cluster import scalar
from items import NORMAL_RECALL, Items, sample

ROWS, QUERIES = sample(2500, 600, query_count=20)
# The sum takes the query out of TOAST. The LIMIT makes the distances the scan's own, and the
# volatile condition lets a cursor's rows come one by one.
DISTANCES = """
    SELECT id, v <-> (SELECT v + v FROM items WHERE id = 0) FROM items
    WHERE random() < 2 ORDER BY 2 LIMIT 10000"""
TOAST_SCANS = """
    SELECT pg_stat_get_xact_numscans(indexrelid) FROM pg_index, pg_class
    WHERE indrelid = reltoastrelid AND pg_class.oid = 'items'::regclass"""


def assert_reads_every_vector(items):
    """Returns how many scans of the TOAST table's index that took."""
    with items.without_index(DISTANCES):
        expected = items.db.execute(DISTANCES).fetchall()
    with items.through_index(DISTANCES), items.db.transaction():
        before = scalar(items.db, TOAST_SCANS)
        found = items.db.execute(DISTANCES).fetchall()
        scans = scalar(items.db, TOAST_SCANS) - before
    assert [distance for _, distance in found] == [distance for _, distance in expected]
    assert dict(found) == dict(expected)
    return scans


@pytest.mark.parametrize(("count", "width"), [(2500, 600), (600, 2000), (100, 16000)])
def test_most_vectors_need_no_scan(db, count, width):
    items = Items(db, "gpu_flat").create(sample(count, width, 1)[0]).index()
    assert assert_reads_every_vector(items) < count / 5


def test_ids_that_are_spread_unevenly(db):
    items = Items(db, "gpu_flat").create(ROWS).index()
    db.execute("DELETE FROM items WHERE mod(id, 170) > 20 AND mod(id, 7) > 0")
    db.execute("VACUUM items")
    assert assert_reads_every_vector(items) < 50


def test_root_that_splits_after_it_was_cached(cluster, db):
    items = Items(db, "gpu_flat").create(ROWS[:50]).index()
    assert_reads_every_vector(items)
    with cluster.connect(db.info.dbname) as other:
        writer = Items(other, "gpu_flat")
        writer.row_count = 50
        writer.insert(ROWS[50:])
    assert assert_reads_every_vector(items) < len(ROWS) / 5


def assert_cursor_outlasts(cluster, items, *statements):
    """Another session runs the statements once the cursor has given two rows."""
    db = items.db
    with items.through_index(DISTANCES), cluster.connect(db.info.dbname) as other:
        expected = db.execute(DISTANCES).fetchall()
        with db.transaction():
            db.execute(f"DECLARE rest CURSOR FOR {DISTANCES}")
            found = db.execute("FETCH 2 FROM rest").fetchall()
            for statement in statements:
                other.execute(statement)
            found += db.execute("FETCH ALL FROM rest").fetchall()
    assert found == expected


def test_entries_that_move_after_they_were_found(cluster, db):
    """The cursor has found its next rows' entries when VACUUM shifts them within their pages."""
    items = Items(db, "gpu_flat").create(ROWS).index()
    db.execute("DELETE FROM items WHERE mod(id, 2) = 1")
    assert_cursor_outlasts(cluster, items, "VACUUM (INDEX_CLEANUP on, TRUNCATE off) items")


def test_values_that_change_after_their_pages_were_all_visible(cluster, db):
    items = Items(db, "gpu_flat").create(ROWS).index()
    db.execute("VACUUM items")
    assert_cursor_outlasts(
        cluster, items, "UPDATE items SET v = v + v WHERE id > 0", "VACUUM (TRUNCATE off) items"
    )
    assert_reads_every_vector(items)


def test_rows_of_every_form(db, method):
    items = Items(db, method).create(ROWS[:2200])
    db.execute("ALTER TABLE items ALTER v SET STORAGE plain")
    items.insert(ROWS[2200:2400])
    db.execute("ALTER TABLE items ALTER v SET STORAGE extended, ADD note integer")
    sparse = ROWS[2400:].copy()
    sparse[:, 200:] = 0
    items.insert(sparse).insert_nulls(5).index()
    for statement in (
        "DELETE FROM items WHERE mod(id, 5) = 1",
        "VACUUM items",
        "UPDATE items SET note = 1 WHERE mod(id, 5) = 2",
        "VACUUM items",
        "UPDATE items SET v = v + v WHERE mod(id, 50) = 3",
    ):
        db.execute(statement)
        assert items.recall(QUERIES) >= NORMAL_RECALL
    assert_reads_every_vector(items)


def test_temporary_table(db):
    Items(db, "gpu_flat").create(ROWS[:300])
    db.execute("CREATE TEMPORARY TABLE items AS TABLE items")
    assert_reads_every_vector(Items(db, "gpu_flat").index())


def test_pages_that_keep_leaving_shared_buffers(own_cluster):
    own_cluster.restart({"shared_buffers": "512kB"})
    with own_cluster.connect() as db:
        assert_reads_every_vector(Items(db, "gpu_flat").create(ROWS).index())
