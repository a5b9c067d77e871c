"""An engine that dies, hangs or cannot be had, a server that crashes, and damaged pages."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest

from harness.cluster import scalar, wait_until
from harness.vectors import copy_rows, literal
from live import (
    ANY_METHOD,
    assert_sound,
    churner,
    compare,
    create_both,
    create_table,
    kill_engine,
    make_data,
    running,
    searcher,
    state,
)

DATA = make_data(8000)
SEARCH = f"SELECT id FROM items ORDER BY v <-> '{literal(DATA.queries[0])}' LIMIT 10"


@pytest.fixture
def own_db(own_cluster):
    with own_cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        yield db


def replace_engine(db, number):
    old = kill_engine(db, number)
    wait_until(lambda: scalar(db, "SELECT engine_pid FROM ann_devices") != old, "it was replaced")


def test_engine_killed_under_load(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
        with running(own_cluster, searcher(DATA), searcher(DATA), churner(DATA, 0)):
            for _ in range(5):
                time.sleep(0.3)
                replace_engine(db, signal.SIGKILL)
        assert db.execute("SELECT restarts, gpu_failed FROM ann_devices").fetchone() == (5, False)
        assert "terminating any other active server processes" not in own_cluster.log()
        assert_sound(db, DATA)


def test_hung_engine_is_replaced_and_waits_can_be_cancelled(own_db):
    own_db.execute(SEARCH)
    kill_engine(own_db, signal.SIGSTOP)
    own_db.execute("SET statement_timeout = '200ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        own_db.execute(SEARCH)
    own_db.execute("RESET statement_timeout")
    copy_rows(own_db, DATA.queries[100:], first_id=100_000)
    compare(own_db, DATA.queries[1], exact=True)
    assert scalar(own_db, "SELECT restarts FROM ann_devices") == 1


def test_waiting_for_the_engine_is_a_named_wait_event(own_cluster, own_db):
    name = "AnnEngine" if own_db.info.server_version >= 170000 else "Extension"
    event = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {own_db.info.backend_pid}"
    own_db.execute(SEARCH)
    engine = kill_engine(own_db, signal.SIGSTOP)
    with own_cluster.connect() as observer, ThreadPoolExecutor(1) as pool:
        search = pool.submit(own_db.execute, SEARCH)
        wait_until(lambda: scalar(observer, event) == name, f"the search showed {name}")
        os.kill(engine, signal.SIGCONT)
        assert search.result().fetchall()


def test_engine_that_keeps_crashing_moves_to_the_cpu(make_cluster):
    cluster = make_cluster({"ann.device": "auto"})
    with cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        for _ in range(3):
            replace_engine(db, signal.SIGSEGV)
        assert db.execute("SELECT kind, gpu_failed FROM ann_devices").fetchone() == ("cpu", True)
        assert "will use the CPU" in cluster.log()
        assert_sound(db, DATA)


def test_terminated_supervisor_takes_its_engine_and_comes_back(own_db):
    engine = scalar(own_db, "SELECT engine_pid FROM ann_devices")
    with open(f"/proc/{engine}/stat") as stat:
        supervisor = int(stat.read().split()[3])
    os.kill(supervisor, signal.SIGTERM)
    wait_until(lambda: not os.path.exists(f"/proc/{engine}"), "the engine was reaped")
    assert_sound(own_db, DATA)


@pytest.mark.parametrize("mode", ["smart", "fast", "immediate"])
def test_engine_ends_with_the_server(own_cluster, own_db, mode):
    engine = scalar(own_db, "SELECT engine_pid FROM ann_devices")
    own_db.close()
    own_cluster.stop(mode)
    assert not os.path.exists(f"/proc/{engine}")


def test_without_a_worker_slot_everything_still_works(make_cluster):
    cluster = make_cluster({"max_worker_processes": 0})
    with cluster.connect() as db:
        warnings = []
        db.add_notice_handler(lambda notice: warnings.append(notice.message_hint))
        create_both(db, ANY_METHOD, DATA)
        copy_rows(db, DATA.queries[100:], first_id=100_000)
        compare(db, DATA.queries[0], exact=True)
        assert "max_worker_processes" in warnings[0]
    cluster.restart({"max_worker_processes": 8})
    with cluster.connect() as db:
        compare(db, DATA.queries[0], exact=True)
        wait_until(lambda: state(db).log_rows == 0, "the index was trained")
        assert_sound(db, DATA)


def test_single_user_mode(own_cluster, own_db):
    own_db.execute("SET ann.target_recall = 1")
    expected = scalar(own_db, f"SELECT array({SEARCH})::text")
    own_cluster.stop()
    script = f"SET enable_seqscan = off\nSELECT array({SEARCH})\n"
    assert expected in own_cluster.run("postgres", "--single", "postgres", input=script)


def test_missing_gpu_is_a_clear_error_and_writes_go_on(own_cluster, own_db):
    own_cluster.stop()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        own_cluster.restart({"ann.device": "gpu"})
    finally:
        del os.environ["CUDA_VISIBLE_DEVICES"]
    with own_cluster.connect() as db:
        for statement in (SEARCH, "REINDEX INDEX items_v", "SELECT * FROM ann_devices"):
            with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="no usable GPU"):
                db.execute(statement)
        copy_rows(db, -DATA.rows, first_id=100_000)
        db.execute("DELETE FROM items WHERE id < 100")
        db.execute("VACUUM items")
        own_cluster.reload({"ann.device": "auto"})
        assert scalar(db, "SELECT kind FROM ann_devices") == "cpu"
        assert_sound(db, DATA)


def test_unlogged_table_is_empty_and_usable_after_a_crash(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA, "UNLOGGED")
        assert_sound(db, DATA)
    own_cluster.crash()
    with own_cluster.connect() as db:
        assert state(db).rows == 0
        copy_rows(db, DATA.rows[:3000])
        assert_sound(db, DATA)


def test_build_without_wal_survives_a_crash(make_cluster):
    cluster = make_cluster({"wal_level": "minimal", "max_wal_senders": 0, "wal_skip_threshold": 0})
    with cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
    cluster.crash()
    with cluster.connect() as db:
        assert_sound(db, DATA)


def damage(path, random):
    """Overwrites some bytes in one page, most often where the structure is."""
    size = path.stat().st_size
    page = random.integers(min(size // 8192, random.choice([1, 2, 10**6])))
    offset = random.integers(24, random.choice([200, 8192 - 16]))
    with path.open("r+b") as file:
        file.seek(page * 8192 + offset)
        file.write(random.bytes(random.choice([1, 4, 16])))


@pytest.mark.parametrize("checksums", [False, True], ids=["found by ann", "found by PostgreSQL"])
def test_damaged_pages_give_errors_and_no_crash(own_cluster, checksums):
    with own_cluster.connect() as db:
        create_table(db, DATA.rows[:3000])
        for copy in range(40):
            predicate = f"note IS DISTINCT FROM {copy}"
            db.execute(
                f"CREATE INDEX copy_{copy} ON items USING {ANY_METHOD} (v) WHERE {predicate}"
            )
        copy_rows(db, DATA.queries, first_id=100_000)
        paths = [scalar(db, f"SELECT pg_relation_filepath('copy_{copy}')") for copy in range(40)]
    own_cluster.stop()
    own_cluster.set_checksums(enabled=checksums)
    random = np.random.default_rng(1)
    for path in paths:
        damage(own_cluster.data_dir / path, random)
    own_cluster.start()
    hints = []
    with own_cluster.connect() as db:
        db.execute("SET enable_seqscan = off")
        for copy in range(40):
            search = SEARCH.replace("ORDER", f"WHERE note IS DISTINCT FROM {copy} ORDER")
            for statement in (search, f"SELECT ann_verify('copy_{copy}')"):
                try:
                    db.execute(statement)
                except psycopg.Error as error:
                    hints.append(error.diag.message_hint or str(error))
        assert scalar(db, "SELECT restarts FROM ann_devices") == 0
        db.execute("REINDEX TABLE items")
        db.execute("SELECT ann_verify(index) FROM ann_indexes")
    assert len(hints) >= 40
    assert all("REINDEX" in hint for hint in hints), hints
