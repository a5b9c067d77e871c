"""Inserts, updates, deletes and VACUUM, and the maintenance that follows them."""

import os
import time

import numpy as np
import pytest

from harness import truth
from harness.cluster import scalar, wait_until
from harness.maintenance import wait_for_maintenance
from harness.vectors import copy_rows, literal
from live import (
    ANY_METHOD,
    assert_sound,
    churner,
    compare,
    create_both,
    create_index,
    create_table,
    make_data,
    running,
    searcher,
    state,
    vacuumer,
)

DATA = make_data(12_000)
SECONDS = float(os.environ.get("ANN_CHURN_SECONDS", "4"))
NEAREST_ID = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
NEAREST_IDS = "SELECT id FROM items ORDER BY v <-> %s LIMIT 10"


def test_next_query_finds_a_committed_row(cluster, db, method):
    create_both(db, method, DATA)
    with cluster.connect(db.info.dbname) as writer:
        for number, query in enumerate(DATA.queries[:30], start=100_000):
            with writer.transaction():
                writer.execute("INSERT INTO items VALUES (%s, %s)", [number, literal(query)])
                assert scalar(writer, NEAREST_ID, literal(query)) == number
                assert scalar(db, NEAREST_ID, literal(query)) != number
            assert scalar(db, NEAREST_ID, literal(query)) == number


def test_reused_addresses_do_not_bring_back_old_entries(db, method):
    create_both(db, method, DATA)
    compare(db, DATA.queries[0])
    db.execute("DELETE FROM items WHERE id % 10 = 0")
    db.execute("VACUUM (INDEX_CLEANUP on) items")
    assert state(db).dead_rows == 1200
    pages = scalar(db, "SELECT pg_relation_size('items')")
    copy_rows(db, -DATA.rows[:1000], first_id=100_000)
    assert scalar(db, "SELECT pg_relation_size('items')") == pages
    for row in DATA.rows[:100:10]:
        compare(db, row, exact=True)
    assert_sound(db, DATA)


@pytest.mark.parametrize("indexed", [False, True], ids=["heap-only", "new entries"])
def test_update_of_another_column(db, method, indexed):
    create_table(db, DATA.rows, options="WITH (fillfactor = 40)")
    if indexed:
        db.execute("CREATE INDEX ON items (note)")
    create_index(db, method)
    db.execute("UPDATE items SET note = 1 WHERE id < 1000")
    assert state(db).log_rows == (1000 if indexed else 0)
    assert_sound(db, DATA)
    db.execute("SELECT ann_maintain('items_v')")
    assert_sound(db, DATA)


def test_merge_takes_the_indexed_version_of_an_old_update_chain(cluster, db):
    create_table(db, DATA.rows, options="WITH (fillfactor = 40)")
    with cluster.connect(db.info.dbname) as old:
        old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        db.execute("UPDATE items SET v = %s WHERE id = 5", [literal(DATA.queries[0])])
        create_index(db, ANY_METHOD)
        copy_rows(db, DATA.queries[1:], first_id=100_000)
        assert scalar(db, "SELECT ann_maintain('items_v')")
    db.execute("SET ann.target_recall = 1; SET enable_seqscan = off")
    assert scalar(db, NEAREST_ID, literal(DATA.queries[0])) == 5


def test_merge_keeps_rows_that_an_old_snapshot_sees(cluster, db, method):
    data = make_data(3000, width=600)
    create_both(db, method, data)
    with cluster.connect(db.info.dbname) as old:
        old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SET enable_seqscan = off; SELECT 1")
        db.execute("DELETE FROM items WHERE id < 2000")
        db.execute("VACUUM items")
        copy_rows(db, data.queries, first_id=100_000)
        assert scalar(db, "SELECT ann_maintain('items_v')")
        assert scalar(old, NEAREST_ID, literal(data.rows[7])) == 7
    assert_sound(db, data)


def test_index_created_empty_settles_like_a_fresh_build(db, method):
    data = make_data(200_000, width=32)
    create_table(db, data.rows[:0])
    create_index(db, method)
    recalls = []
    for first in range(0, len(data.rows), 10_000):
        copy_rows(db, data.rows[first : first + 10_000], first_id=first)
        recalls.append(compare(db, data.queries[first // 10_000]))
    assert np.mean(recalls) >= 0.85
    wait_for_maintenance(db)
    settled = state(db)
    db.execute("SET enable_seqscan = off")
    assert settled.segments <= 3
    assert settled.log_rows < 2048
    found = [[row[0] for row in db.execute(NEAREST_IDS, [literal(q)])] for q in data.queries]
    assert truth.recall(np.array(found), truth.nearest(data.rows, data.queries, "l2")) >= 0.94
    db.execute("REINDEX INDEX items_v")
    assert settled.bytes <= 1.5 * state(db).bytes


def test_space_comes_back_after_half_the_rows_go(db, method):
    data = make_data(60_000)
    create_both(db, method, data)
    before = state(db).bytes
    db.execute("DELETE FROM items WHERE id % 2 = 0")
    db.execute("VACUUM items")
    wait_until(lambda: state(db).dead_rows == 0, "the dead rows were merged away")
    wait_for_maintenance(db)
    after = state(db)
    assert (after.rows, after.dead_rows) == (30_000, 0)
    assert after.bytes < 0.75 * before
    assert_sound(db, data)


def test_vacuum_picks_up_a_truncation_that_a_reader_put_off(make_cluster):
    cluster = make_cluster({"ann.background_maintenance": "off"})
    with cluster.connect() as db, cluster.connect() as reader:
        create_both(db, ANY_METHOD, DATA)
        before = state(db).bytes
        db.execute("DELETE FROM items WHERE id % 2 = 0")
        db.execute("VACUUM items")
        with reader.transaction():
            reader.execute("SELECT ann_prewarm('items_v')")
            assert scalar(db, "SELECT ann_maintain('items_v')")
        assert state(db).bytes > before
    cluster.reload({"ann.background_maintenance": "on"})
    with cluster.connect() as db:
        db.execute("VACUUM items")
        wait_until(lambda: state(db).bytes < 0.75 * before, "the file shrank")
        assert_sound(db, DATA)


def test_writes_vacuum_and_searches_at_once(cluster, db, method):
    create_both(db, method, DATA)
    before = state(db).bytes
    loops = [churner(DATA, 0), churner(DATA, 500), vacuumer, searcher(DATA), searcher(DATA)]
    with running(cluster, *loops, database=db.info.dbname):
        time.sleep(SECONDS)
    db.execute("VACUUM items")
    wait_for_maintenance(db)
    assert scalar(db, "SELECT count(*) FROM items") == len(DATA.rows)
    assert state(db).bytes < 2 * before + (1 << 20)
    assert_sound(db, DATA)


def test_temporary_table_trains_itself(db, method):
    create_table(db, DATA.rows[:0], "TEMPORARY")
    create_index(db, method)
    copy_rows(db, DATA.rows)
    assert_sound(db, DATA)
    assert (state(db).segments, state(db).log_rows) == (1, 0)


def test_maintenance_gives_way_to_ddl(cluster, db):
    db.execute("""
        CREATE FUNCTION slow(v vector) RETURNS vector IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep(0.01) FROM pg_stat_activity
            WHERE pid = pg_backend_pid() AND backend_type = 'ann maintenance';
            RETURN v;
        END $$""")
    create_table(db, DATA.rows[:6000])
    db.execute(f"CREATE INDEX items_v ON items USING {ANY_METHOD} ((slow(v)::vector(32)))")
    copy_rows(db, DATA.rows[6000:], first_id=6000)
    busy = """SELECT count(*) FROM pg_stat_activity
        WHERE query = 'maintaining index items_v' AND wait_event = 'PgSleep'"""
    wait_until(lambda: scalar(db, busy), "maintenance began")
    db.execute("SET lock_timeout = '20s'")
    db.execute("ALTER TABLE items ADD COLUMN extra integer")
    assert state(db).log_rows == 6000
    db.execute("SELECT ann_verify('items_v')")
