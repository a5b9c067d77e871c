"""Each example runs as a user would run it, uses its index, and prints the right rows."""

import shutil
import subprocess
import sys

import pytest
from psycopg.conninfo import make_conninfo

from harness.cluster import PORT, SUPERUSER, wait_until
from harness.installation import ROOT
from harness.process import output_of
from harness.sandbox import server_account

POOLER_PORT = 6432
POOLER_SETTINGS = """
[databases]
* = host={folder} port={port}
[pgbouncer]
pool_mode = transaction
default_pool_size = 2
unix_socket_dir = {folder}
listen_port = {pooler_port}
auth_type = trust
auth_file = users.txt
"""


def run_example(name, *arguments):
    return output_of([sys.executable, ROOT / f"examples/{name}.py", *arguments])


def answers(output):
    return [line.split(":")[1].split() for line in output.splitlines()]


def check_against_sorting(name, database, output):
    """Runs the example again without index scans."""
    without_index = make_conninfo(database.conninfo, options="-c enable_indexscan=off")
    expected = answers(run_example(name, without_index))
    assert not any("Order By" in plan for plan in database.searches())
    pairs = list(zip(answers(output), expected, strict=True))
    assert all(len(set(found)) == len(due) > 0 for found, due in pairs)
    # These are too few answers to measure recall, and a miss shifts the next page too.
    shared = sum(len(set(found) & set(due)) for found, due in pairs)
    assert shared >= 0.8 * sum(map(len, expected))


@pytest.mark.parametrize(
    ("name", "search_count"), [("with_psycopg", 3), ("with_sqlalchemy", 4), ("with_django", 4)]
)
def test_client(database, name, search_count):
    output = run_example(name, database.conninfo)
    database.check_searches(search_count)
    check_against_sorting(name, database, output)


@pytest.fixture
def pooled_conninfo(database):
    """PgBouncer's only socket is beside the server's, where no other account can reach it."""
    program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    if program is None:
        pytest.skip("pgbouncer is not installed")
    folder = database.cluster.folder
    settings = POOLER_SETTINGS.format(folder=folder, port=PORT, pooler_port=POOLER_PORT)
    for name, text in {"pgbouncer.ini": settings, "users.txt": f'"{SUPERUSER}" ""\n'}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o644)
    with subprocess.Popen([program, "pgbouncer.ini"], cwd=folder, **server_account()) as pooler:
        try:
            wait_until((folder / f".s.PGSQL.{POOLER_PORT}").exists, "PgBouncer listened", 30)
            yield make_conninfo(database.conninfo, port=POOLER_PORT)
        finally:
            pooler.kill()


def test_pgbouncer(database, pooled_conninfo):
    output = run_example("through_pgbouncer", pooled_conninfo)
    database.check_searches(24)
    with database.cluster.connect() as db:
        sessions = db.execute(
            "SELECT FROM pg_stat_activity WHERE datname = %s AND backend_type = 'client backend'",
            [database.name],
        )
        assert 1 <= sessions.rowcount <= 2
    check_against_sorting("through_pgbouncer", database, output)


def test_langchain(database):
    output = run_example("with_langchain", database.conninfo)
    database.check_searches(1)
    assert len(output.splitlines()) == 5
    assert "cider" in output


def test_semantic_search(database):
    words = {
        "a wild horse with black and white stripes": "zebra",
        "an insect that glows at night": "firefly",
    }
    output = run_example("semantic_search", database.conninfo, *words)
    database.check_searches(len(words))
    for word, answer in zip(words.values(), output.split("\n\n")[1:], strict=True):
        assert f"{word}:" in answer
