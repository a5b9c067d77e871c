"""What ann adds to planning time, against the same database without it."""

import argparse
import statistics

from bench.report import table
from harness import datasets
from harness.cluster import Cluster, Connection, scalar
from harness.plans import explain
from harness.process import HarnessError, run_main
from harness.vectors import copy_rows, literal

DATA = datasets.embeddings(50_000, 16, query_count=1)
DISTANCE = f"v <-> '{literal(DATA.queries[0])}'"
SEARCHES = {
    "nearest": f"SELECT id FROM items ORDER BY {DISTANCE} LIMIT 10",
    "with a b-tree filter": f"SELECT id FROM items WHERE id < 5000 ORDER BY {DISTANCE} LIMIT 10",
    "with a threshold": f"SELECT id FROM items WHERE {DISTANCE} < 1 ORDER BY {DISTANCE} LIMIT 10",
    "with a join": f"SELECT id FROM items JOIN other USING (id) ORDER BY {DISTANCE} LIMIT 10",
}
OTHERS = {
    "another table": "SELECT * FROM other WHERE id = 1",
    "a join with LIMIT": "SELECT * FROM other a JOIN other b USING (id) ORDER BY id LIMIT 5",
}
# The mean, since EXPLAIN rounds to microseconds.
TIMER = """
    CREATE FUNCTION planning_us(query text) RETURNS float8 LANGUAGE plpgsql AS $$
    DECLARE plan json; total float8 := 0;
    BEGIN
        FOR i IN 1..100 LOOP
            EXECUTE 'EXPLAIN (SUMMARY, FORMAT json) ' || query INTO plan;
            total := total + (plan -> 0 ->> 'Planning Time')::float8;
        END LOOP;
        RETURN total * 10;
    END $$"""


def make_database(cluster: Cluster, name: str) -> Connection:
    cluster.execute(f"CREATE DATABASE {name}")
    db = cluster.connect(name)
    db.execute("CREATE EXTENSION vector")
    db.execute(f"CREATE TABLE items (id integer PRIMARY KEY, v vector(16)); {TIMER}")
    db.execute("CREATE TABLE other (id integer PRIMARY KEY)")
    copy_rows(db, DATA.rows)
    db.execute("INSERT INTO other SELECT id FROM items")
    db.execute("VACUUM ANALYZE")
    return db


def compare(plain: Connection, indexed: Connection, query: str, rounds: int) -> list[str]:
    """The two take turns, so that noise hits both."""
    pairs = [
        [scalar(db, "SELECT planning_us(%s)", query) for db in (plain, indexed)]
        for _ in range(rounds)
    ]
    without, with_ann = map(statistics.median, zip(*pairs, strict=True))
    return [f"{without:.1f}", f"{with_ann:.1f}", f"{with_ann - without:+.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="planning", description=__doc__)
    parser.add_argument("--rounds", type=int, default=101, help="of 100 plans (%(default)s)")
    rounds = max(parser.parse_args().rounds, 1)
    with (
        Cluster.temporary({"ann.device": "cpu"}) as cluster,
        make_database(cluster, "plain") as plain,
        make_database(cluster, "indexed") as indexed,
    ):
        indexed.execute("CREATE EXTENSION ann; CREATE INDEX ON items USING gpu_flat (v)")
        if not all("AnnLimit" in explain(indexed, query) for query in SEARCHES.values()):
            raise HarnessError("The planner does not use the index.")
        queries = SEARCHES | OTHERS
        rows = [[name, *compare(plain, indexed, query, rounds)] for name, query in queries.items()]
    print(table(["planning us", "without ann", "with ann", "added"], rows))


if __name__ == "__main__":
    run_main(main)
