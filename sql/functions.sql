-- The functions and views, and who may use them.
CREATE TABLE notes (id integer PRIMARY KEY, v vector(2)) WITH (autovacuum_enabled = off);
INSERT INTO notes SELECT i, ARRAY[i, -i] FROM generate_series(1, 100) i;
CREATE INDEX notes_v ON notes USING gpu_ivfpq (v);
INSERT INTO notes SELECT i, ARRAY[i, -i] FROM generate_series(101, 120) i;
CREATE VIEW state AS
    SELECT index, method, rows, segments, log_rows, dead_rows, resident_on IS NOT NULL AS resident
    FROM ann_indexes;
SELECT * FROM state;

SELECT ann_prewarm('notes_v') > 0 AS has_bytes;
SELECT * FROM state;
SELECT ann_maintain('notes_v');
SELECT ann_maintain('notes_v');
SELECT ann_evict('notes_v');
SELECT ann_evict('notes_v');
SELECT * FROM state;
SELECT ann_verify('notes_v');
SELECT kind IN ('cpu', 'gpu') AS has_kind, memory_used <= memory_limit AS fits,
       engine_pid > 0 AS runs
FROM ann_devices;

SELECT ann_maintain('notes');
SELECT ann_maintain('notes_pkey');
SELECT ann_prewarm(0);

CREATE ROLE regress_ann_reader;
GRANT SELECT ON state TO regress_ann_reader;
SET ROLE regress_ann_reader;
SELECT * FROM state;
SELECT ann_prewarm('notes_v');
SELECT ann_verify('notes_v');
RESET ROLE;

GRANT SELECT ON notes TO regress_ann_reader;
SET ROLE regress_ann_reader;
SELECT index, rows FROM state;
SELECT ann_prewarm('notes_v') > 0 AS has_bytes;
SELECT ann_maintain('notes_v');
SELECT ann_evict('notes_v');
RESET ROLE;

-- Row counts would give away rows that a policy hides.
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
SET ROLE regress_ann_reader;
SELECT index, rows FROM state;
RESET ROLE;

DROP VIEW state;
DROP TABLE notes;
DROP ROLE regress_ann_reader;
