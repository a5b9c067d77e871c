# A search sees its snapshot, whatever VACUUM and maintenance do to the index meanwhile.

setup
{
    CREATE TABLE items (id integer PRIMARY KEY, v vector(2)) WITH (autovacuum_enabled = off);
    INSERT INTO items SELECT i, ARRAY[i, 0] FROM generate_series(1, 200) i;
    INSERT INTO items VALUES (300, '[3.1,0]'), (301, '[3.2,0]');
    CREATE INDEX items_v ON items USING gpu_ivfpq (v);
    CREATE VIEW nearest AS SELECT id FROM items ORDER BY v <-> '[0,0]' LIMIT 3;
}

teardown
{
    SELECT ann_verify('items_v');
    DROP TABLE items CASCADE;
}

session reader
setup { SET enable_seqscan = off; }
step begin_committed { BEGIN; }
step begin_repeatable { BEGIN ISOLATION LEVEL REPEATABLE READ; }
step search { SELECT array(TABLE nearest); }
step open { DECLARE by_distance CURSOR FOR SELECT id FROM items ORDER BY v <-> '[0,0]'; }
step fetch { FETCH 2 FROM by_distance; }
step move_all { MOVE 195 IN by_distance; }
teardown { COMMIT; }

session writer
step begin { BEGIN; }
step change { DELETE FROM items WHERE id IN (2, 3); INSERT INTO items VALUES (0, '[0,0]'); }
step drop_last { DELETE FROM items WHERE id >= 300 RETURNING ctid; }
step reuse { INSERT INTO items VALUES (201, '[201,0]'), (202, '[202,0]') RETURNING ctid; }
step commit { COMMIT; }
step rollback { ROLLBACK; }
step vacuum { VACUUM (INDEX_CLEANUP on) items; }
step maintain { SELECT ann_maintain('items_v'); }

permutation begin_committed begin change search commit search
permutation begin_committed begin change search rollback vacuum reuse search
permutation begin_repeatable search change vacuum maintain search
permutation begin_committed open fetch change vacuum maintain fetch

# The cursor holds candidates whose addresses VACUUM then gives to other rows.
permutation drop_last begin_committed open fetch vacuum reuse fetch move_all fetch
