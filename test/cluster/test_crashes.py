"""No crash loses a committed row or leaks a page, wherever in an operation it comes."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness.cluster import scalar, wait_until
from harness.vectors import copy_rows
from live import (
    ANY_METHOD,
    assert_no_leak,
    assert_sound,
    compare,
    create_both,
    create_index,
    create_table,
    make_data,
    recovering,
)

DATA = make_data(6000, width=128)
INSERT = "INSERT INTO items SELECT id + 10000, v FROM items WHERE id < 3000"
DELETE = "DELETE FROM items WHERE id % 2 = 0"
VACUUM = "VACUUM (INDEX_CLEANUP on) items"
MAINTAIN = "SELECT ann_maintain('items_v')"

# What prepares for each operation, and the operation.
OPERATIONS = {
    "build": ([], "REINDEX INDEX items_v"),
    "insert": ([], INSERT),
    "seal": (["TRUNCATE items", "INSERT INTO items TABLE spare"], MAINTAIN),
    "merge": ([INSERT, DELETE, VACUUM], MAINTAIN),
    "vacuum": ([INSERT, DELETE], VACUUM),
}


def wal_position(db):
    return int(scalar(db, "SELECT pg_current_wal_insert_lsn() - '0/0'"))


def prepare(db, steps):
    db.execute("DROP TABLE IF EXISTS items, spare")
    create_both(db, ANY_METHOD, DATA)
    db.execute("CREATE TABLE spare AS TABLE items")
    for step in steps:
        db.execute(step)


def kill_after(cluster, statement, wal_bytes):
    with cluster.connect() as db, cluster.connect() as victim, ThreadPoolExecutor() as pool:
        pid, goal = victim.info.backend_pid, wal_position(db) + wal_bytes
        work = pool.submit(victim.execute, statement)
        while wal_position(db) < goal and not work.done():
            pass
        with recovering(cluster):
            os.kill(pid, signal.SIGKILL)
        assert isinstance(work.exception(), psycopg.OperationalError | None)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_kill_in_an_operation(make_cluster, operation):
    steps, statement = OPERATIONS[operation]
    # With so little room, WAL reaches the disk as it is made, and recovery ends near the kill.
    cluster = make_cluster({"wal_buffers": "32kB", "ann.background_maintenance": "off"})
    with cluster.connect() as db:
        prepare(db, steps)
        start = wal_position(db)
        db.execute(statement)
        wal_bytes = wal_position(db) - start
    for share in (0.1, 0.5, 0.9):
        with cluster.connect() as db:
            prepare(db, steps)
        kill_after(cluster, statement, share * wal_bytes)
        with cluster.connect() as db:
            db.execute("SELECT ann_verify('items_v')")
            compare(db, DATA.queries[0], exact=True)
            assert_no_leak(db)


def index_records(cluster, start, end):
    listing = cluster.run("pg_waldump", "--rmgr=Generic", "--start", start, "--end", end)
    return re.findall(r"lsn: (\w+/\w+)", listing)


def test_index_is_sound_after_every_wal_record(make_cluster):
    # Each entry takes two records, and its pages do not start where it does.
    data = make_data(5, width=7000)
    now = "SELECT pg_logical_emit_message(true, '', '')::text"
    primary = make_cluster({"shared_buffers": "16MB", "ann.background_maintenance": "off"})
    with primary.connect() as db:
        create_table(db, data.rows[:2])
        create_index(db, ANY_METHOD)
        with primary.standby({"ann.device": "cpu", "recovery_target_action": "pause"}) as replay:
            replay.stop()
            start = scalar(db, now)
            copy_rows(db, data.rows[2:], first_id=2)
            for statement in (DELETE, VACUUM, MAINTAIN):
                db.execute(statement)
            records = index_records(primary, start, scalar(db, now))
            assert len(records) > 15
            for position in records:
                replay.stop("immediate")
                replay.configure({"recovery_target_lsn": position})
                replay.start()
                check_when_paused(replay, data)
    with primary.connect() as db:
        assert_sound(db, data)


def check_when_paused(replay, data):
    with replay.connect() as db:
        paused = "SELECT pg_get_wal_replay_pause_state() = 'paused'"
        wait_until(lambda: scalar(db, paused), "replay paused")
        db.execute("SET lock_timeout = '100ms'")
        db.execute("SELECT ann_verify('items_v')")
        compare(db, data.queries[0], exact=True)
