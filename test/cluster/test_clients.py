"""The statements that frameworks send, on an index that was created before its table was filled."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.cluster import scalar, wait_until
from harness.plans import analyze, explain, nodes
from harness.vectors import copy_rows, literal
from items import NORMAL_RECALL, sample

ROWS, QUERIES = sample(12_000, query_count=30)
VECTOR = f"'{literal(QUERIES[0])}'"

# Each is prepared with the vector as $1 and $2, and the count as $3.
SHAPES = {
    "json filter": """SELECT id, v, cosine_distance(v, $1) FROM items WHERE meta ->> 'k' = '2'
        ORDER BY v <=> $2 LIMIT $3""",
    "collection join": """SELECT items.id, v <=> $1 AS distance
        FROM items JOIN collections c ON collection = c.id
        WHERE c.name = 'one' AND jsonb_path_match(meta, '$.k < 3') ORDER BY distance LIMIT $3""",
    "threshold": """SELECT id, v <=> $1 AS distance FROM items WHERE v <=> $2 < 0.3
        ORDER BY distance LIMIT $3""",
    "shifted inner product": """SELECT id, 1 + (v <#> $1) AS distance FROM items
        WHERE 1 + (v <#> $2) < 0.3 ORDER BY distance LIMIT $3""",
    "function": "SELECT * FROM match_items($1, 0.7, $3)",
    "hybrid": """WITH semantic AS (SELECT id, rank() OVER (ORDER BY v <=> $1) FROM items
        ORDER BY v <=> $1 LIMIT $3) SELECT id FROM semantic LEFT JOIN collections USING (id)""",
    "expression": "SELECT id FROM items ORDER BY v::halfvec(32) <-> $1::halfvec(32) LIMIT $3",
    "partial": "SELECT id FROM items WHERE collection = 0 ORDER BY v <-> $1 LIMIT $3",
}


@pytest.fixture(scope="module")
def db(module_db, method):
    module_db.execute(f"""
        CREATE TABLE collections (id integer PRIMARY KEY, name text UNIQUE);
        INSERT INTO collections VALUES (0, 'zero'), (1, 'one');
        CREATE TABLE items (id integer PRIMARY KEY, v vector(32), meta jsonb, collection integer);
        CREATE INDEX ON items USING {method} (v vector_cosine_ops);
        CREATE INDEX ON items USING {method} (v vector_ip_ops);
        CREATE INDEX ON items USING {method} ((v::halfvec(32)) halfvec_l2_ops);
        CREATE INDEX ON items USING {method} (v) WHERE collection = 0;
        CREATE FUNCTION match_items(query vector, threshold float8, n integer)
            RETURNS TABLE (id integer, similarity float8) LANGUAGE sql STABLE AS $$
            SELECT id, 1 - (v <=> query) FROM items WHERE 1 - (v <=> query) > threshold
            ORDER BY v <=> query LIMIT least(n, 200) $$;
        CREATE TABLE source (id integer, v vector)""")
    copy_rows(module_db, ROWS, table="source")
    module_db.execute("""
        INSERT INTO items SELECT id, v, jsonb_build_object('k', mod(id, 5)), mod(id, 2) FROM source
        ON CONFLICT (id) DO UPDATE SET v = excluded.v""")
    module_db.execute("SELECT ann_maintain(index) FROM ann_indexes; ANALYZE")
    return module_db


@pytest.mark.parametrize("plans", ["force_custom_plan", "force_generic_plan"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shape_uses_the_index_by_default(db, shape, plans):
    def run(setting):
        with db.transaction():
            db.execute(f"DEALLOCATE ALL; SET LOCAL plan_cache_mode = {plans}; SET LOCAL {setting}")
            db.execute(f"PREPARE search (vector, vector, integer) AS {SHAPES[shape]}")
            calls = [f"EXECUTE search('{v}', '{v}', 10)" for v in map(literal, QUERIES)]
            return explain(db, calls[0]), [{row[0] for row in db.execute(call)} for call in calls]

    plan, found = run("jit = off")
    _, expected = run("enable_indexscan = off")
    assert "AnnLimit" in plan
    assert list(map(len, found)) == list(map(len, expected))
    hits = sum(len(ours & true) for ours, true in zip(found, expected, strict=True))
    assert hits >= NORMAL_RECALL * sum(map(len, expected)) > 0


def test_delete_and_update_by_distance(db):
    within = f"v <=> {VECTOR} < 0.4"
    count = int(np.sum(1 - ROWS @ QUERIES[0] < 0.4))
    for statement in ("DELETE FROM items", "UPDATE items SET v = v + v"):
        with db.transaction(force_rollback=True):
            assert "AnnSearch" in explain(db, f"{statement} WHERE {within}")
            assert db.execute(f"{statement} WHERE {within}").rowcount == count > 0


def test_where_current_of(db):
    nearest = "(SELECT id FROM items ORDER BY v <=> source.v LIMIT 1)"
    with db.transaction(force_rollback=True):
        db.execute(f"DECLARE walk CURSOR FOR SELECT id, {nearest} FROM source")
        *_, (last, _) = db.execute("FETCH 4 FROM walk")
        assert scalar(db, "DELETE FROM source WHERE CURRENT OF walk RETURNING id") == last


def test_locked_row_is_checked_again_after_its_update(cluster, db):
    query = f"""SELECT id FROM items WHERE collection < 2 AND 1 - (v <=> {VECTOR}) > 0.1
        ORDER BY 1 - (v <=> {VECTOR}) DESC LIMIT 3 FOR UPDATE"""
    assert "AnnSearch" in explain(db, query)
    first, second, third = [row[0] for row in db.execute(query)]
    with cluster.connect(db.info.dbname) as writer, ThreadPoolExecutor(1) as pool:
        with writer.transaction():
            writer.execute(f"UPDATE items SET collection = 2 WHERE id = {first}")
            writer.execute(f"UPDATE items SET meta = meta WHERE id = {second}")
            locking = pool.submit(lambda: [row[0] for row in db.execute(query)])
            waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            wait_until(lambda: scalar(writer, waiting), "the query waited")
        found = locking.result()
    assert found[:2] == [second, third]
    assert len(found) == 3


def test_bound_raises_no_error_on_a_hidden_row(db):
    role = f"reader_of_{db.info.dbname}"
    hidden = f"'{literal(ROWS[0] + 0.001)}'"
    with db.transaction(force_rollback=True):
        db.execute(f"""
            CREATE ROLE {role};
            GRANT SELECT ON items TO {role};
            ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            CREATE POLICY others ON items USING (id > 0);
            SET LOCAL ROLE {role}""")
        # This underflows only for a distance as small as the hidden row's.
        query = f"""SELECT id FROM items WHERE (v <=> {hidden}) * 1e-321 < 1
            ORDER BY v <=> {hidden} FETCH FIRST 1 ROW WITH TIES"""
        assert "AnnLimit" in explain(db, query)
        assert scalar(db, query) > 0


def test_where_current_of_a_locking_search(db):
    with db.transaction(force_rollback=True):
        search = f"SELECT id FROM items ORDER BY v <=> {VECTOR} LIMIT 5 FOR UPDATE"
        db.execute(f"DECLARE near CURSOR FOR {search}")
        for _ in range(5):
            fetched = scalar(db, "FETCH 1 FROM near")
            assert scalar(db, "DELETE FROM items WHERE CURRENT OF near RETURNING id") == fetched


@pytest.mark.parametrize("term", ["row_number() OVER ()", "generate_series(1, 2)"])
def test_term_that_differs_by_row_is_sorted(db, term):
    query = f"SELECT (v <=> {VECTOR}) - {term} AS key FROM items ORDER BY key LIMIT 20"
    keys = [key for (key,) in db.execute(query)]
    assert keys == sorted(keys)


def test_volatile_select_list_keeps_the_threshold(db):
    query = f"""SELECT id, gen_random_uuid() FROM items WHERE v <=> {VECTOR} < 0.01
        ORDER BY v <=> {VECTOR} LIMIT 10"""
    assert nodes(analyze(db, query), "AnnLimit")[0]["Heap Refinements"] < 100


@pytest.mark.parametrize("name", ["none", "rare"])
def test_join_with_far_fewer_rows_than_estimated_falls_back(db, name):
    query = f"""SELECT items.id FROM items JOIN collections c ON collection = c.id
        WHERE c.name = '{name}' ORDER BY v <=> {VECTOR} LIMIT 10"""
    with db.transaction(force_rollback=True):
        db.execute("""
            INSERT INTO collections SELECT i, i FROM generate_series(3, 20) i;
            INSERT INTO collections VALUES (2, 'rare');
            UPDATE items SET collection = CASE WHEN id < 4 THEN 2 ELSE 1 END
            WHERE id < 4 OR collection = 2;
            ANALYZE collections""")
        (limit,) = nodes(analyze(db, query), "AnnLimit")
        found = [row[0] for row in db.execute(query)]
    assert limit["Exact Reruns"] == 1
    assert limit["Heap Refinements"] < len(ROWS) / 2
    assert found == (np.argsort(-ROWS[:4] @ QUERIES[0]).tolist() if name == "rare" else [])
