"""The commands that build, rebuild and copy indexes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness.cluster import scalar, wait_until
from harness.plans import explain
from harness.vectors import copy_rows, literal
from live import (
    ANY_METHOD,
    assert_sound,
    churner,
    compare,
    create_both,
    create_gate,
    create_index,
    create_table,
    kill_engine,
    make_data,
    open_gate,
    running,
    state,
    wait_at_gate,
)

DATA = make_data(6000)
WIDE = make_data(3000, width=768)
LONG = make_data(20_000)

REWRITES = [
    "REINDEX INDEX items_v",
    "TRUNCATE items",
    "CLUSTER items USING items_id",
    "ALTER TABLE items SET UNLOGGED",
    "ALTER TABLE items ALTER note TYPE bigint",
]
OUTSIDE_TRANSACTIONS = [
    "VACUUM FULL items",
    "REINDEX INDEX CONCURRENTLY items_v",
    "VACUUM (PARALLEL 2, INDEX_CLEANUP on) items",
]


def make_used_table(db, method):
    create_both(db, method, DATA)
    db.execute("CREATE INDEX items_id ON items (id); SET min_parallel_index_scan_size = 0")
    db.execute("DELETE FROM items WHERE id % 7 = 0")
    copy_rows(db, DATA.queries[100:], first_id=100_000)
    compare(db, DATA.queries[0])


@pytest.mark.parametrize("command", REWRITES + OUTSIDE_TRANSACTIONS)
def test_command(db, method, command):
    make_used_table(db, method)
    db.execute(command)
    copy_rows(db, DATA.queries[:100], first_id=200_000)
    assert_sound(db, DATA)


@pytest.mark.parametrize(
    "command", [*REWRITES, "DROP INDEX items_v", "SELECT ann_maintain('items_v')"]
)
def test_rollback(db, command):
    make_used_table(db, ANY_METHOD)
    with db.transaction(force_rollback=True):
        db.execute(command)
        copy_rows(db, DATA.queries[:100], first_id=200_000)
        nearest = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
        assert scalar(db, nearest, literal(DATA.queries[0])) == 200_000
    assert_sound(db, DATA)


def test_savepoints_and_prepared_transactions(make_cluster):
    cluster = make_cluster({"max_prepared_transactions": 2})
    nearest = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
    with cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        db.execute("BEGIN; SAVEPOINT first")
        copy_rows(db, DATA.queries[:1], first_id=100_000)
        db.execute("ROLLBACK TO first")
        copy_rows(db, DATA.queries[1:2], first_id=100_001)
        db.execute("PREPARE TRANSACTION 'pending'")
        assert scalar(db, nearest, literal(DATA.queries[1])) != 100_001
    cluster.crash()
    with cluster.connect() as db:
        db.execute("SELECT ann_maintain('items_v')")
        db.execute("COMMIT PREPARED 'pending'")
        assert scalar(db, nearest, literal(DATA.queries[0])) != 100_000
        db.execute("SET ann.target_recall = 1")
        assert scalar(db, nearest, literal(DATA.queries[1])) == 100_001


def test_concurrent_build_under_writes(cluster, db, method):
    create_table(db, DATA.rows)
    with running(cluster, churner(DATA, 0), churner(DATA, 500), database=db.info.dbname):
        db.execute(f"CREATE INDEX CONCURRENTLY items_v ON items USING {method} (v)")
        db.execute("REINDEX INDEX CONCURRENTLY items_v")
    assert_sound(db, DATA)


@pytest.mark.parametrize(
    "command",
    [
        f"CREATE INDEX CONCURRENTLY other ON items USING {ANY_METHOD} (v) WHERE gate(id)",
        "REINDEX TABLE CONCURRENTLY items",
        "VACUUM FULL items",
    ],
)
def test_cancelled_command_leaves_the_table_usable(cluster, db, command):
    make_used_table(db, ANY_METHOD)
    create_gate(db, 3000)
    db.execute(f"CREATE INDEX gated ON items USING {ANY_METHOD} (v) WHERE gate(id)")
    with cluster.connect(db.info.dbname) as other, ThreadPoolExecutor() as pool:
        work = pool.submit(other.execute, command)
        wait_at_gate(db)
        other.cancel()
        assert isinstance(work.exception(), psycopg.errors.QueryCanceled)
    copy_rows(db, DATA.queries[:100], first_id=200_000)
    db.execute("VACUUM items")
    assert_sound(db, DATA)


def test_200_partitions(db):
    db.execute("CREATE TABLE items (id integer, v vector(32)) PARTITION BY HASH (id)")
    for i in range(200):
        db.execute(
            f"CREATE TABLE part_{i} PARTITION OF items FOR VALUES WITH (MODULUS 200, REMAINDER {i})"
        )
    copy_rows(db, DATA.rows)
    create_index(db, ANY_METHOD)
    db.execute("SET enable_seqscan = off")
    plan = explain(db, "SELECT id FROM items ORDER BY v <-> %s LIMIT 5", literal(DATA.rows[0]))
    assert plan.count("Index Scan") == 200
    compare(db, DATA.queries[0], exact=True)
    sizes = "SELECT max(pg_relation_size(index)), max(resident_bytes) FROM ann_indexes"
    assert max(db.execute(sizes).fetchone()) <= 32 << 10


def test_database_from_a_template_is_independent(own_cluster):
    own_cluster.execute("CREATE DATABASE original")
    with own_cluster.connect("original") as db:
        create_both(db, ANY_METHOD, DATA)
        copy_rows(db, -DATA.rows, first_id=100_000)
    own_cluster.execute("CREATE DATABASE copy TEMPLATE original")
    with own_cluster.connect("original") as original, own_cluster.connect("copy") as copy:
        copy_rows(original, DATA.queries[:50], first_id=200_000)
        copy_rows(copy, DATA.queries[50:100], first_id=200_000)
        assert_sound(original, DATA)
        assert_sound(copy, DATA)


def test_dump_and_restore(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
    own_cluster.execute("CREATE DATABASE restored TEMPLATE template0")
    own_cluster.run("pg_dump", "--format=custom", "--file=dump", "postgres")
    own_cluster.run("pg_restore", "--exit-on-error", "--dbname=restored", "dump")
    with own_cluster.connect("restored") as db:
        assert_sound(db, DATA)


def test_toasted_table_is_scanned_and_written_in_parallel(db, device):
    create_table(db, WIDE.rows)
    messages = []
    db.add_notice_handler(lambda notice: messages.append(notice.message_primary))
    db.execute("SET client_min_messages = debug1; SET max_parallel_maintenance_workers = 3")
    db.execute("SET min_parallel_table_scan_size = '1MB'")
    create_index(db, ANY_METHOD)
    assert "ann is scanning the table with 3 parallel workers" in messages
    assert "ann is writing a segment with 2 parallel workers" in messages
    assert (state(db).rows, state(db).resident_on) == (len(WIDE.rows), device)
    assert_sound(db, WIDE)


@pytest.mark.parametrize("phase", ["scanning table", "training and encoding"])
@pytest.mark.parametrize("mishap", ["cancel", "engine killed"])
def test_mishap_in_a_build(own_cluster, phase, mishap):
    build_index = f"CREATE INDEX items_v ON items USING {ANY_METHOD} (v) WHERE gate(id)"
    progress = "SELECT max(phase) FROM pg_stat_progress_create_index"
    with (
        own_cluster.connect() as db,
        own_cluster.connect() as builder,
        ThreadPoolExecutor() as pool,
    ):
        create_table(db, LONG.rows)
        create_gate(db, len(LONG.rows) - 1)
        build = pool.submit(builder.execute, build_index)
        wait_at_gate(db)
        assert scalar(db, "SELECT memory_used FROM ann_devices") > 0
        engine = kill_engine(db, signal.SIGSTOP)
        if phase != "scanning table":
            open_gate(db)
        wait_until(lambda: scalar(db, progress) == f"building index: {phase}", "the phase began")
        if mishap == "cancel":
            builder.cancel()
            assert isinstance(build.exception(), psycopg.errors.QueryCanceled)
            os.kill(engine, signal.SIGCONT)
            wait_until(
                lambda: scalar(db, "SELECT memory_used = 0 FROM ann_devices"), "it was freed"
            )
            build = pool.submit(builder.execute, build_index)
        else:
            os.kill(engine, signal.SIGKILL)
        db.execute("SELECT pg_advisory_unlock_all()")
        build.result()
        assert (state(db).rows, state(db).log_rows) == (len(LONG.rows), 0)
        db.execute("SELECT ann_verify('items_v')")


def test_dropped_index_is_freed(own_cluster):
    with own_cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        db.execute("SELECT ann_prewarm('items_v')")
        assert scalar(db, "SELECT memory_used FROM ann_devices") > 0
        db.execute("DROP INDEX items_v")
        wait_until(lambda: scalar(db, "SELECT memory_used = 0 FROM ann_devices"), "it was freed")
