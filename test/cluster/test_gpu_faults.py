"""A GPU that fails, hangs or is too small, played by test/stand_in on any machine."""

import os
import shutil

import pytest

from harness.cluster import scalar, wait_until
from harness.installation import build_dir
from harness.sandbox import Sandbox
from harness.vectors import copy_rows
from live import (
    ANY_METHOD,
    assert_sound,
    churner,
    compare,
    create_both,
    make_data,
    running,
    searcher,
    state,
)

DATA = make_data(8000, width=64)
DEVICE = "SELECT kind, gpu_failed, restarts FROM ann_devices"


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.temporary() as sandbox:
        library = sandbox.installation.pkglibdir / "ann-cuda.so"
        shutil.copyfile(build_dir() / "unit/stand-in.so", library)
        library.chmod(0o755)
        yield sandbox


@pytest.fixture
def cluster(make_cluster):
    return make_cluster({"ann.device": "auto"})


@pytest.fixture
def db(cluster):
    with cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        assert state(db).resident_on == "gpu"
        yield db


def test_device_errors_in_a_build_and_under_load(cluster, db):
    fault = cluster.data_dir / "gpu_fails_once"
    fault.touch()
    db.execute("REINDEX INDEX items_v")
    assert (fault.exists(), state(db).log_rows) == (False, 0)
    with running(cluster, searcher(DATA), searcher(DATA), churner(DATA, 0)):
        fault.touch()
        wait_until(lambda: db.execute(DEVICE).fetchone() == ("gpu", False, 2), "it was replaced")
    assert_sound(db, DATA)
    assert "device fault: the stand-in was told to fail" in cluster.log()


def test_cpu_takes_over_from_a_gpu_that_stays_broken(cluster, db):
    warnings = []
    db.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    (cluster.data_dir / "gpu_is_broken").touch()
    compare(db, DATA.queries[0], exact=True)
    assert (db.execute(DEVICE).fetchone(), warnings) == (("cpu", True, 3), [])
    assert "will use the CPU" in cluster.log()
    assert_sound(db, DATA)
    (cluster.data_dir / "gpu_is_broken").unlink()
    cluster.reload({"ann.device": "gpu"})
    wait_until(lambda: db.execute(DEVICE).fetchone()[:2] == ("gpu", False), "the GPU was back")


def test_index_that_outgrows_the_gpu_moves_to_the_cpu(cluster, db):
    cluster.reload({"ann.gpu_memory_limit": "10MB"})
    assert_sound(db, DATA)
    assert state(db).resident_on == "gpu"
    for copy in range(1, 9):
        copy_rows(db, DATA.rows + copy, first_id=copy * len(DATA.rows))
        compare(db, DATA.queries[copy], exact=True)
        assert scalar(db, "SELECT memory_used <= memory_limit FROM ann_devices")
    db.execute("SELECT ann_maintain('items_v')")
    assert_sound(db, DATA)
    assert state(db).resident_on == "cpu"


@pytest.mark.skipif(not os.environ.get("ANN_SLOW_TESTS"), reason="takes 40 s: set ANN_SLOW_TESTS")
@pytest.mark.parametrize("is_loaded", [True, False], ids=["in a search", "in a load"])
def test_gpu_that_hangs_is_replaced(cluster, db, is_loaded):
    if not is_loaded:
        db.execute("SELECT ann_evict('items_v')")
    (cluster.data_dir / "gpu_hangs_once").touch()
    compare(db, DATA.queries[0], exact=True)
    assert db.execute(DEVICE).fetchone() == ("gpu", False, 1)
    assert "it did not respond" in cluster.log()
