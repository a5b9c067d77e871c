"""The memory limits hold, and every query is still answered."""

import pytest

from harness.cluster import scalar
from harness.vectors import literal
from live import assert_sound, compare, create_both, create_table, make_data, state

DATA = make_data(30_000, width=256)
FITS = "SELECT memory_used <= memory_limit FROM ann_devices"


def limits(megabytes):
    return {"ann.gpu_memory_limit": f"{megabytes}MB", "ann.host_memory_limit": f"{megabytes}MB"}


def test_table_larger_than_the_limit_builds_in_segments(make_cluster, method):
    with make_cluster(limits(24) | {"maintenance_work_mem": "1MB"}).connect() as db:
        create_both(db, method, DATA)
        assert state(db).segments > 4
        assert_sound(db, DATA)
        assert scalar(db, FITS)


def test_least_recently_used_index_is_evicted(own_cluster):
    with own_cluster.connect() as db:
        create_table(db, DATA.rows)
        for name in ("l2", "ip", "cosine"):
            db.execute(f"CREATE INDEX {name} ON items USING gpu_flat (v vector_{name}_ops)")
        own_cluster.reload(limits(40))
        for operator in ("<->", "<#>", "<->", "<=>"):
            query = f"SELECT id FROM items ORDER BY v {operator} %s LIMIT 1"
            assert scalar(db, query, literal(DATA.rows[3])) == 3
            assert scalar(db, FITS)
        resident = "SELECT index::text FROM ann_indexes WHERE resident_on IS NOT NULL ORDER BY 1"
        assert db.execute(resident).fetchall() == [("cosine",), ("l2",)]


def test_index_too_large_for_any_device_is_answered_from_the_table(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
        own_cluster.reload(limits(1))
        details = []
        db.add_notice_handler(lambda notice: details.append(notice.message_detail))
        assert compare(db, DATA.queries[0]) == 1
        assert "ann.host_memory_limit" in details[0]


@pytest.mark.gpu
def test_index_too_large_for_the_gpu_is_served_from_the_cpu(own_cluster, method):
    with own_cluster.connect() as db:
        create_both(db, method, DATA)
        own_cluster.reload({"ann.gpu_memory_limit": "1MB"})
        assert_sound(db, DATA)
        assert state(db).resident_on == "cpu"
