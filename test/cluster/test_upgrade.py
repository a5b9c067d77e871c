"""pg_upgrade from the installation that `make test UPGRADE_FROM=/path/to/pg_config` names."""

import os

import pytest

from harness.cluster import Cluster, scalar
from harness.sandbox import Sandbox
from harness.vectors import copy_rows
from live import assert_no_leak, assert_sound, create_both, make_data, state

DATA = make_data(6000)

pytestmark = pytest.mark.skipif(
    not os.environ.get("ANN_OLD_PG_CONFIG"),
    reason="needs an older PostgreSQL: name its pg_config in UPGRADE_FROM",
)


@pytest.fixture(scope="module")
def old_sandbox():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PG_CONFIG", "BUILD_DIR"):
            patch.setenv(f"ANN_{name}", os.environ[f"ANN_OLD_{name}"])
        with Sandbox.temporary() as sandbox:
            patch.undo()
            yield sandbox


def test_upgraded_index_is_used_as_it_is(old_sandbox, sandbox, device, method):
    settings = {"ann.device": device, "fsync": "off"}
    with Cluster.create(old_sandbox, settings) as old, Cluster.create(sandbox, settings) as new:
        old.start()
        with old.connect() as db:
            db.execute("CREATE EXTENSION ann CASCADE")
            create_both(db, method, DATA)
            copy_rows(db, DATA.queries[100:], first_id=100_000)
            db.execute("DELETE FROM items WHERE id < 100")
            db.execute("VACUUM (INDEX_CLEANUP on) items")
            old_version = db.info.server_version
        old.stop()
        for cluster in (old, new):
            cluster.set_checksums(enabled=True)
        new.run(
            *("pg_upgrade", "--no-sync", "--username=postgres", "--new-datadir", new.data_dir),
            *("--old-datadir", old.data_dir, "--old-bindir", old_sandbox.installation.bindir),
        )
        new.start()
        with new.connect() as db:
            assert db.info.server_version > old_version
            upgraded = state(db)
            assert (upgraded.segments, upgraded.log_rows, upgraded.dead_rows) == (1, 100, 100)
            assert_sound(db, DATA)
            copy_rows(db, DATA.queries[:100], first_id=200_000)
            assert scalar(db, "SELECT ann_maintain('items_v')")
            assert_sound(db, DATA)
            assert_no_leak(db)
