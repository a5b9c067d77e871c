"""Queries on every index kind beside writes, builds, drops, evictions, cancels and terminations.

ANN_SOAK_SECONDS says for how long. Every answer is checked.
"""

import os
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg

from harness.cluster import scalar
from harness.vectors import copy_rows, literal
from items import NORMAL_RECALL, WIDTH, sample

SECONDS = float(os.environ.get("ANN_SOAK_SECONDS", "5"))
INDEXES = {
    "graph": "gpu_cagra (v)",
    "signs": "gpu_cagra (v) WITH (quantization = 'binary')",
    "lists": "gpu_ivfpq (v)",
    "flat": "gpu_flat (v)",
}
# Rows from STEADY on come and go. Those before it are always there.
STEADY = 5000
CHURNING = 1000
READERS = 4
VICTIM = "soak victim"
# Between float32 in the server and float64 here.
TOLERANCE = 1e-5
# The run goes on until everything has happened this often, however slow the machine.
LEAST = {"writes": 3, "builds": len(INDEXES), "cancelled": 3, "terminated": 3}
LEAST |= dict.fromkeys(INDEXES, 200)


class Soak:
    def __init__(self, cluster):
        self.cluster = cluster
        self.rows, queries = sample(STEADY + CHURNING, query_count=300)
        self.literals = list(map(literal, queries))
        self.distances = np.array(
            [np.linalg.norm(self.rows.astype(float) - query, axis=1) for query in queries]
        )
        self.is_over = threading.Event()
        self.lock = threading.Lock()
        self.counts = Counter()
        self.recalls = defaultdict(float)
        self.warnings = []

    def connect(self, name="soak"):
        db = self.cluster.connect()
        db.add_notice_handler(self._keep_warning)
        db.execute(f"SET application_name = '{name}'; SET enable_seqscan = off")
        return db

    def _keep_warning(self, notice):
        if notice.severity_nonlocalized == "WARNING":
            self.warnings.append(notice.message_primary)

    def count(self, event, recall=0.0):
        with self.lock:
            self.counts[event] += 1
            self.recalls[event] += recall

    def create(self, db, table, index):
        db.execute(f"CREATE TABLE {table} (id integer PRIMARY KEY, v vector({WIDTH}))")
        copy_rows(db, self.rows[:STEADY], table=table)
        db.execute(f"CREATE INDEX {table}_index ON {table} USING {index}")
        plan = db.execute(f"EXPLAIN {self.query(table, 10)}", self.literals[:1]).fetchall()
        assert f"{table}_index" in str(plan)

    def query(self, table, limit):
        return f"SELECT id FROM {table} ORDER BY v <-> %s::vector LIMIT {limit}"

    def check(self, number, limit, ids, is_exact):
        """Returns the share of the steady rows due that were returned."""
        distances = self.distances[number]
        assert len(ids) == len(set(ids)) == limit
        assert np.all(np.diff(distances[ids]) >= -TOLERANCE), "out of order"
        # Rows that come and go can only bring the true answer nearer.
        farthest_due = np.partition(distances[:STEADY], limit - 1)[limit - 1]
        if is_exact:
            nearer = np.flatnonzero(distances[:STEADY] < distances[ids[-1]] - TOLERANCE)
            assert set(nearer) <= set(ids), "an exact search missed a row"
        recall = np.mean(distances[ids] <= farthest_due + TOLERANCE)
        # Another query's rows would hardly ever be near this one.
        assert distances[ids[0]] <= np.quantile(distances, 0.1), "the answer to another query"
        return recall

    def search(self, db, random, table):
        number = random.integers(len(self.literals))
        limit = random.choice([10, 10, 10, 40, 300])
        found = db.execute(self.query(table, limit), [self.literals[number]]).fetchall()
        return self.check(number, limit, [row[0] for row in found], table == "flat")

    def read(self, random):
        while not self.is_over.is_set():
            try:
                with self.connect(VICTIM) as db:
                    db.execute(f"SET ann.persistent = {random.random() < 0.8}")
                    self.read_until_terminated(db, random)
            except psycopg.errors.QueryCanceled:
                self.count("cancelled")
            except psycopg.OperationalError as error:
                # A reset connection can lose the server's last words. test_soak looks for crashes.
                if error.sqlstate not in (None, psycopg.errors.AdminShutdown.sqlstate):
                    raise
                self.count("terminated")

    def read_until_terminated(self, db, random):
        while not self.is_over.is_set():
            # Runs of one kind let the persistent kernel settle in between the other kinds.
            table = list(INDEXES)[int(time.monotonic() * 5) % len(INDEXES)]
            if random.random() < 0.02:
                table = random.choice(list(INDEXES))
            try:
                self.count(table, self.search(db, random, table))
            except psycopg.errors.QueryCanceled as error:
                if "user request" not in str(error):
                    raise AssertionError("a query hung") from error
                self.count("cancelled")

    def write(self, random):
        """Each write must be seen by the next query."""
        with self.connect() as db:
            while not self.is_over.wait(0.1):
                table = random.choice(list(INDEXES))
                first = int(random.integers(STEADY, STEADY + CHURNING - 100))
                db.execute(f"DELETE FROM {table} WHERE id >= {STEADY}")
                db.execute(f"VACUUM (INDEX_CLEANUP on) {table}")
                copy_rows(db, self.rows[first : first + 100], table=table, first_id=first)
                assert scalar(db, self.query(table, 1), literal(self.rows[first])) == first
                if random.random() < 0.2:
                    action = random.choice(["ann_maintain", "ann_evict"])
                    db.execute(f"SELECT {action}('{table}_index')")
                self.count("writes")

    def build(self, random):
        with self.connect() as db:
            while not self.is_over.wait(0.3):
                kind = list(INDEXES)[self.counts["builds"] % len(INDEXES)]
                self.create(db, "passing", INDEXES[kind])
                self.search(db, random, "passing")
                db.execute("DROP TABLE passing")
                self.count("builds")

    def disturb(self, random):
        victims = f"FROM pg_stat_activity WHERE application_name = '{VICTIM}' AND state = 'active'"
        with self.connect() as db:
            # PostgreSQL warns of a victim that has just ended.
            db.execute("SET client_min_messages = error")
            while not self.is_over.wait(0.02):
                action = "pg_terminate_backend" if random.random() < 0.2 else "pg_cancel_backend"
                db.execute(f"SELECT {action}(pid) {victims} LIMIT 1")

    def run(self):
        jobs = [self.write, self.build, self.disturb] + [self.read] * READERS
        end = time.monotonic() + SECONDS
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(job, np.random.default_rng(i)) for i, job in enumerate(jobs)]
            try:
                while not any(future.done() for future in futures) and (
                    time.monotonic() < end
                    or any(self.counts[event] < least for event, least in LEAST.items())
                ):
                    assert time.monotonic() < end + 150, self.counts
                    time.sleep(0.1)
            finally:
                self.is_over.set()
            for future in futures:
                future.result()


def test_soak(make_cluster):
    cluster = make_cluster({"ann.persistent_lifetime": "30ms", "statement_timeout": "60s"})
    soak = Soak(cluster)
    with soak.connect() as db:
        for table, index in INDEXES.items():
            soak.create(db, table, index)
        engine = scalar(db, "SELECT engine_pid FROM ann_devices")
        soak.run()
        print(dict(soak.counts))
        assert scalar(db, "SELECT engine_pid FROM ann_devices") == engine
        for table in INDEXES:
            assert soak.recalls[table] / soak.counts[table] >= NORMAL_RECALL
            db.execute(f"SELECT ann_verify('{table}_index')")
    assert soak.warnings == []


def test_more_connections_than_slots(make_cluster):
    """They share slots, and all ask at once."""
    count = 1000 if SECONDS > 60 else 300
    soak = Soak(make_cluster({"max_connections": count + 20}))
    with soak.connect() as db:
        soak.create(db, "graph", INDEXES["graph"])
    connections = [soak.connect() for _ in range(count)]
    query = soak.query("graph", 10).replace("%s", "$1").encode()
    recalls = []
    for turn in range(3):
        numbers = [(i + turn) % len(soak.literals) for i in range(count)]
        for db, number in zip(connections, numbers, strict=True):
            db.pgconn.send_query_params(query, [soak.literals[number].encode()])
        for db, number in zip(connections, numbers, strict=True):
            (result,) = iter(db.pgconn.get_result, None)
            ids = [int(result.get_value(row, 0)) for row in range(result.ntuples)]
            recalls.append(soak.check(number, 10, ids, is_exact=False))
    for db in connections:
        db.close()
    assert np.mean(recalls) >= NORMAL_RECALL
    assert soak.warnings == []
