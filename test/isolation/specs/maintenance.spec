# A merge holds up neither searches nor writes, and loses nothing that is written meanwhile.

setup
{
    CREATE TABLE items (id integer PRIMARY KEY, v vector(2)) WITH (autovacuum_enabled = off);
    INSERT INTO items SELECT i, ARRAY[i, 0] FROM generate_series(1, 100) i;
    CREATE OR REPLACE FUNCTION gate(v vector) RETURNS vector IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('test.gated', true) = 'on' THEN
            PERFORM pg_catalog.pg_advisory_xact_lock(1);
        END IF;
        RETURN v;
    END $$;
    CREATE INDEX items_v ON items USING gpu_ivfpq ((gate(v)::vector(2)));
    INSERT INTO items VALUES (101, '[101,0]');
    CREATE VIEW nearest AS SELECT id FROM items ORDER BY gate(v)::vector(2) <-> '[0,0]' LIMIT 3;
}

teardown
{
    SELECT ann_verify('items_v');
    DROP TABLE items CASCADE;
}

session maintainer
setup { SET test.gated = on; }
step begin { BEGIN; }
step maintain { SELECT ann_maintain('items_v'); }
step rollback { ROLLBACK; }

session user
setup { SET enable_seqscan = off; }
step close_gate { SELECT pg_advisory_lock(1); }
step open_gate { SELECT pg_advisory_unlock(1); }
step change { DELETE FROM items WHERE id = 2; INSERT INTO items VALUES (0, '[0,0]'); }
step search { SELECT array(TABLE nearest); }
step state { SELECT segments, log_rows FROM ann_indexes; }

session other
step vacuum { VACUUM (INDEX_CLEANUP on) items; }
step maintain_too { SELECT ann_maintain('items_v'); }

permutation close_gate maintain change search open_gate search state
permutation begin maintain change rollback search state

# These two wait their turn.
permutation close_gate maintain change vacuum(maintain) open_gate search
permutation close_gate maintain change maintain_too(maintain) open_gate search state
