"""Django's ORM, as a project in one file. Usage: with_django.py CONNECTION_STRING"""

import sys

import django
import numpy as np
from django.conf import settings
from django.contrib.postgres.indexes import PostgresIndex
from django.db import connection, models
from pgvector.django import CosineDistance, VectorField
from psycopg.conninfo import conninfo_to_dict

options = conninfo_to_dict(sys.argv[1])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname", "postgres")}
settings.configure(DATABASES={"default": database | {"OPTIONS": options}})
django.setup()


class GpuIvfpqIndex(PostgresIndex):
    suffix = "gpu_ivfpq"  # Django takes the method's name from here.


class Item(models.Model):
    category = models.IntegerField()
    embedding = VectorField(dimensions=32)

    class Meta:
        app_label = "django"
        indexes = (
            GpuIvfpqIndex(name="by_cosine", fields=["embedding"], opclasses=["vector_cosine_ops"]),
        )


random = np.random.default_rng(0)
embeddings = random.standard_normal((10_000, 32), np.float32)
query = random.standard_normal(32, np.float32)

# In a project, migrations do this: RunSQL for the extension, and makemigrations for the rest.
with connection.schema_editor() as editor:
    editor.execute("CREATE EXTENSION IF NOT EXISTS ann CASCADE")
    editor.create_model(Item)

Item.objects.bulk_create(
    Item(category=n % 20, embedding=vector) for n, vector in enumerate(embeddings)
)
connection.cursor().execute("ANALYZE django_item")

nearest = Item.objects.annotate(distance=CosineDistance("embedding", query)).order_by("distance")
for title, items in {
    "nearest": nearest[:10],
    "second page": nearest[10:20],
    "in a category": nearest.filter(category=7)[:10],
    "within a distance": nearest.filter(distance__lt=0.45)[:10],
}.items():
    print(f"{title}:", *(item.id for item in items))

with connection.schema_editor() as editor:
    editor.delete_model(Item)
