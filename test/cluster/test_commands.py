"""The commands that build, rebuild and copy indexes."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness.cluster import scalar, wait_until
from harness.plans import explain
from harness.vectors import copy_rows, literal
from live import (
    assert_sound,
    churner,
    compare,
    create_both,
    create_index,
    create_table,
    kill_engine,
    make_data,
    running,
    state,
)

DATA = make_data(6000)
WIDE = make_data(20_000, width=768)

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


@pytest.fixture
def used_table(db, method):
    create_both(db, method, DATA)
    db.execute("CREATE INDEX items_id ON items (id); SET min_parallel_index_scan_size = 0")
    db.execute("DELETE FROM items WHERE id % 7 = 0")
    copy_rows(db, DATA.queries[100:], first_id=100_000)
    compare(db, DATA.queries[0])


@pytest.mark.parametrize("command", REWRITES + OUTSIDE_TRANSACTIONS)
def test_command(db, used_table, command):
    db.execute(command)
    copy_rows(db, DATA.queries[:100], first_id=200_000)
    assert_sound(db, DATA)


@pytest.mark.parametrize(
    "command", [*REWRITES, "DROP INDEX items_v", "SELECT ann_maintain('items_v')"]
)
def test_rollback(db, used_table, command):
    with db.transaction(force_rollback=True):
        db.execute(command)
        copy_rows(db, DATA.queries[:100], first_id=200_000)
        nearest = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
        assert scalar(db, nearest, literal(DATA.queries[0])) == 200_000
    assert_sound(db, DATA)


def test_savepoints_and_prepared_transactions(make_cluster, method):
    cluster = make_cluster({"max_prepared_transactions": 2})
    nearest = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
    with cluster.connect() as db:
        create_both(db, method, DATA)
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


def test_200_partitions(db, method):
    db.execute("CREATE TABLE items (id integer, v vector(32)) PARTITION BY HASH (id)")
    for i in range(200):
        db.execute(
            f"CREATE TABLE part_{i} PARTITION OF items FOR VALUES WITH (MODULUS 200, REMAINDER {i})"
        )
    copy_rows(db, DATA.rows)
    create_index(db, method)
    db.execute("SET enable_seqscan = off")
    plan = explain(db, "SELECT id FROM items ORDER BY v <-> %s LIMIT 5", literal(DATA.rows[0]))
    assert plan.count("Index Scan") == 200
    compare(db, DATA.queries[0], exact=True)
    sizes = "SELECT max(pg_relation_size(index)), max(resident_bytes) FROM ann_indexes"
    assert max(db.execute(sizes).fetchone()) <= 32 << 10


def test_database_from_a_template_is_independent(own_cluster, method):
    own_cluster.execute("CREATE DATABASE original")
    with own_cluster.connect("original") as db:
        create_both(db, method, DATA)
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


def test_toasted_table_is_scanned_in_parallel(db, method):
    create_table(db, WIDE.rows)
    messages = []
    db.add_notice_handler(lambda notice: messages.append(notice.message_primary))
    db.execute("SET client_min_messages = debug1; SET max_parallel_maintenance_workers = 3")
    create_index(db, method)
    assert "ann is scanning the table with 3 parallel workers" in messages
    assert state(db).rows == len(WIDE.rows)
    assert_sound(db, WIDE)


def build_phase(db):
    return scalar(db, "SELECT max(phase) FROM pg_stat_progress_create_index")


@pytest.mark.parametrize("phase", ["scanning table", "training and encoding"])
@pytest.mark.parametrize("mishap", ["cancel", "engine killed"])
def test_mishap_in_a_build(own_cluster, phase, mishap):
    # Many rounds of k-means keep the build in training long enough to be caught there.
    slow = "CREATE INDEX items_v ON items USING gpu_ivfpq (v) WITH (kmeans_n_iters = 60)"
    with own_cluster.connect() as db, own_cluster.connect() as builder:
        create_table(db, WIDE.rows)
        scalar(db, "SELECT engine_pid FROM ann_devices")
        with ThreadPoolExecutor() as pool:
            build = pool.submit(builder.execute, slow)
            while build_phase(db) != f"building index: {phase}":
                assert not build.done()
            if mishap == "cancel":
                builder.cancel()
                assert isinstance(build.exception(), psycopg.errors.QueryCanceled)
                wait_until(
                    lambda: scalar(db, "SELECT memory_used = 0 FROM ann_devices"), "it was freed"
                )
                create_index(builder, "gpu_ivfpq")
            else:
                kill_engine(db)
                build.result()
        assert state(db).log_rows == 0
        assert_sound(db, WIDE)


def test_dropped_index_is_freed(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
        db.execute("SELECT ann_prewarm('items_v')")
        assert scalar(db, "SELECT memory_used FROM ann_devices") > 0
        db.execute("DROP INDEX items_v")
        wait_until(lambda: scalar(db, "SELECT memory_used = 0 FROM ann_devices"), "it was freed")
