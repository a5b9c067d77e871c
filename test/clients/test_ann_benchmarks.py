"""Drives contrib/ann-benchmarks with the calls that ann-benchmarks' runner makes."""

import importlib
import shutil

import numpy as np
import pytest
import yaml

from harness import datasets, truth
from harness.cluster import scalar
from harness.installation import ROOT

FOLDER = ROOT / "contrib/ann-benchmarks"
ALGORITHMS = yaml.safe_load((FOLDER / "config.yml").read_text())["float"]["any"]
METRICS = {"euclidean": "l2", "angular": "cosine"}
DATA = datasets.embeddings(8000, 32, query_count=100)
# Unequal lengths make the two metrics differ.
ROWS = DATA.rows * np.linspace(0.5, 2, len(DATA.rows), dtype=np.float32)[:, None]


@pytest.fixture
def instantiate(database, tmp_path, monkeypatch):
    """Lays the folder out as in ann-benchmarks, whose base class has nothing that PgAnn uses."""
    algorithms = tmp_path / "ann_benchmarks/algorithms"
    shutil.copytree(FOLDER, algorithms / "pg_ann")
    (algorithms / "base").mkdir()
    (algorithms / "base/module.py").write_text("class BaseANN: pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ANN_CONNINFO", database.conninfo)

    def instantiate(algorithm, metric):
        (group,) = algorithm["run_groups"].values()
        module = importlib.import_module(f"{algorithm['module']}.module")
        base = [metric if value == "@metric" else value for value in algorithm["base_args"]]
        return getattr(module, algorithm["constructor"])(*base, *group["args"])

    return instantiate


def recall_of(subject, due):
    """Single queries and a batch must both reach it."""
    single = [subject.query(query, 10) for query in DATA.queries]
    subject.batch_query(DATA.queries, 10)
    return min(truth.recall(np.array(ids), due) for ids in (single, subject.get_batch_results()))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: algorithm["name"])
def test_run(database, instantiate, algorithm, metric):
    subject = instantiate(algorithm, metric)
    assert subject.get_memory_usage() == 0
    subject.fit(ROWS)
    assert subject.get_memory_usage() > 100

    due = truth.nearest(ROWS, DATA.queries, METRICS[metric])
    (group,) = algorithm["run_groups"].values()
    if "query_args" in group:
        targets, recalls, names = group["query_args"][0], [], set()
        for target in targets:
            subject.set_query_arguments(target)
            recalls.append(recall_of(subject, due))
            names.add(str(subject))
        assert recalls[0] < recalls[-1]
        assert recalls[-1] >= 0.98
        assert len(names) == len(targets)
    else:
        assert recall_of(subject, due) == 1
    plans = database.searches()
    assert len(plans) > len(DATA.queries)
    assert all("Index Scan using ann_benchmarks_" in plan for plan in plans)

    subject.done()
    with database.cluster.connect(database.name) as db:
        assert scalar(db, "SELECT count(*) FROM pg_stat_user_tables") == 0


def test_unknown_metric(instantiate):
    with pytest.raises(ValueError, match="euclidean or angular, not jaccard"):
        instantiate(ALGORITHMS[0], "jaccard")
