"""The memory limits hold, and every query is still answered."""

import re
from pathlib import Path

import psycopg
import pytest

from harness.cluster import scalar, wait_until
from harness.process import output_of
from harness.sandbox import server_account
from harness.vectors import copy_rows, literal
from live import (
    ANY_METHOD,
    assert_sound,
    compare,
    create_both,
    create_index,
    create_table,
    make_data,
    state,
    thread_states,
)

DATA = make_data(30_000, width=256)
FITS = "SELECT memory_used <= memory_limit FROM ann_devices"


def limits(megabytes):
    return {"ann.gpu_memory_limit": f"{megabytes}MB", "ann.host_memory_limit": f"{megabytes}MB"}


def test_table_larger_than_the_limit_builds_in_segments(make_cluster, method):
    with make_cluster(limits(24) | {"maintenance_work_mem": "1MB"}).connect() as db:
        create_both(db, method, DATA)
        assert state(db).segments > 4
        assert_sound(db, DATA)
        assert scalar(db, FITS)


def test_least_recently_used_index_is_evicted(own_cluster):
    with own_cluster.connect() as db:
        create_table(db, DATA.rows)
        for name in ("l2", "ip", "cosine"):
            db.execute(f"CREATE INDEX {name} ON items USING gpu_flat (v vector_{name}_ops)")
        own_cluster.reload(limits(40))
        for operator in ("<->", "<#>", "<->", "<=>"):
            query = f"SELECT id FROM items ORDER BY v {operator} %s LIMIT 1"
            assert scalar(db, query, literal(DATA.rows[3])) == 3
            assert scalar(db, FITS)
        resident = "SELECT index::text FROM ann_indexes WHERE resident_on IS NOT NULL ORDER BY 1"
        assert db.execute(resident).fetchall() == [("cosine",), ("l2",)]


def test_index_too_large_for_any_device_is_answered_from_the_table(own_cluster):
    with own_cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        own_cluster.reload(limits(1))
        details = []
        db.add_notice_handler(lambda notice: details.append(notice.message_detail))
        assert compare(db, DATA.queries[0]) == 1
        assert "ann.host_memory_limit" in details[0]


@pytest.mark.gpu
def test_index_too_large_for_the_gpu_is_served_from_the_cpu(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
        own_cluster.reload({"ann.gpu_memory_limit": "1MB"})
        assert_sound(db, DATA)
        assert state(db).resident_on == "cpu"


def allow_growth(cluster, pid, megabytes):
    """Makes the process's allocations fail beyond so much more. None lifts that."""
    if cluster.sandbox.sanitizer:
        pytest.skip("AddressSanitizer cannot run under a limit on memory")
    used = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    limit = "unlimited" if megabytes is None else used + (megabytes << 20)
    output_of(["prlimit", f"--pid={pid}", f"--data={limit}:"], **server_account())


def test_backend_needs_little_memory_to_build_and_merge(own_cluster):
    with own_cluster.connect() as loader, own_cluster.connect() as db:
        create_table(loader, DATA.rows)
        db.execute("SET maintenance_work_mem = '1MB'; SET max_parallel_maintenance_workers = 0")
        db.execute("SELECT FROM ann_devices")
        allow_growth(own_cluster, db.info.backend_pid, 3)
        create_index(db, ANY_METHOD)
        copy_rows(loader, DATA.queries, first_id=100_000)
        assert scalar(db, "SELECT ann_maintain('items_v')")
        assert_sound(loader, DATA)


def test_failed_allocations_in_the_engine(make_cluster, monkeypatch):
    # OpenMP ends a process that cannot start a thread, and malloc would keep what it has had.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    cluster = make_cluster({"ann.device": "cpu", "max_parallel_maintenance_workers": 0})
    with cluster.connect() as db:
        engine = scalar(db, "SELECT engine_pid FROM ann_devices")
        idle_threads = len(thread_states(engine))
        create_both(db, ANY_METHOD, DATA)
        db.execute("SELECT ann_evict('items_v')")
        allow_growth(cluster, engine, 1)
        copy_rows(db, DATA.queries[1:], first_id=100_000)
        for statement in ("REINDEX INDEX items_v", "SELECT ann_maintain('items_v')"):
            # There is no room for another stack, so a build's thread needs that of the last one.
            wait_until(lambda: len(thread_states(engine)) <= idle_threads, "the last build left")
            with pytest.raises(psycopg.errors.OutOfMemory, match="out of memory"):
                db.execute(statement)
        details = []
        db.add_notice_handler(lambda notice: details.append(notice.message_detail))
        assert compare(db, DATA.queries[0]) == 1
        assert "out of memory" in details[0]
        allow_growth(cluster, engine, None)
        assert_sound(db, DATA)
        assert db.execute("SELECT engine_pid FROM ann_devices").fetchone() == (engine,)
