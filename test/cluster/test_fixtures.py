"""Indexes that were stored earlier still open, answer and take changes.

If this fails after a change to a format that was never released, run `make fixtures`.
"""

import lzma
import re

import numpy as np
import pytest

from fixtures.kinds import FOLDER, INDEX, KINDS, LOG_ROWS, OPERATORS, SETTINGS, index_file
from harness.cluster import Cluster, scalar
from harness.plans import explain, scans_index
from items import NORMAL_RECALL

FIXTURES = {f"{path.parent.name}_{path.stem}": path for path in sorted(FOLDER.glob("*/*.xz"))}
SEGMENT_KINDS = {"gpu_flat": "flat", "gpu_ivfpq": "ivfpq", "gpu_cagra": "graph"}


def prepare_database(cluster, name):
    """Makes the fixture's table and a new index, and returns the file to replace."""
    kind = KINDS[FIXTURES[name].stem]
    cluster.execute(f"CREATE DATABASE {name}")
    with cluster.connect(name) as db:
        db.execute("CREATE EXTENSION ann CASCADE")
        kind.create_table(db)
        kind.change_table(db)
        kind.create_index(db)
        return index_file(db)


@pytest.fixture(scope="module")
def restored(sandbox, device):
    settings = SETTINGS | {"fsync": "off", "statement_timeout": "180s", "ann.device": device}
    with Cluster.create(sandbox, settings) as cluster:
        if not re.search(r"checksum version: +0", cluster.run("pg_controldata")):
            cluster.run("pg_checksums", "--disable", "--no-sync")
        cluster.start()
        files = {name: prepare_database(cluster, name) for name in FIXTURES}
        cluster.stop()
        for name, file in files.items():
            file.write_bytes(lzma.decompress(FIXTURES[name].read_bytes()))
        cluster.start()
        yield cluster


def distances(db, kind, numbers, limit, *, use_index):
    """For the vectors of these row numbers, which the table need not have."""
    db.execute(f"SET enable_seqscan = {not use_index}; SET enable_indexscan = {use_index}")
    vector = f"(SELECT {kind.value()} FROM (VALUES (%s::int)) AS row (n))"
    query = f"SELECT v {OPERATORS[kind.metric]} {vector} FROM items ORDER BY 1 LIMIT {limit}"
    assert scans_index(explain(db, query, 0), INDEX) == use_index
    return [[distance for (distance,) in db.execute(query, [number])] for number in numbers]


def check_answers(db, kind):
    db.execute("SELECT ann_verify(%s)", [INDEX])

    found, due = (distances(db, kind, [-1], "ALL", use_index=use) for use in (True, False))
    assert found == due

    numbers = range(kind.rows, kind.rows + 100)
    found, due = (
        np.array(distances(db, kind, numbers, 10, use_index=use)) for use in (True, False)
    )
    assert (found <= due[:, -1:]).mean() >= NORMAL_RECALL


@pytest.mark.parametrize("name", FIXTURES)
def test_stored_index(restored, name):
    kind = KINDS[FIXTURES[name].stem]
    with restored.connect(name) as db:
        # The index that was replaced had neither a log nor tombstones.
        assert scalar(db, "SELECT log_rows > 0 AND dead_rows > 0 FROM ann_indexes")
        check_answers(db, kind)
        parts = scalar(db, "SELECT parts FROM ann_indexes")
        assert {part["kind"] for part in parts} == {SEGMENT_KINDS[kind.method], "log"}

        kind.insert(db, kind.rows + LOG_ROWS, LOG_ROWS)
        check_answers(db, kind)
        assert scalar(db, "SELECT ann_maintain(%s)", INDEX)
        check_answers(db, kind)
    # Without its engine a scan warns and reads the table.
    assert "WARNING" not in restored.log()


def test_each_method_has_a_fixture(db):
    methods = scalar(db, "SELECT array_agg(amname::text) FROM pg_am WHERE amname ^@ 'gpu_'")
    assert {KINDS[path.stem].method for path in FIXTURES.values()} == set(methods)
