# Concurrent builds miss no row that is written while they wait, and index none twice.

setup
{
    CREATE TABLE items (id integer PRIMARY KEY, v vector(2)) WITH (autovacuum_enabled = off);
    INSERT INTO items SELECT i, ARRAY[i, 0] FROM generate_series(1, 100) i;
    CREATE VIEW nearest AS SELECT id FROM items ORDER BY v <-> '[0,0]' LIMIT 3;
}

teardown
{
    SELECT ann_verify('items_v');
    DROP TABLE items CASCADE;
}

session builder
step build { CREATE INDEX CONCURRENTLY items_v ON items USING gpu_ivfpq (v); }
step rebuild { REINDEX INDEX CONCURRENTLY items_v; }

session early
step begin { BEGIN; }
step insert_early { INSERT INTO items VALUES (-1, '[0.1,0]'); }
step commit { COMMIT; }
step rollback { ROLLBACK; }

session late
setup { SET enable_seqscan = off; }
step insert_late { INSERT INTO items VALUES (-2, '[0.2,0]'); }
step update { UPDATE items SET v = '[0.3,0]' WHERE id = 100; }
step search { SELECT array(TABLE nearest); }

permutation begin insert_early build insert_late update commit search
permutation begin insert_early build insert_late update rollback search
permutation build begin insert_early rebuild insert_late update commit search
