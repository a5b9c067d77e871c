"""The recipe of docs/scaling.md, on two shards and a coordinator."""

import re
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest

from harness import truth
from harness.cluster import Cluster, Connection, scalar
from harness.installation import ROOT
from harness.plans import scans_index
from harness.vectors import literal
from items import NORMAL_RECALL, ROWS, WIDTH, sample

PAGE = (ROOT / "docs/scaling.md").read_text().replace("vector(3)", f"vector({WIDTH})")
SEARCH = "SELECT id, distance FROM nearest_items(%s, %s)"
VECTORS, QUERIES = sample(2 * ROWS)


def recipe(place):
    return re.findall(rf"```sql\n-- On {place}\n(.*?)```", PAGE, re.DOTALL)[0]


@dataclass
class Fleet:
    shards: list[Cluster]
    db: Connection

    def run(self, query, *parameters):
        """The rows, and the plan that each shard ran for them."""
        starts = [len(shard.log()) for shard in self.shards]
        rows = self.db.execute(query, parameters).fetchall()
        return rows, [shard.log()[start:] for shard, start in zip(self.shards, starts, strict=True)]


def log_plans(shard):
    with shard.connect() as db:
        assert scalar(db, "SELECT count(*) FROM items") > 0.9 * ROWS
        db.execute("SELECT ann_maintain('items_embedding_idx'); ANALYZE items")
        db.execute("ALTER DATABASE postgres SET session_preload_libraries = auto_explain")
        db.execute("ALTER DATABASE postgres SET auto_explain.log_min_duration = 0")
        db.execute("ALTER DATABASE postgres SET auto_explain.log_analyze = on")


@pytest.fixture(scope="module")
def fleet(sandbox, device):
    with ExitStack() as stack:
        settings = {"fsync": "off", "statement_timeout": "180s", "ann.device": device}
        clusters = [stack.enter_context(Cluster.create(sandbox, settings)) for _ in range(3)]
        for cluster in clusters:
            cluster.start()
        coordinator, *shards = clusters
        for shard in shards:
            shard.execute(recipe("each shard"))
        folders = (f"host '{shard.folder}'" for shard in shards)
        coordinator.execute(
            re.sub("host '.*?'", lambda _: next(folders), recipe("the coordinator"))
        )
        with coordinator.connect() as db, db.cursor().copy("COPY items FROM STDIN") as copy:
            for number, vector in enumerate(VECTORS):
                copy.write_row((number, number % 4, literal(vector)))
        coordinator.execute("ANALYZE items")
        for shard in shards:
            log_plans(shard)
        yield Fleet(shards, stack.enter_context(coordinator.connect()))


def check_shards(plans, *, rows_sent, approximate):
    for plan in plans:
        assert scans_index(plan, "items_embedding_idx"), plan
        assert ("AnnLimit" in plan) == approximate, plan
        assert int(re.findall(r"actual .*?rows=(\d+)", plan)[0]) == rows_sent, plan
        assert "WARNING" not in plan


def test_each_shard_searches_its_index_and_sends_k_rows(fleet):
    found = []
    for query in QUERIES:
        rows, plans = fleet.run(SEARCH, literal(query), 10)
        check_shards(plans, rows_sent=10, approximate=True)
        ids, distances = zip(*rows, strict=True)
        assert list(distances) == sorted(distances)
        found.append(ids)
    assert truth.recall(np.array(found), truth.nearest(VECTORS, QUERIES, "l2")) >= NORMAL_RECALL


@pytest.mark.parametrize(("mode", "k"), [("auto", "$2"), ("force_generic_plan", "7")])
def test_shards_search_at_the_same_time_when_prepared(fleet, mode, k):
    fleet.db.execute(f"PREPARE {mode} (vector, int) AS {SEARCH % ('$1', k)}")
    with fleet.db.transaction():
        fleet.db.execute(f"SET LOCAL plan_cache_mode = {mode}")
        # From the sixth run on, PostgreSQL considers a generic plan.
        for query in QUERIES[:8]:
            lines, plans = fleet.run(f"EXPLAIN ANALYZE EXECUTE {mode}('{literal(query)}', 7)")
            assert sum("Async Foreign Scan" in line for (line,) in lines) == 2
            check_shards(plans, rows_sent=7, approximate=True)


def test_a_filter_goes_to_the_shards(fleet):
    body = scalar(fleet.db, "SELECT pg_get_functiondef('nearest_items'::regproc)")
    filtered = re.sub(r"FROM items_\d", r"\g<0> WHERE category = 3", body)
    fleet.db.execute(filtered.replace("nearest_items", "filtered"))
    rows, plans = fleet.run(SEARCH.replace("nearest_items", "filtered"), literal(QUERIES[0]), 10)
    assert [row_id % 4 for row_id, _ in rows] == [3] * 10
    check_shards(plans, rows_sent=10, approximate=True)


def test_the_plain_query_is_exact(fleet):
    plain = "SELECT id FROM items ORDER BY embedding <-> %s LIMIT 10"
    for query, due in zip(QUERIES[:20], truth.nearest(VECTORS, QUERIES[:20], "l2"), strict=True):
        rows, plans = fleet.run(plain, literal(query))
        check_shards(plans, rows_sent=100, approximate=False)
        assert {row_id for (row_id,) in rows} == set(due)
