"""ann_recall() and ann_tune()."""

import numpy as np
import psycopg
import pytest

from harness import truth
from harness.cluster import scalar
from items import EXACT_METHODS, INDEX, Items, sample

ROWS, QUERIES = sample(12_000, query_count=1200)


def test_recall_agrees_with_what_queries_get(db, method):
    items = Items(db, method).create(ROWS).insert_nulls(100).index()
    db.execute("DELETE FROM items WHERE id < 240")
    true_ids = 240 + truth.nearest(ROWS[240:], QUERIES, "l2")
    reported = []
    for target in (0.5, 0.95):
        db.execute(f"SET ann.target_recall = {target}")
        reported.append(scalar(db, "SELECT ann_recall(%s, queries => 1200)", INDEX))
        found = np.array(items.search(QUERIES))
        assert reported[-1] == pytest.approx(truth.recall(found, true_ids), abs=0.04)
    assert reported == [1, 1] if method in EXACT_METHODS else reported[0] < reported[1] < 1


def test_tune_recalibrates_and_gives_the_curve(db, method):
    Items(db, method).create(ROWS[:11_000]).index().insert(ROWS[11_000:])
    curve = db.execute("SELECT * FROM ann_tune(%s, queries => 200)", [INDEX]).fetchall()
    assert [target for target, _, _ in curve] == [0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 1]
    assert all(recall >= target - 0.01 and mean_ms > 0 for target, recall, mean_ms in curve)
    assert curve[-1][1] == 1
    assert db.execute("SELECT segments, log_rows FROM ann_indexes").fetchone() == (1, 0)
    assert scalar(db, "SHOW ann.target_recall") == "0.95"


@pytest.mark.parametrize(("row_count", "recall"), [(0, None), (1, None), (3, 1)])
def test_tables_with_fewer_rows_than_k(db, method, row_count, recall):
    Items(db, method).create(ROWS[:row_count]).index()
    assert scalar(db, "SELECT ann_recall(%s)", INDEX) == recall
    assert scalar(db, "SELECT min(recall) FROM ann_tune(%s)", INDEX) == recall


def test_arguments_and_privileges(db, method):
    Items(db, method).create(ROWS[:50]).index()
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="k must be between"):
        db.execute("SELECT ann_recall(%s, 0)", [INDEX])
    role = f"user_of_{db.info.dbname}"
    db.execute(f"CREATE ROLE {role}")

    def is_allowed(function):
        try:
            with db.transaction():
                db.execute(f"SET LOCAL ROLE {role}; SELECT {function}('{INDEX}')")
        except psycopg.errors.InsufficientPrivilege:
            return False
        return True

    assert not is_allowed("ann_recall")
    db.execute(f"GRANT SELECT ON items TO {role}")
    assert (is_allowed("ann_recall"), is_allowed("ann_tune")) == (True, False)
    db.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY")
    assert not is_allowed("ann_recall")
    db.execute(f"ALTER TABLE items OWNER TO {role}")
    assert is_allowed("ann_tune")
