-- Where AnnLimit goes, and that the plans above it work.
CREATE TABLE docs (id integer PRIMARY KEY, topic integer, v vector(2));
INSERT INTO docs SELECT i, i % 7, ARRAY[i, sqrt(i)] FROM generate_series(1, 1500) i;
CREATE INDEX docs_v ON docs USING gpu_ivfpq (v);
CREATE TABLE topics (topic integer PRIMARY KEY, name text);
INSERT INTO topics SELECT i, 'topic ' || i FROM generate_series(0, 6) i;
ANALYZE docs, topics;

-- Nothing reads the sort key, so it is not computed for returned rows.
EXPLAIN (COSTS OFF, VERBOSE) SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 3;
SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 3;
SELECT id, round((1 - (v <-> '[10.2,3]'))::numeric, 3) FROM docs
WHERE topic <> 3 ORDER BY v <-> '[10.2,3]' LIMIT 3 OFFSET 1;

-- Without a LIMIT, or the other way round, a sort does better.
EXPLAIN (COSTS OFF) SELECT id FROM docs ORDER BY v <-> '[10.2,3]';
EXPLAIN (COSTS OFF) SELECT id FROM docs ORDER BY v <-> '[10.2,3]' DESC LIMIT 3;
EXPLAIN (COSTS OFF) SELECT id FROM docs WHERE id < 5 ORDER BY v <-> '[10.2,3]' LIMIT 3;

SET enable_sort = off;
SELECT id, rank() OVER (ORDER BY v <-> '[10.2,3]') FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 3;
SELECT id, count(*) OVER () FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 2;
SELECT id, name FROM docs JOIN topics USING (topic) ORDER BY v <-> '[10.2,3]' LIMIT 3;
SELECT id, (SELECT name FROM topics t WHERE t.topic = d.topic) FROM docs d
ORDER BY v <-> '[10.2,3]' LIMIT 2;
SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 2 FOR UPDATE SKIP LOCKED;
SELECT id FROM docs ORDER BY v <-> '[10.2,3]' FETCH FIRST 2 ROWS WITH TIES;
SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 0;
SELECT count(*) FROM (SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT (SELECT NULL::int)) s;
SELECT q, id FROM unnest('{"[5.1,2]",NULL,"[700.1,26]"}'::vector[]) q,
    LATERAL (SELECT id FROM docs ORDER BY v <-> q LIMIT 2) n;
SELECT t.topic, (SELECT id FROM docs d WHERE d.topic = t.topic ORDER BY v <-> '[100,10]' LIMIT 1)
FROM topics t WHERE topic < 3;

-- A volatile function runs once for each row that the query takes.
CREATE SEQUENCE calls;
SELECT id FROM docs WHERE nextval('calls') > 0 ORDER BY v <-> '[10.2,3]' LIMIT 3;
SELECT currval('calls');

BEGIN;
DECLARE nearest SCROLL CURSOR FOR SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 4;
FETCH 3 FROM nearest;
FETCH BACKWARD 2 FROM nearest;
COMMIT;

RESET enable_sort;
PREPARE search(vector, integer) AS SELECT id FROM docs ORDER BY v <-> $1 LIMIT $2;
SET plan_cache_mode = force_generic_plan;
EXPLAIN (COSTS OFF) EXECUTE search('[10.2,3]', 2);
EXECUTE search('[10.2,3]', 2);
RESET plan_cache_mode;

SET debug_parallel_query = on;
SELECT id FROM docs ORDER BY v <-> '[10.2,3]' LIMIT 3;
RESET debug_parallel_query;

DROP TABLE docs, topics;
DROP SEQUENCE calls;
