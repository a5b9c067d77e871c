"""Other ways in which people write a search with SQLAlchemy and Django."""

import django
import numpy as np
import pytest
import sqlalchemy as sa
from django.conf import settings
from django.db import connection, models
from pgvector.django import CosineDistance, MaxInnerProduct, VectorField
from pgvector.sqlalchemy import VECTOR
from psycopg.conninfo import conninfo_to_dict

from harness import datasets, truth
from harness.vectors import copy_rows

WIDTH = 32
# Unit vectors, so that all metrics give one order.
DATA = datasets.embeddings(10_000, WIDTH, query_count=20)
DUE = truth.nearest(DATA.rows, DATA.queries, "cosine")
NORMAL_RECALL = 0.9


@pytest.fixture(scope="module")
def options(module_database):
    with module_database.cluster.connect(module_database.name) as db:
        db.execute(f"CREATE EXTENSION ann CASCADE; CREATE TABLE items (id int, v vector({WIDTH}))")
        copy_rows(db, DATA.rows)
        for metric in ("cosine", "ip"):
            db.execute(f"CREATE INDEX ON items USING gpu_ivfpq (v vector_{metric}_ops)")
        db.execute("ANALYZE items")
    return conninfo_to_dict(module_database.conninfo)


def check(database, search):
    found = [search(query) for query in DATA.queries]
    database.check_searches(len(found))
    assert truth.recall(np.array(found), DUE) >= NORMAL_RECALL


ITEMS = sa.table("items", sa.column("id"), sa.column("v", VECTOR(WIDTH)))


def labelled_similarity(query):
    similarity = (1 - ITEMS.c.v.cosine_distance(query)).label("similarity")
    return sa.select(ITEMS.c.id, similarity).order_by(similarity.desc())


def similarity_above(query):
    similarity = 1 - ITEMS.c.v.cosine_distance(query)
    return sa.select(ITEMS.c.id).where(similarity > 0.1).order_by(similarity.desc())


def inner_product(query):
    return sa.select(ITEMS.c.id).order_by((ITEMS.c.v.max_inner_product(query) * -1).desc())


def ties_by_id(query):
    return sa.select(ITEMS.c.id).order_by(ITEMS.c.v.cosine_distance(query), ITEMS.c.id)


@pytest.mark.parametrize(
    "shape", [labelled_similarity, similarity_above, inner_product, ties_by_id]
)
def test_sqlalchemy(module_database, options, shape):
    engine = sa.create_engine("postgresql+psycopg://", connect_args=options)

    def search(query):
        with engine.connect() as db:
            return db.scalars(shape(query).limit(10)).all()

    check(module_database, search)
    engine.dispose()


@pytest.fixture(scope="module")
def objects(options):
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options["dbname"]}
    settings.configure(DATABASES={"default": database | {"OPTIONS": options}})
    django.setup()

    class Item(models.Model):
        v = VectorField(dimensions=WIDTH)

        class Meta:
            app_label, db_table = "test", "items"

    yield Item.objects
    connection.close()


def annotated_similarity(objects, query):
    return objects.annotate(similarity=1 - CosineDistance("v", query)).order_by("-similarity")


def filtered_similarity(objects, query):
    return annotated_similarity(objects, query).filter(similarity__gte=0.1)


def negated_product(objects, query):
    return objects.annotate(product=-MaxInnerProduct("v", query)).order_by("-product")


def aliased_distance(objects, query):
    return objects.alias(distance=CosineDistance("v", query)).order_by("distance", "id")


@pytest.mark.parametrize(
    "shape", [annotated_similarity, filtered_similarity, negated_product, aliased_distance]
)
def test_django(module_database, objects, shape):
    check(module_database, lambda query: [item.id for item in shape(objects, query)[:10]])
