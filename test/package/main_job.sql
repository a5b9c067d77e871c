-- What a new user does first. It fails unless each index is used and finds the nearest rows.
\set ON_ERROR_STOP on
SET client_min_messages = warning;
CREATE EXTENSION ann CASCADE;
CREATE TABLE items (id integer, embedding vector(3));
INSERT INTO items SELECT n, ARRAY[n % 20, n / 20 % 20, n / 400] FROM generate_series(0, 7999) n;
ANALYZE items;

DO $$
DECLARE
    method name;
BEGIN
    FOR method IN SELECT amname FROM pg_am WHERE amname LIKE 'gpu\_%' LOOP
        EXECUTE format('CREATE INDEX ON items USING %I (embedding vector_l2_ops)', method);
        ASSERT ARRAY(SELECT id FROM items ORDER BY embedding <-> '[5.3, 7.1, 2]' LIMIT 3)
            = ARRAY[945, 946, 965], method || ' gave other rows';
        ASSERT (SELECT searches FROM ann_indexes) > 0, method || ' was not searched';
        DROP INDEX items_embedding_idx;
    END LOOP;
    ASSERT FOUND;
END
$$;

SELECT 'answered by the ' || kind FROM ann_devices;
