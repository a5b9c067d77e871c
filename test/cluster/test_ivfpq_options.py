"""Each option and setting of gpu_ivfpq takes effect, and keeps the promises."""

import psycopg
import pytest

from harness.cluster import scalar
from harness.vectors import literal
from items import METRICS, NORMAL_RECALL, ROWS, WIDTH, Items, sample

METHOD = "gpu_ivfpq"
N_LISTS = 40


def build(db, metric="l2", width=WIDTH, **options):
    rows, queries = sample(width=width)
    return Items(db, METHOD, metric).create(rows).index(**options), queries


def shape(items):
    (segment,) = (part for part in items.parts() if "n_lists" in part)
    return segment


def effort(items, vector):
    """AnnLimit's counters for one query."""
    with items.through_index(items.query(), literal(vector)):
        explained = f"EXPLAIN (ANALYZE, FORMAT JSON) {items.query()}"
        return scalar(items.db, explained, literal(vector))[0]["Plan"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n_lists", count) for count in (1, 7, 1000)),
        *(("pq_dim", count) for count in (1, 5, 31, WIDTH)),
        *(("pq_bits", bits) for bits in range(4, 9)),
        *(("codebook_kind", kind) for kind in ("subspace", "cluster")),
        *(("rotation", kind) for kind in ("pca", "random", "none")),
        *(("kmeans_n_iters", count) for count in (1, 30)),
    ],
)
def test_build_option(db, name, value):
    items, queries = build(db, **{name: value})
    assert items.recall(queries) >= NORMAL_RECALL
    assert shape(items)[name] == value


@pytest.mark.parametrize("fraction", [0.05, 1])
def test_kmeans_trainset_fraction(db, fraction):
    items, queries = build(db, kmeans_trainset_fraction=fraction)
    assert items.recall(queries) >= NORMAL_RECALL
    # Some rows may be held out for calibration.
    assert 0.8 * fraction * ROWS <= shape(items)["kmeans_n_rows"] <= fraction * ROWS


@pytest.mark.parametrize("metric", METRICS)
def test_options_together(db, metric):
    options = {"pq_dim": 11, "pq_bits": 5, "codebook_kind": "cluster", "rotation": "random"}
    items, queries = build(db, metric, n_lists=23, **options)
    assert items.recall(queries) >= NORMAL_RECALL
    assert options.items() <= shape(items).items()


def test_options_beyond_what_the_data_allows(db):
    items, queries = build(db, n_lists=65536, pq_dim=16000, kmeans_trainset_fraction=1e-6)
    assert items.recall(queries) >= NORMAL_RECALL


def test_lookup_tables_too_large_for_shared_memory(db):
    # 256 subspaces of 256 codes take 256 kB in fp32.
    rows, queries = sample(2500, 256)
    items = Items(db, METHOD).create(rows).index(pq_dim=256, pq_bits=8)
    db.execute("SET ann.lut_dtype = fp32")
    assert items.recall_among(rows, queries) >= NORMAL_RECALL


@pytest.mark.parametrize("metric", METRICS)
def test_precision_settings(db, metric):
    items, queries = build(db, metric, pq_dim=16)
    recalls = {}
    for table in ("fp32", "fp16", "fp8"):
        for sums in ("fp32", "fp16"):
            db.execute(f"SET ann.lut_dtype = {table}; SET ann.internal_distance_dtype = {sums}")
            recalls[table, sums] = items.recall(queries)
    assert min(recalls.values()) >= NORMAL_RECALL, recalls


def test_target_recall(db):
    items, queries = build(db)
    recalls = []
    for target in (0.6, 0.8, 0.95, 0.99):
        db.execute(f"SET ann.target_recall = {target}")
        recalls.append(items.recall(queries))
        assert recalls[-1] >= target - 0.03
    assert recalls[0] < recalls[1] < recalls[2] < recalls[3]
    db.execute("SET ann.target_recall = 1")
    assert items.recall(queries) == 1


def test_default_search_is_not_exhaustive(db):
    items, queries = build(db, n_lists=N_LISTS)
    counters = effort(items, queries[0])
    assert 0 < counters["Search Effort"] < N_LISTS
    assert counters["Heap Refinements"] < ROWS / 50
    assert counters["Exact Rounds"] == counters["Exact Reruns"] == 0


def test_n_probes(db):
    items, queries = build(db, n_lists=N_LISTS)
    recalls = []
    for count in (1, 5, N_LISTS, 65536):
        db.execute(f"SET ann.n_probes = {count}")
        recalls.append(items.recall(queries))
        assert effort(items, queries[0])["Search Effort"] == min(count, N_LISTS)
    assert recalls[0] < recalls[1] < recalls[2] == recalls[3]


def test_refine_ratio(db):
    items, queries = build(db, n_lists=N_LISTS, pq_dim=8)
    db.execute(f"SET ann.n_probes = {N_LISTS}")
    recalls = []
    for ratio in (1, 2.5, 30):
        db.execute(f"SET ann.refine_ratio = {ratio}")
        recalls.append(items.recall(queries))
        counters = effort(items, queries[0])
        assert counters["Heap Refinements"] <= 10 * ratio <= counters["Candidates"]
    assert recalls[0] < recalls[1] < recalls[2]
    assert recalls[2] >= 0.99


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("target_recall", 0.6, 0.99), ("n_probes", 1, 30), ("refine_ratio", 1, 9)],
)
def test_index_gives_the_default_of_a_setting(db, name, low, high):
    items, queries = build(db, pq_dim=8)
    by_default = items.search(queries)
    db.execute(f"ALTER INDEX items_index SET ({name} = {low})")
    by_option = items.search(queries)
    db.execute(f"SET ann.{name} = {high}")
    overridden = items.search(queries)
    db.execute(f"ALTER INDEX items_index RESET ({name})")
    assert items.search(queries) == overridden != by_option
    db.execute(f"SET ann.{name} = {low}")
    assert items.search(queries) == by_option != by_default


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_lists", 0), ("pq_bits", 9), ("rotation", "opq"), ("target_recall", 2), ("lists", 10)],
)
def test_bad_option_changes_nothing(db, name, value):
    items, queries = build(db)
    before = items.search(queries)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=name):
        db.execute(f"ALTER INDEX items_index SET ({name} = {value})")
    assert items.search(queries) == before
