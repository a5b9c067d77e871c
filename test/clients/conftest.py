"""`make test-clients`: real client libraries against a server that logs every plan it runs."""

import itertools
import re

import pytest

from harness.cluster import Cluster
from harness.process import interrupt_on_termination

SETTINGS = {
    "fsync": "off",
    "statement_timeout": "180s",
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_parameter_max_length": 0,
}
LOGGED_PLAN = re.compile(r"plan:\n((?:\t.*\n)+)")
DISTANCE_OPERATOR = re.compile(" (<->|<=>|<#>) ")

database_numbers = itertools.count()


class Database:
    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test_{next(database_numbers)}"
        cluster.execute(f"CREATE DATABASE {self.name}")
        self.conninfo = cluster.conninfo(self.name)
        self._log_read = len(cluster.log())

    def searches(self):
        """The text and plan of each statement with a distance in it, since the last call."""
        log = self.cluster.log()[self._log_read :]
        self._log_read += len(log)
        # Without its engine a scan warns and reads the table.
        assert "WARNING" not in log
        return [plan for plan in LOGGED_PLAN.findall(log) if DISTANCE_OPERATOR.search(plan)]

    def check_searches(self, count):
        """Each was an approximate scan of an ann index."""
        plans = self.searches()
        assert len(plans) == count
        for plan in plans:
            assert "(AnnLimit)" in plan, plan
        return plans


def pytest_configure():
    interrupt_on_termination()


@pytest.fixture(scope="session")
def cluster():
    with Cluster.temporary(SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def database(cluster):
    return Database(cluster)


@pytest.fixture(scope="module")
def module_database(cluster):
    return Database(cluster)
