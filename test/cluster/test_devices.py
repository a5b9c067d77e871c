"""Choosing the device."""

import psycopg
import pytest

from harness.cluster import scalar, wait_until
from items import NORMAL_RECALL, Items, sample


def device_kind(cluster):
    with cluster.connect() as db:
        return scalar(db, "SELECT kind FROM ann_devices")


def switch_to(cluster, device):
    cluster.reload({"ann.device": device})
    wait_until(lambda: device_kind(cluster) == device, f"the engine is on the {device}", 30)


def test_missing_gpu_is_a_clear_error_and_loses_nothing(make_cluster, method, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    rows, queries = sample()
    cluster = make_cluster({"ann.device": "auto"})
    assert device_kind(cluster) == "cpu"
    with cluster.connect() as db:
        Items(db, method).create(rows).index()

    cluster.restart({"ann.device": "gpu"})
    with cluster.connect() as db:
        with pytest.raises(psycopg.Error, match="no usable GPU"):
            Items(db, method).search(queries)
        with pytest.raises(psycopg.Error, match="no usable GPU"):
            db.execute("REINDEX INDEX items_index")
        db.execute("INSERT INTO items SELECT -1, v + v FROM items WHERE id = 0")

    cluster.restart({"ann.device": "cpu"})
    with cluster.connect() as db:
        items = Items(db, method)
        assert items.search([2 * rows[0]], limit="LIMIT 1") == [[-1]]
        assert items.recall(queries) >= NORMAL_RECALL


@pytest.mark.gpu
def test_auto_picks_the_gpu(make_cluster):
    assert device_kind(make_cluster({"ann.device": "auto"})) == "gpu"


@pytest.mark.gpu
@pytest.mark.parametrize(("builder", "searcher"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_index_serves_on_the_other_device(make_cluster, method, builder, searcher):
    rows, queries = sample()
    cluster = make_cluster({"ann.device": builder})
    with cluster.connect() as db:
        Items(db, method).create(rows).index()
    switch_to(cluster, searcher)
    with cluster.connect() as db:
        assert Items(db, method).recall(queries) >= NORMAL_RECALL
        assert scalar(db, "SELECT resident_on FROM ann_indexes") == searcher
