"""A table with an ann index, and checks of its answers against the same query without it."""

import math
from contextlib import contextmanager

import numpy as np

from harness import datasets, truth
from harness.cluster import scalar
from harness.plans import explain, scans_index
from harness.vectors import OPERATORS, copy_rows, literal

EXACT_METHODS = ["gpu_flat"]
METRICS = list(OPERATORS)
ALL_OPERATORS = OPERATORS | {"l1": "<+>", "hamming": "<~>", "jaccard": "<%%>"}
TYPES = ["vector", "halfvec"]
INDEX = "items_index"

# Enough for gpu_ivfpq to train, and not to search exactly.
ROWS = 6000
WIDTH = 32
# The target is 0.95, and a sample of 200 queries has a standard error near 0.01.
QUERIES = 200
NORMAL_RECALL = 0.92


def sample(row_count=ROWS, width=WIDTH, query_count=QUERIES):
    made = datasets.embeddings(row_count, width, query_count=query_count, seed=1)
    return made.rows, made.queries


def sort_key(distance):
    """PostgreSQL's order: numbers, then NaN, then NULL."""
    if distance is None:
        return (2, 0)
    return (1, 0) if math.isnan(distance) else (0, distance)


def as_parameter(vector):
    """An array of booleans is a bit string."""
    if vector is not None and vector.dtype == bool:
        return (vector.view(np.uint8) + ord("0")).tobytes().decode()
    return None if vector is None else literal(vector)


def number_repeats(ids):
    """Makes each answer's ids distinct, by how often each has come before."""
    earlier = np.tril(ids[:, :, None] == ids[:, None, :], -1).sum(axis=2)
    return ids * ids.shape[1] + earlier


class Items:
    """The table `items (id, v)`. A row's id is its position among the rows inserted."""

    def __init__(self, db, method, metric="l2", type_name="vector"):
        self.db, self.method, self.metric, self.type_name = db, method, metric, type_name
        self.distance = f"v {ALL_OPERATORS[metric]} %s::{type_name.replace('bit', 'varbit')}"
        self.row_count = 0
        # Without its engine a scan warns and reads the table, which would pass every check.
        self.warnings = []
        db.add_notice_handler(self._keep_warning)

    def _keep_warning(self, notice):
        if notice.severity_nonlocalized == "WARNING":
            self.warnings.append(notice.message_primary)

    def create(self, rows, *, declare_width=True):
        column = self.type_name + (f"({rows.shape[1]})" if declare_width else "")
        self.db.execute(f"CREATE TABLE items (id integer PRIMARY KEY, v {column})")
        self.db.execute("ALTER TABLE items SET (autovacuum_enabled = off)")
        return self.insert(rows)

    def insert(self, rows):
        if self.type_name == "bit":
            with self.db.cursor().copy("COPY items (id, v) FROM STDIN") as copy:
                for row_id, row in enumerate(rows, self.row_count):
                    copy.write_row((row_id, as_parameter(row)))
        else:
            copy_rows(self.db, rows, type_name=self.type_name, first_id=self.row_count)
        self.row_count += len(rows)
        return self

    def insert_nulls(self, count):
        ids = [self.row_count, self.row_count + count - 1]
        self.db.execute("INSERT INTO items (id) SELECT generate_series(%s::int, %s::int)", ids)
        self.row_count += count
        return self

    def index(self, **options):
        listed = ", ".join(f"{name} = '{value}'" for name, value in options.items())
        self.db.execute(
            f"CREATE INDEX {INDEX} ON items USING {self.method} "
            f"(v {self.type_name}_{self.metric}_ops) {f'WITH ({listed})' if listed else ''}"
        )
        self.db.execute("ANALYZE items (id)")
        return self

    def parts(self):
        return scalar(self.db, "SELECT parts FROM ann_indexes WHERE index = %s::regclass", INDEX)

    @contextmanager
    def _without(self, scan):
        self.db.execute(f"SET enable_{scan} = off")
        try:
            yield
        finally:
            self.db.execute(f"RESET enable_{scan}")

    @contextmanager
    def through_index(self, query, *parameters):
        """Confirms the plan, and that the engine answered."""
        with self._without("seqscan"), self._without("sort"):
            plan = explain(self.db, query, *parameters)
            assert scans_index(plan, INDEX), plan
            yield
        assert self.warnings == []

    @contextmanager
    def without_index(self, query, *parameters):
        with self._without("indexscan"):
            assert INDEX not in explain(self.db, query, *parameters)
            yield

    def query(self, where="true", limit="LIMIT 10"):
        return f"SELECT id FROM items WHERE {where} ORDER BY {self.distance} {limit}"

    def _ids(self, way, query, vectors):
        parameters = list(map(as_parameter, vectors))
        with way(query, parameters[0]):
            return [[row[0] for row in self.db.execute(query, [value])] for value in parameters]

    def search(self, vectors, **clauses):
        return self._ids(self.through_index, self.query(**clauses), vectors)

    def oracle(self, vectors, **clauses):
        return self._ids(self.without_index, self.query(**clauses), vectors)

    def keys(self, vector, ids, where="true"):
        """The sort key of each row, which must exist and pass the filter."""
        query = f"SELECT id, {self.distance} FROM items WHERE id = ANY (%s::int[]) AND ({where})"
        distances = dict(self.db.execute(query, [as_parameter(vector), ids]).fetchall())
        assert set(ids) == set(distances), "rows that are dead or filtered out"
        return [sort_key(distances[row_id]) for row_id in ids]

    def judge(self, vector, found, expected, where="true"):
        """Checks count and order, and returns the recall. Rows that tie are equally good."""
        assert len(found) == len(expected)
        assert len(set(found)) == len(found), "repeated rows"
        keys, expected_keys = self.keys(vector, found, where), self.keys(vector, expected, where)
        assert keys == sorted(keys), "out of order"
        if self.method in EXACT_METHODS:
            assert keys == expected_keys
        return np.mean([key <= expected_keys[-1] for key in keys]) if keys else 1.0

    def recall(self, vectors, where="true", limit="LIMIT 10"):
        """Checks every answer's count and order too."""
        found = self.search(vectors, where=where, limit=limit)
        expected = self.oracle(vectors, where=where, limit=limit)
        answers = zip(vectors, found, expected, strict=True)
        return np.mean([self.judge(*answer, where) for answer in answers])

    def recall_among(self, rows, vectors, k=10):
        """For tables where the oracle is too slow to ask more than a few times."""
        self.recall(vectors[:3], limit=f"LIMIT {k}")
        found = np.array(self.search(vectors, limit=f"LIMIT {k}"))
        nearest = truth.nearest(rows, vectors, self.metric, k)
        # Any copy of a row will do for another, but for only one.
        _, originals = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)
        return truth.recall(number_repeats(originals[found]), number_repeats(originals[nearest]))
