"""Random writes, rollbacks, vacuums, engine kills and server crashes, checked against a sort.

ANN_MODEL_CRASHES and ANN_MODEL_SEED choose a longer or another run.
"""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psycopg

from harness.vectors import copy_rows
from live import assert_no_leak, compare, create_both, kill_engine, make_data, recovering

CRASHES = int(os.environ.get("ANN_MODEL_CRASHES", "8"))
SEED = int(os.environ.get("ANN_MODEL_SEED", "0"))
MAX_STEPS = 16
DATA = make_data(6000, width=24)
IDS = len(DATA.rows)


def some_ids(random):
    first = int(random.integers(IDS))
    return first, min(IDS, first + int(random.choice([1, 50, 1500])))


def replace_rows(db, random):
    first, end = some_ids(random)
    with db.transaction(force_rollback=random.random() < 0.25):
        db.execute("DELETE FROM items WHERE id >= %s AND id < %s", [first, end])
        copy_rows(db, random.choice(DATA.rows, end - first), first_id=first)


def delete_rows(db, random):
    db.execute("DELETE FROM items WHERE id >= %s AND id < %s AND id %% 3 = 0", some_ids(random))


def update_rows(db, random):
    change = random.choice(["note = 1", "v = v + v", "v = CASE WHEN id %% 9 > 0 THEN v END"])
    db.execute(f"UPDATE items SET {change} WHERE id >= %s AND id < %s", some_ids(random))


def search(db, random):
    k = int(random.choice([1, 10, 300, 2 * IDS]))
    compare(db, random.choice(DATA.queries), k, exact=random.random() < 0.5)


def command(text):
    return lambda db, random: db.execute(text)


def stop_engine(db, random):
    with suppress(ProcessLookupError):
        kill_engine(db)


STEPS = {
    replace_rows: 10,
    delete_rows: 2,
    update_rows: 3,
    search: 8,
    command("VACUUM (INDEX_CLEANUP on) items"): 3,
    command("SELECT ann_maintain('items_v')"): 2,
    command("REINDEX INDEX items_v"): 0.3,
    command("CHECKPOINT"): 0.5,
    stop_engine: 0.5,
}


def work_until_crash(db, random, steps_begun, killed):
    weights = np.array(list(STEPS.values()))
    try:
        while True:
            steps_begun.release()
            random.choice(list(STEPS), p=weights / weights.sum())(db, random)
    except psycopg.OperationalError as error:
        # psycopg may see the socket hang up before libpq does, so db.closed cannot tell.
        if error.sqlstate or not killed.is_set():
            raise


def crash_during_work(cluster, random):
    """Killing one backend makes the postmaster end all others and recover."""
    with recovering(cluster), cluster.connect() as db, ThreadPoolExecutor() as pool:
        victim = db.info.backend_pid
        steps_begun, killed = threading.Semaphore(0), threading.Event()
        work = pool.submit(work_until_crash, db, random.spawn(1)[0], steps_begun, killed)
        # Counting steps gives a busy machine as much work between crashes as an idle one.
        for _ in range(1 + random.integers(MAX_STEPS)):
            while not steps_begun.acquire(timeout=0.1) and not work.done():
                pass
        time.sleep(random.random() * random.choice([0.002, 0.02, 0.2]))
        killed.set()
        os.kill(victim, signal.SIGKILL)
        work.result()


def test_model(own_cluster, method):
    random = np.random.default_rng(SEED)
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
    for _ in range(CRASHES):
        crash_during_work(own_cluster, random)
        with own_cluster.connect() as db:
            db.execute("SELECT ann_verify('items_v')")
            compare(db, random.choice(DATA.queries), exact=True)
    assert own_cluster.log().count("reinitializing") == CRASHES

    with own_cluster.connect() as db:
        assert_no_leak(db)
