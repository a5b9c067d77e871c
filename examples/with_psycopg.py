"""psycopg and pgvector-python. Usage: with_psycopg.py CONNECTION_STRING"""

import sys

import numpy as np
import psycopg
from pgvector.psycopg import register_vector

random = np.random.default_rng(0)
embeddings = random.standard_normal((10_000, 32), np.float32)
queries = random.standard_normal((3, 32), np.float32)

with psycopg.connect(sys.argv[1], autocommit=True) as db:
    db.execute("CREATE EXTENSION IF NOT EXISTS ann CASCADE")
    register_vector(db)

    db.execute("CREATE TABLE psycopg_items (id int, category int, embedding vector(32))")
    with db.cursor().copy("COPY psycopg_items FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4", "int4", "vector"])
        for number, embedding in enumerate(embeddings):
            copy.write_row((number, number % 20, embedding))
    db.execute("CREATE INDEX ON psycopg_items USING gpu_ivfpq (embedding vector_cosine_ops)")
    db.execute("ANALYZE psycopg_items")

    nearest = "SELECT id FROM psycopg_items ORDER BY embedding <=> %s LIMIT 10"
    print("nearest:", *(row[0] for row in db.execute(nearest, [queries[0]])))

    filtered = "SELECT id FROM psycopg_items WHERE category = %s ORDER BY embedding <=> %s LIMIT 10"
    print("in a category:", *(row[0] for row in db.execute(filtered, [7, queries[0]])))

    # One statement for many queries saves the round trips.
    batch = """
        SELECT array_agg(id)
        FROM unnest(%s::vector[]) WITH ORDINALITY AS queries (query, number),
             LATERAL (SELECT id FROM psycopg_items ORDER BY embedding <=> query LIMIT 10) AS found
        GROUP BY number ORDER BY number
    """
    for (ids,) in db.execute(batch, [list(queries)]):
        print("in a batch:", *ids)

    db.execute("DROP TABLE psycopg_items")
