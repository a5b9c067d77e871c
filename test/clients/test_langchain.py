"""The statements that LangChain's two stores send, on tables that they made."""

import json
import uuid

import numpy as np
import pytest
from langchain_core.embeddings import Embeddings
from langchain_postgres import Column, PGEngine, PGVector, PGVectorStore
from psycopg.conninfo import conninfo_to_dict

from harness import datasets, truth
from harness.vectors import literal

WIDTH = 32
# Enough for the server to consider a generic plan for a prepared statement.
QUERY_COUNT = 20
DATA = datasets.embeddings(10_000, WIDTH, query_count=QUERY_COUNT)
IDS = np.arange(len(DATA.rows))
NORMAL_RECALL = 0.9


class Numbered(Embeddings):
    """A text is the number of a row or of a query."""

    def embed_documents(self, texts):
        return [DATA.rows[int(text)].tolist() for text in texts]

    def embed_query(self, text):
        return DATA.queries[int(text)].tolist()


def metadata(number):
    return json.dumps({"shelf": number % 20, "colour": f"colour {number % 5}"})


def copy(db, target, make_row):
    with db.cursor().copy(f"COPY {target} FROM STDIN") as rows:
        for number, vector in enumerate(DATA.rows):
            rows.write_row(make_row(number, literal(vector)))


def index(db, table):
    db.execute("CREATE EXTENSION IF NOT EXISTS ann")
    db.execute(f"CREATE INDEX ON {table} USING gpu_ivfpq (embedding vector_cosine_ops); ANALYZE")


def check(database, store, condition, passing):
    found = []
    for number in range(QUERY_COUNT):
        hits = store.similarity_search_with_score(str(number), k=10, filter=condition)
        distances = [distance for _, distance in hits]
        assert distances == sorted(distances)
        found.append([int(document.page_content) for document, _ in hits])
    database.check_searches(QUERY_COUNT)
    assert all(len(set(ids) & set(passing)) == 10 for ids in found)
    due = passing[truth.nearest(DATA.rows[passing], DATA.queries, "cosine")]
    assert truth.recall(np.array(found), due) >= NORMAL_RECALL


def url(database, driver):
    options = conninfo_to_dict(database.conninfo)
    return "postgresql+{0}://{user}@/{dbname}?host={host}&port={port}".format(driver, **options)


@pytest.fixture(scope="module", params=["asyncpg", "psycopg"])
def store(module_database, request):
    table = f"by_{request.param}"
    engine = PGEngine.from_connection_string(url(module_database, request.param))
    engine.init_vectorstore_table(table, WIDTH, metadata_columns=[Column("category", "integer")])
    with module_database.cluster.connect(module_database.name) as db:
        copy(db, table, lambda n, vector: (uuid.UUID(int=n), n, vector, n % 10, metadata(n)))
        index(db, table)
    return PGVectorStore.create_sync(engine, Numbered(), table, metadata_columns=["category"])


@pytest.mark.parametrize(
    ("condition", "passing"),
    [
        (None, IDS),
        ({"category": 3}, IDS[3::10]),
        ({"category": {"$in": [1, 6]}}, IDS[1::5]),
        ({"colour": "colour 2"}, IDS[2::5]),
        ({"$and": [{"shelf": {"$lt": 10}}, {"category": 3}]}, IDS[3::20]),
    ],
    ids=["all", "column", "list", "json", "both"],
)
def test_store(module_database, store, condition, passing):
    check(module_database, store, condition, passing)


def test_upsert_and_delete(module_database, store):
    def nearest():
        return store.similarity_search_by_vector(DATA.queries[0].tolist(), k=1)[0].page_content

    ids = [str(uuid.uuid4())]
    before = nearest()
    store.add_embeddings(["far"], [(-DATA.queries[0]).tolist()], ids=ids)
    assert nearest() == before
    store.add_embeddings(["near"], [DATA.queries[0].tolist()], ids=ids)
    assert nearest() == "near"
    store.delete(ids)
    assert nearest() == before
    module_database.check_searches(4)


@pytest.fixture(scope="module")
def older_store(module_database):
    """Its column has no declared width, and half its rows belong to another collection."""
    address = url(module_database, "psycopg")
    stores = [PGVector(Numbered(), connection=address, collection_name=name) for name in "ab"]
    with module_database.cluster.connect(module_database.name) as db:
        owners = db.execute("SELECT uuid FROM langchain_pg_collection ORDER BY name").fetchall()
        copy(db, "langchain_pg_embedding", lambda n, v: (n, *owners[n % 2], v, n, metadata(n)))
        index(db, "langchain_pg_embedding")
    return stores[0]


@pytest.mark.parametrize(
    ("condition", "passing"),
    [
        (None, IDS[::2]),
        ({"colour": "colour 2"}, IDS[2::10]),
        ({"shelf": {"$lt": 10}}, IDS[(IDS % 20 < 10) & (IDS % 2 == 0)]),
        ({"colour": {"$in": ["colour 0"]}}, IDS[::10]),
    ],
    ids=["all", "equal", "less", "list"],
)
def test_older_store(module_database, older_store, condition, passing):
    check(module_database, older_store, condition, passing)
