-- Every method, type and metric on a table small enough to be searched exactly.
SET enable_seqscan = off;

SELECT amname, opcname, opcdefault, amvalidate(c.oid)
FROM pg_opclass c JOIN pg_am a ON a.oid = opcmethod
WHERE amname LIKE 'gpu\_%' ORDER BY 1, 2;

CREATE TABLE points (id integer, v vector(3));
INSERT INTO points VALUES (1, '[1,2,3]'), (2, '[0,0,0]'), (3, NULL), (4, '[1,1,1]');
CREATE INDEX points_l2 ON points USING gpu_ivfpq (v vector_l2_ops);
CREATE INDEX points_ip ON points USING gpu_ivfpq (v vector_ip_ops);
CREATE INDEX points_cosine ON points USING gpu_flat (v vector_cosine_ops);
CREATE INDEX points_half ON points USING gpu_ivfpq ((v::halfvec(3)) halfvec_cosine_ops);
INSERT INTO points VALUES (5, '[-4,2,8]'), (6, NULL), (7, '[0,0,0]');

EXPLAIN (COSTS OFF) SELECT id FROM points ORDER BY v <-> '[3,3,3]' LIMIT 10;
SELECT id, round((v <-> '[3,3,3]')::numeric, 4) FROM points ORDER BY v <-> '[3,3,3]' LIMIT 10;
SELECT id, v <#> '[3,2,1]' FROM points ORDER BY v <#> '[3,2,1]' LIMIT 3;

-- Zero vectors have no cosine. They come after every number and before the NULLs.
SELECT id, round((v <=> '[3,3,3]')::numeric, 4) FROM points ORDER BY v <=> '[3,3,3]';
EXPLAIN (COSTS OFF) SELECT id FROM points ORDER BY v::halfvec(3) <=> '[3,3,3]' LIMIT 10;
SELECT id FROM points ORDER BY v::halfvec(3) <=> '[3,3,3]' LIMIT 10;
SELECT id, v <=> '[0,0,0]' FROM points ORDER BY v <=> '[0,0,0]' LIMIT 10;
SELECT id FROM points ORDER BY v <-> (SELECT NULL::vector) LIMIT 10;
SELECT count(*) FROM points;

-- A second distance breaks ties in the first.
INSERT INTO points VALUES (8, '[1,0,0]'), (9, '[0,1,0]'), (10, '[0,0,1]');
EXPLAIN (COSTS OFF) SELECT id FROM points ORDER BY v <-> '[0,0,0]', v <-> '[0,1,2]' LIMIT 5;
SELECT id FROM points WHERE id > 7 ORDER BY v <-> '[0,0,0]', v <-> '[0,1,2]' LIMIT 5;

-- Rows that overflow or underflow in the operator still sort as it says.
DROP INDEX points_half;
INSERT INTO points VALUES (11, '[3e38,3e38,0]'), (12, '[1e-30,0,0]'), (13, '[-3e38,0,0]');
SELECT id FROM points ORDER BY v <#> '[2,1,0.5]' LIMIT 2;
SELECT id, v <-> '[1,2,3]' > 1e300 AS is_infinite FROM points
ORDER BY v <-> '[1,2,3]' OFFSET 9 LIMIT 4;

UPDATE points SET v = '[3,3,3]' WHERE id = 3;
DELETE FROM points WHERE id = 1;
SELECT id FROM points ORDER BY v <-> '[3,3,3]' LIMIT 2;
VACUUM points;
INSERT INTO points VALUES (14, '[90,90,90]');
SELECT id FROM points ORDER BY v <-> '[3,3,3]' LIMIT 2;

TRUNCATE points;
SELECT id FROM points ORDER BY v <-> '[3,3,3]' LIMIT 2;
DROP TABLE points;
