"""A postmaster that is PID 1 inherits every orphan, and a container's disk can be small."""

import signal

import psycopg
import pytest

from confined import ConfinedCluster, is_permitted
from harness.cluster import scalar, wait_until
from harness.vectors import copy_rows
from live import ANY_METHOD, assert_no_leak, assert_sound, create_both, make_data, recovering

DATA = make_data(4000, width=128)
ENGINE = "SELECT engine_pid FROM ann_devices"


@pytest.fixture
def container(sandbox, make_cluster):
    if not is_permitted(sandbox.folder):
        pytest.skip("unshare may not make user, PID and mount namespaces here")
    return make_cluster({"ann.background_maintenance": "off"}, ConfinedCluster)


def supervisor_of(db):
    status = f"SELECT pg_read_file('/proc/{scalar(db, ENGINE)}/stat')"
    return int(scalar(db, status).split()[3])


def test_postmaster_as_pid_1_outlives_engines_and_supervisors(container):
    with container.connect() as db:
        assert scalar(db, "SELECT pg_read_file('postmaster.pid')").split()[0] == "1"
        create_both(db, ANY_METHOD, DATA)
        for victim, number in [
            (lambda: scalar(db, ENGINE), signal.SIGKILL),
            (lambda: scalar(db, ENGINE), signal.SIGTERM),
            (lambda: supervisor_of(db), signal.SIGTERM),
        ]:
            engine = scalar(db, ENGINE)
            container.signal(victim(), number)
            wait_until(lambda old=engine: scalar(db, ENGINE) != old, "the engine was replaced")
            assert_sound(db, DATA)
        assert "reinitializing" not in container.log()

        # The supervisor has shared memory, so this costs one recovery. Its orphan adds none.
        supervisor = supervisor_of(db)
        with recovering(container):
            container.signal(supervisor, signal.SIGKILL)
    with container.connect() as db:
        assert_sound(db, DATA)
    container.stop()
    assert container.log().count("reinitializing") == 1
    assert "database system is shut down" in container.log()


def fill_disk(db):
    db.execute("CREATE TABLE filler (text text) TABLESPACE small")
    with pytest.raises(psycopg.errors.DiskFull):
        db.execute("INSERT INTO filler SELECT repeat('x', 1900) FROM generate_series(1, 100000)")


def test_full_disk_is_a_clear_error_and_leaves_the_index_usable(container):
    with container.connect() as db:
        db.execute(f"CREATE TABLESPACE small LOCATION '{container.disk}'")
        create_both(db, ANY_METHOD, DATA)
        db.execute("ALTER INDEX items_v SET TABLESPACE small")
        copy_rows(db, DATA.queries[100:], first_id=100_000)
        fill_disk(db)
        for statement in [
            "INSERT INTO items SELECT id + 200000, v FROM items",
            "SELECT ann_maintain('items_v')",
            "REINDEX INDEX items_v",
        ]:
            with pytest.raises(psycopg.errors.DiskFull):
                db.execute(statement)
            assert_sound(db, DATA)
        db.execute("DROP TABLE filler")
        db.execute("INSERT INTO items SELECT id + 200000, v FROM items")
        assert_sound(db, DATA)
        assert_no_leak(db)
