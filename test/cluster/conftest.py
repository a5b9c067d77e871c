"""Fixtures: `db` for most tests, `own_cluster` for those that restart or break the server."""

import itertools
from contextlib import ExitStack

import pytest

from harness.cluster import Cluster, scalar
from harness.process import interrupt_on_termination
from harness.sandbox import Sandbox

pytest.register_assert_rewrite("items")

ACCESS_METHODS = ["gpu_ivfpq", "gpu_cagra", "gpu_flat"]

# The timeout turns a hang into a failure. No test needs a crash of the machine to be survivable.
SETTINGS = {"fsync": "off", "shared_buffers": "512MB", "statement_timeout": "180s"}

database_numbers = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "gpu"], default="cpu", help="ann.device")


def pytest_configure():
    interrupt_on_termination()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.config.getoption("device") != "gpu":
        pytest.skip("needs a GPU: run with --device gpu")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session", params=ACCESS_METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox.temporary() as sandbox:
        yield sandbox


def start_with_ann(cluster):
    cluster.start()
    for database in ("postgres", "template1"):
        cluster.execute("CREATE EXTENSION ann CASCADE", database)
    return cluster


@pytest.fixture(scope="session")
def cluster(sandbox, device):
    """Shared by all tests, so it must be left running and with its settings unchanged."""
    # An autovacuum worker's snapshot can keep a test's VACUUM from removing rows.
    with Cluster.create(sandbox, SETTINGS | {"ann.device": device, "autovacuum": "off"}) as cluster:
        with start_with_ann(cluster).connect() as connection:
            assert scalar(connection, "SELECT kind FROM ann_devices") == device
        yield cluster


@pytest.fixture
def make_cluster(sandbox, device):
    """Makes running clusters, with the settings given, that last for this test."""
    with ExitStack() as stack:

        def make(settings=None, kind=Cluster):
            settings = SETTINGS | {"ann.device": device} | (settings or {})
            cluster = stack.enter_context(kind.create(sandbox, settings))
            # pytest shows this only when the test fails.
            stack.callback(lambda: print(cluster.log()[-4000:]))
            return start_with_ann(cluster)

        yield make


@pytest.fixture
def own_cluster(make_cluster):
    return make_cluster()


def new_database(cluster):
    name = f"test_{next(database_numbers)}"
    cluster.execute(f"CREATE DATABASE {name}")
    with cluster.connect(name) as connection:
        yield connection
    cluster.execute(f"DROP DATABASE {name} (FORCE)")


@pytest.fixture
def db(cluster):
    """A connection to a new database that has ann."""
    log_start = len(cluster.log())
    yield from new_database(cluster)
    print(cluster.log()[log_start:][-4000:])


@pytest.fixture(scope="module")
def module_db(cluster, method):
    """The same for a whole file, whose tests then share tables."""
    yield from new_database(cluster)
