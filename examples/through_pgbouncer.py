"""Many clients on a pool in transaction mode. Usage: through_pgbouncer.py CONNECTION_STRING

Each transaction may get another server connection, so nothing here depends on a session.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg

CLIENTS = 8


def connect() -> psycopg.Connection:
    # PgBouncer carries prepared statements only from 1.21, and with max_prepared_statements.
    return psycopg.connect(sys.argv[1], autocommit=True, prepare_threshold=None)


def similar_items(item_id: int) -> list[int]:
    with connect() as db, db.transaction():
        # A plain SET would stay behind for the next client.
        db.execute("SET LOCAL ann.target_recall = 0.99")
        rows = db.execute(
            "SELECT id FROM pooled_items WHERE id <> %(id)s"
            " ORDER BY embedding <-> (SELECT embedding FROM pooled_items WHERE id = %(id)s)"
            " LIMIT 10",
            {"id": item_id},
        )
        return [row[0] for row in rows]


with connect() as db:
    db.execute("""
        CREATE EXTENSION IF NOT EXISTS ann CASCADE;
        CREATE TABLE pooled_items (id int PRIMARY KEY, embedding vector(4));
        SELECT setseed(0);
        INSERT INTO pooled_items
            SELECT id, ARRAY[random(), random(), random(), random()]
            FROM generate_series(0, 9999) AS id;
        CREATE INDEX ON pooled_items USING gpu_ivfpq (embedding vector_l2_ops);
        ANALYZE pooled_items
    """)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for item_id, ids in enumerate(pool.map(similar_items, range(3 * CLIENTS))):
            print(f"like item {item_id}:", *ids)
    db.execute("DROP TABLE pooled_items")
