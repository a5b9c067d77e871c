# Row locks and serializable transactions work through the index as they do through a sort.

setup
{
    CREATE TABLE items (id integer PRIMARY KEY, v vector(2)) WITH (autovacuum_enabled = off);
    INSERT INTO items SELECT i, ARRAY[i, 0] FROM generate_series(1, 100) i;
    CREATE INDEX items_v ON items USING gpu_ivfpq (v);
    CREATE VIEW nearest AS SELECT id FROM items ORDER BY v <-> '[0,0]' LIMIT 3;
}

teardown
{
    SELECT ann_verify('items_v');
    DROP TABLE items CASCADE;
}

session first
setup { SET enable_seqscan = off; }
step begin_1 { BEGIN; }
step serializable_1 { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step search_1 { SELECT array(TABLE nearest); }
step claim_1 { SELECT id FROM items ORDER BY v <-> '[0,0]' LIMIT 2 FOR UPDATE SKIP LOCKED; }
step insert_1 { INSERT INTO items VALUES (-1, '[0.1,0]'); }
step delete_1 { DELETE FROM items WHERE id = 1; }
step commit_1 { COMMIT; }

session second
setup { SET enable_seqscan = off; }
step serializable_2 { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step search_2 { SELECT array(TABLE nearest); }
step claim_2 { SELECT id FROM items ORDER BY v <-> '[0,0]' LIMIT 2 FOR UPDATE SKIP LOCKED; }
step lock_2 { SELECT id FROM items ORDER BY v <-> '[0,0]' LIMIT 2 FOR UPDATE; }
step insert_2 { INSERT INTO items VALUES (-2, '[0.2,0]'); }
step commit_2 { COMMIT; }

permutation begin_1 claim_1 claim_2 commit_1
permutation begin_1 delete_1 lock_2 commit_1

# Each would have found the other's row, whether it was written before the search or after.
permutation serializable_1 serializable_2 search_1 search_2 insert_1 insert_2 commit_1 commit_2
permutation serializable_1 serializable_2 insert_1 insert_2 search_1 search_2 commit_1 commit_2
