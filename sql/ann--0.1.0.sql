\echo Use "CREATE EXTENSION ann CASCADE" to load this file. \quit

CREATE FUNCTION ann_ivfpq_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME' LANGUAGE C;
CREATE ACCESS METHOD gpu_ivfpq TYPE INDEX HANDLER ann_ivfpq_handler;
COMMENT ON ACCESS METHOD gpu_ivfpq IS 'approximate vector search over compact codes';

CREATE FUNCTION ann_cagra_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME' LANGUAGE C;
CREATE ACCESS METHOD gpu_cagra TYPE INDEX HANDLER ann_cagra_handler;
COMMENT ON ACCESS METHOD gpu_cagra IS 'approximate vector search over a graph';

CREATE FUNCTION ann_flat_handler(internal) RETURNS index_am_handler
    AS 'MODULE_PATHNAME' LANGUAGE C;
CREATE ACCESS METHOD gpu_flat TYPE INDEX HANDLER ann_flat_handler;
COMMENT ON ACCESS METHOD gpu_flat IS 'exact vector search';

-- The operator classes are pgvector's. A class's strategy number is its AnnMetric.
DO $$
DECLARE
    class record;
BEGIN
    FOR class IN
        SELECT *
        FROM (VALUES ('gpu_ivfpq'), ('gpu_cagra'), ('gpu_flat')) AS methods (method),
             (VALUES ('vector'), ('halfvec'), ('bit')) AS types (type),
             (VALUES (1, 'l2', '<->'), (2, 'ip', '<#>'), (3, 'cosine', '<=>'),
                     (4, 'l1', '<+>'), (5, 'hamming', '<~>'), (6, 'jaccard', '<%>'))
                 AS metrics (strategy, metric, operator)
        WHERE (type = 'bit') = (strategy >= 5) AND (method <> 'gpu_ivfpq' OR strategy <= 3)
    LOOP
        EXECUTE pg_catalog.format(
            'CREATE OPERATOR CLASS %1$s_%2$s_ops %3$s FOR TYPE %1$s USING %4$s AS '
            'OPERATOR %5$s %6$s (%1$s, %1$s) FOR ORDER BY pg_catalog.float_ops',
            class.type, class.metric, CASE class.metric WHEN 'l2' THEN 'DEFAULT' END,
            class.method, class.strategy, class.operator);
    END LOOP;
END
$$;

CREATE FUNCTION ann_maintain(index regclass) RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT;
CREATE FUNCTION ann_verify(index regclass) RETURNS void
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT;
CREATE FUNCTION ann_prewarm(index regclass) RETURNS bigint
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT;
CREATE FUNCTION ann_evict(index regclass) RETURNS boolean
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT;
CREATE FUNCTION ann_recall(index regclass, k integer DEFAULT 10, queries integer DEFAULT 100)
    RETURNS double precision
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT;
CREATE FUNCTION ann_tune(index regclass, k integer DEFAULT 10, queries integer DEFAULT 100)
    RETURNS TABLE (target_recall double precision, recall double precision, mean_ms double precision)
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT ROWS 7;

CREATE FUNCTION ann_device_status(
    OUT name text, OUT kind text, OUT memory_used bigint, OUT memory_limit bigint,
    OUT engine_pid integer, OUT restarts integer, OUT gpu_failed boolean)
    AS 'MODULE_PATHNAME' LANGUAGE C;
CREATE VIEW ann_devices AS SELECT * FROM ann_device_status();

CREATE FUNCTION ann_index_status(
    index regclass,
    OUT rows bigint, OUT segments integer, OUT log_rows bigint, OUT dead_rows bigint,
    OUT searches bigint, OUT resident_bytes bigint, OUT resident_on text, OUT parts text)
    AS 'MODULE_PATHNAME' LANGUAGE C STRICT;
CREATE VIEW ann_indexes AS
    SELECT c.oid::regclass AS index, a.amname AS method, s.rows, s.segments, s.log_rows,
           s.dead_rows, s.resident_on, s.resident_bytes, s.searches, s.parts::jsonb
    FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_am a ON a.oid = c.relam
    CROSS JOIN LATERAL ann_index_status(c.oid) s
    WHERE c.relkind = 'i' AND a.amname IN ('gpu_ivfpq', 'gpu_cagra', 'gpu_flat') AND s.rows IS NOT NULL;

GRANT SELECT ON ann_devices, ann_indexes TO PUBLIC;
