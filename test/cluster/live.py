"""A table `items` with an index `items_v`, for tests that change it while they search it."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psycopg
from psycopg.rows import namedtuple_row

from harness import datasets
from harness.cluster import scalar, wait_until
from harness.plans import explain, scans_index
from harness.vectors import copy_rows, literal

# For tests of what all methods share. This one builds fastest.
ANY_METHOD = "gpu_flat"

NEAREST = "SELECT id, v <-> %(q)s FROM items ORDER BY v <-> %(q)s LIMIT %(k)s"
# Adding zero hides the distance from every index.
SORTED = "SELECT id, v <-> %(q)s FROM items ORDER BY (v <-> %(q)s) + random() * 0 LIMIT %(k)s"


def make_data(count, width=32, seed=0):
    return datasets.embeddings(count, width, latent_width=12, query_count=200, seed=seed)


def create_table(db, rows, kind="", options=""):
    db.execute(
        f"CREATE {kind} TABLE items (id integer, v vector({rows.shape[1]}), note integer) {options}"
    )
    copy_rows(db, rows)


def create_index(db, method):
    db.execute(f"CREATE INDEX items_v ON items USING {method} (v)")


def create_both(db, method, data, kind=""):
    create_table(db, data.rows, kind)
    create_index(db, method)


def state(db, index="items_v"):
    query = "SELECT *, pg_relation_size(index) AS bytes FROM ann_indexes WHERE index = %s::regclass"
    cursor = db.cursor(row_factory=namedtuple_row)
    # The view leaves an index out while its file is being truncated.
    wait_until(lambda: cursor.execute(query, [index]).rowcount, "the index was listed")
    return cursor.fetchone()


def compare(db, query, k=10, exact=False):
    """Checks order and count against a sort in the same snapshot, and returns the recall."""
    parameters = {"q": literal(query), "k": k}
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        db.execute("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
        if exact:
            db.execute("SET LOCAL ann.target_recall = 1")
        found = db.execute(NEAREST, parameters).fetchall()
        db.execute("SET LOCAL enable_seqscan = on; SET LOCAL enable_indexscan = off")
        expected = db.execute(SORTED, parameters).fetchall()
    distances = [np.inf if distance is None else distance for _, distance in found]
    assert distances == sorted(distances)
    assert len({row_id for row_id, _ in found}) == len(found) == len(expected)
    true_distances = [np.inf if distance is None else distance for _, distance in expected]
    if exact:
        assert distances == true_distances
    return np.mean(np.array(distances) <= true_distances[-1]) if found else 1.0


def assert_sound(db, data, index="items_v"):
    """The index has every row, is used, and gives exact and approximate answers as promised."""
    db.execute("SELECT ann_verify(%s)", [index])
    with db.transaction():
        db.execute("SET LOCAL enable_seqscan = off")
        plan = explain(
            db, "SELECT id FROM items ORDER BY v <-> %s LIMIT 5", literal(data.queries[0])
        )
    assert scans_index(plan, index), plan
    for query in data.queries[:3]:
        compare(db, query, exact=True)
    # That copy may never have been through the pages.
    db.execute("SELECT ann_evict(%s)", [index])
    compare(db, data.queries[3], exact=True)
    assert np.mean([compare(db, query) for query in data.queries[:20]]) >= 0.85


def assert_no_leak(db):
    """Ordinary upkeep brings the index to the size of a fresh one."""
    db.execute("VACUUM (INDEX_CLEANUP on) items")
    db.execute("SELECT ann_maintain('items_v')")
    maintained = state(db)
    assert maintained.rows == scalar(db, "SELECT count(*) FROM items")
    db.execute("REINDEX INDEX items_v")
    assert maintained.bytes <= 1.25 * state(db).bytes + (256 << 10)


@contextmanager
def recovering(cluster):
    """Waits for the recovery that killing one of the server's processes brings."""

    def accepts_connections():
        with suppress(psycopg.OperationalError), cluster.connect():
            return True
        return False

    start = len(cluster.log())
    yield
    wait_until(lambda: "reinitializing" in cluster.log()[start:], "recovery began")
    wait_until(accepts_connections, "recovery ended")


def thread_states(pid):
    states = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            states.append((thread / "stat").read_text().rpartition(")")[2].split()[0])
    return states


def kill_engine(db, number=signal.SIGKILL):
    pid = scalar(db, "SELECT engine_pid FROM ann_devices")
    os.kill(pid, number)
    if number == signal.SIGSTOP:
        wait_until(lambda: set(thread_states(pid)) == {"T"}, "every thread stopped")
    return pid


def create_gate(db, row_id):
    """`gate(id)` is true, but for this row only once `db` has called `open_gate`."""
    db.execute(f"""
        CREATE FUNCTION gate(id integer) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
            IF id = {row_id} THEN PERFORM pg_advisory_xact_lock_shared(1); END IF;
            RETURN true;
        END $$;
        SELECT pg_advisory_lock(1)""")


def wait_at_gate(db):
    waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    wait_until(lambda: scalar(db, waiting), "the gate was reached")


def open_gate(db):
    db.execute("SELECT pg_advisory_unlock(1)")


@contextmanager
def running(cluster, *loops, database="postgres"):
    """Calls each loop(connection, random) again and again on a thread, and raises its errors."""
    stop = threading.Event()

    def repeat(number, loop):
        random = np.random.default_rng(number)
        with cluster.connect(database) as connection:
            loop(connection, random)
            while not stop.is_set():
                loop(connection, random)

    with ThreadPoolExecutor(len(loops)) as pool:
        futures = [pool.submit(repeat, *numbered) for numbered in enumerate(loops)]
        try:
            yield
        finally:
            stop.set()
        for future in futures:
            future.result()


def searcher(data):
    def search(db, random):
        compare(db, random.choice(data.queries), exact=random.random() < 0.5)

    return search


def churner(data, first_id):
    """Keeps replacing a range of ids of its own with other vectors."""

    def churn(db, random):
        with db.transaction():
            db.execute("DELETE FROM items WHERE id BETWEEN %s AND %s", [first_id, first_id + 499])
            copy_rows(db, random.choice(data.rows, 500), first_id=first_id)

    return churn


def vacuumer(db, random, truncate=True):
    db.execute(f"VACUUM (TRUNCATE {truncate}) items")
    time.sleep(random.random())
