"""Standbys and recovery to a point in time."""

import time
from functools import partial

from harness.cluster import scalar, wait_until
from harness.maintenance import wait_for_maintenance
from harness.vectors import copy_rows, literal
from live import (
    ANY_METHOD,
    assert_sound,
    churner,
    compare,
    create_both,
    create_index,
    create_table,
    make_data,
    running,
    searcher,
    state,
    vacuumer,
)

DATA = make_data(8000)

# Replay then waits for a query, and does not cancel it.
PATIENT = {"ann.device": "cpu", "max_standby_streaming_delay": -1}


def test_standby_on_a_cpu_follows_the_primary_and_takes_over(make_cluster, method):
    primary = make_cluster({"wal_consistency_checking": "generic"})
    with primary.standby(PATIENT) as standby, primary.connect() as db:
        create_both(db, method, DATA)
        copy_rows(db, DATA.queries[:1], first_id=100_000)
        standby.catch_up_with(primary)
        with standby.connect() as replica:
            nearest = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
            assert scalar(replica, nearest, literal(DATA.queries[0])) == 100_000
        with running(standby, searcher(DATA)):
            # A table that is truncated among writes can deadlock any patient standby: a query waits
            # for replay's lock, and replay waits for the query's snapshot.
            with running(primary, churner(DATA, 0), partial(vacuumer, truncate=False)):
                for _ in range(3):
                    time.sleep(0.5)
                    db.execute("SELECT ann_maintain('items_v')")
            wait_for_maintenance(db)
            db.execute("VACUUM items")
            standby.catch_up_with(primary)
        standby.promote()
        with standby.connect() as promoted:
            assert_sound(promoted, DATA)
            # A worker that sealed most of these rows would leave too few for another round.
            wait_for_maintenance(promoted)
            copy_rows(promoted, -DATA.rows, first_id=200_000)
            wait_until(lambda: state(promoted).log_rows == 0, "the log was sealed")
            assert_sound(promoted, DATA)


def test_standby_keeps_rows_that_are_dead_on_the_primary(own_cluster):
    data = make_data(20)
    nearest = "SELECT id FROM items ORDER BY v <-> %s LIMIT 1"
    with own_cluster.connect() as db:
        # Any read prunes a page that is nearly full, and that is a recovery conflict of its own.
        create_table(db, data.rows)
        create_index(db, ANY_METHOD)
        with own_cluster.standby(PATIENT) as standby, standby.connect() as old:
            standby.catch_up_with(own_cluster)
            old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SET enable_seqscan = off; SELECT 1")
            db.execute("DELETE FROM items WHERE id = 7")
            copy_rows(db, data.queries[:1], first_id=100_000)
            assert scalar(db, "SELECT ann_maintain('items_v')")
            standby.catch_up_with(own_cluster)
            assert scalar(old, nearest, literal(data.rows[7])) == 7


def test_recovery_to_a_point_in_time(own_cluster):
    target = {"recovery_target_name": "middle", "recovery_target_action": "promote"}
    with own_cluster.standby(target) as restored, own_cluster.connect() as db:
        create_both(db, ANY_METHOD, DATA)
        copy_rows(db, -DATA.rows[:3000], first_id=100_000)
        db.execute("SELECT pg_create_restore_point('middle')")
        db.execute("DELETE FROM items")
        db.execute("VACUUM items")
        with restored.connect() as copy:
            wait_until(lambda: not scalar(copy, "SELECT pg_is_in_recovery()"), "recovery ended")
            assert state(copy).rows == 11_000
            compare(copy, -DATA.rows[0], exact=True)
            assert_sound(copy, DATA)
