-- Bad input gets a clear error and loses nothing.
SET enable_seqscan = off;
CREATE TABLE things (id integer, v vector, w vector(2));
INSERT INTO things VALUES (0, NULL, NULL), (1, '[1,2,3]', '[1,2]');

CREATE INDEX ON things USING gpu_ivfpq (v) WITH (n_lists = 0);
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (pq_dim = 16001);
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (pq_bits = 3);
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (pq_bits = 9);
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (codebook_kind = 'list');
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (rotation = 'opq');
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (kmeans_n_iters = 'many');
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (kmeans_trainset_fraction = 1.5);
CREATE INDEX ON things USING gpu_ivfpq (v) WITH (lists = 100);
CREATE INDEX ON things USING gpu_flat (v) WITH (n_lists = 100);
CREATE INDEX ON things USING gpu_ivfpq (v, w);
CREATE INDEX ON things USING gpu_ivfpq (id);
CREATE INDEX ON things USING gpu_ivfpq (v halfvec_l2_ops);
CREATE UNIQUE INDEX ON things USING gpu_ivfpq (v);

SET ann.target_recall = 1.5;
SET ann.n_probes = -1;
SET ann.refine_ratio = 0.5;
SET ann.lut_dtype = int8;
SET ann.internal_distance_dtype = fp8;
SET ann.device = cpu;
SET ann.probes = 3;

-- A column with no declared width takes that of its first vector.
CREATE INDEX things_v ON things USING gpu_ivfpq (v);
INSERT INTO things VALUES (2, '[1,2]');
SELECT id FROM things ORDER BY v <-> '[1,2]' LIMIT 5;
INSERT INTO things VALUES (3, '[4,5,6]');
SELECT id FROM things ORDER BY v <-> '[4,5,5]' LIMIT 5;

DROP INDEX things_v;
INSERT INTO things VALUES (4, '[1,2]');
CREATE INDEX things_v ON things USING gpu_ivfpq (v);
CREATE INDEX things_v ON things USING gpu_ivfpq (v) WHERE vector_dims(v) = 2;
SELECT id FROM things WHERE vector_dims(v) = 2 ORDER BY v <-> '[0,0]' LIMIT 5;
DROP TABLE things;
