"""Builds one index and measures it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from bench import batches, server
from bench.filters import FilterBench
from bench.load_generator import Load, LoadGenerator
from bench.memory import reporting_peaks
from bench.options import DEFAULT, EXACT_METHODS, PEER, VARIANTS, K, Options
from bench.report import number
from bench.results import NOT_PERSISTENT, MethodResult, Point, Run
from harness.cluster import Cluster, Connection, scalar
from harness.datasets import Dataset
from harness.plans import explain, scans_index
from harness.process import HarnessError, core_count
from harness.progress import step
from harness.truth import Ids
from harness.vectors import OPERATORS, literal

INDEX = "items_index"
PEER_OPTIONS = "m = 16, ef_construction = 64"
ENOUGH_PEER_RECALL = 0.99
# The share of a measurement's time that runs before it, uncounted.
LEAD_IN = 0.2


def timed(connection: Connection, statement: str) -> float:
    started = time.perf_counter()
    connection.execute(statement)
    return time.perf_counter() - started


def create_index(method: str, type_name: str, metric: str, index_options: str = "") -> str:
    fixed_options = {PEER: PEER_OPTIONS} | dict.fromkeys(EXACT_METHODS, "") | VARIANTS
    index_options = fixed_options.get(method, index_options)
    access_method = method.partition("-")[0]
    statement = f"CREATE INDEX {INDEX} ON items USING {access_method} (v {type_name}_{metric}_ops)"
    return statement + (f" WITH ({index_options})" if index_options else "")


@dataclass
class Sweep:
    cluster: Cluster
    dataset: Dataset
    metric: str
    true_ids: Ids
    options: Options
    run: Run
    save: Callable[[], None]
    filters: FilterBench | None

    def measure(self, method: str) -> None:
        result = MethodResult(method)
        self.run.methods.append(result)
        if method != PEER and not self.options.one_build:
            result.default_build_seconds = self._build(method, on_all_cores=False)
            self.cluster.execute(f"DROP INDEX {INDEX}")
        result.build_seconds = self._build(method, on_all_cores=True)
        result.index_megabytes = self._index_megabytes()
        result.first_query_ms = self._first_query_ms()
        self.save()
        self._sweep(result)
        if method not in VARIANTS:
            self._measure_other_shapes(method)
        if self.options.restart:
            self.cluster.restart()
            result.restart_query_ms = self._first_query_ms()
            server.read_whole_table(self.cluster)
        self.cluster.execute(f"DROP INDEX {INDEX}")

    def measure_scan(self) -> None:
        result = MethodResult("no index")
        clients = self.options.clients[:2]
        with self._connect(max(clients)) as load:
            load.begin_point("RESET ALL")
            result.points.append(self._measure_point(load, "sequential scan", clients))
        self.run.methods.append(result)

    def measure_filters(self, method: str) -> None:
        if self.filters:
            with step(f"Timing filters with {method}"):
                self.run.filters[method] = self.filters.measure(method)
            self.save()

    def _measure_other_shapes(self, method: str) -> None:
        if self.options.batch and method != PEER:
            with step(f"Timing {self.options.batch:,} searches in one statement"):
                result = batches.measure(
                    self.cluster, self.metric, self.true_ids, self.options.batch
                )
            self.run.batches[method] = result
        self.measure_filters(method)

    def _query(self, vector: str) -> str:
        return f"SELECT id FROM items ORDER BY v {OPERATORS[self.metric]} {vector} LIMIT {K}"

    def _connect(self, connections: int) -> LoadGenerator:
        options, queries = self.options, self.dataset.queries
        load = Load(self._query("$1"), queries, options.type, K, connections, options.threads)
        return LoadGenerator(self.cluster, load)

    def _sample_query(self) -> str:
        return self._query(f"'{literal(self.dataset.queries[-1])}'")

    def _build(self, method: str, *, on_all_cores: bool) -> float:
        statement = create_index(method, self.options.type, self.metric, self.options.index_options)
        how = f"{core_count()} processes" if on_all_cores else "default settings"
        with self.cluster.connect() as connection:
            connection.add_notice_handler(lambda notice: self._note(notice.message_primary or ""))
            if on_all_cores:
                self._give_all_cores(connection)
            title = f"Building {method} with {how}"
            with step(title, self._build_progress), self._peaks(connection, method, title):
                seconds = timed(connection, statement)
            connection.execute("ALTER TABLE items RESET (parallel_workers); CHECKPOINT")
        return seconds

    def _peaks(self, builder: Connection, method: str, title: str) -> AbstractContextManager[None]:
        if method == PEER or not self.options.memory:
            return nullcontext()
        return reporting_peaks(
            self.cluster, builder.info.backend_pid, lambda peaks: self._note(f"{title}, {peaks}.")
        )

    def _give_all_cores(self, connection: Connection) -> None:
        workers = core_count() - 1
        connection.execute(
            f"SET maintenance_work_mem = '{server.graph_megabytes(*self.dataset.rows.shape)}MB';"
            f"SET max_parallel_maintenance_workers = {workers};"
            f"SET max_parallel_workers = {workers};"
            # Else PostgreSQL goes by the heap, which is small when the vectors are TOASTed.
            f"ALTER TABLE items SET (parallel_workers = {workers})"
        )

    def _build_progress(self) -> str:
        with self.cluster.connect() as connection:
            query = "SELECT phase, tuples_done FROM pg_stat_progress_create_index"
            return "".join(f"{phase}, {rows:,} rows" for phase, rows in connection.execute(query))

    def _index_megabytes(self) -> float:
        with self.cluster.connect() as connection:
            return float(scalar(connection, f"SELECT pg_relation_size('{INDEX}')") / 2**20)

    def _first_query_ms(self) -> float:
        with self.cluster.connect() as connection:
            connection.execute("SET enable_seqscan = off")
            return 1e3 * timed(connection, self._sample_query())

    def _note(self, note: str) -> None:
        if note not in self.run.notes:
            self.run.notes.append(note)

    def _settings(self, method: str) -> dict[str, str]:
        """From each point's name to the statement that selects it."""
        if method == PEER:
            efforts = self.options.ef_search
            return {f"ef_search {ef}": f"SET hnsw.ef_search = {ef}" for ef in efforts}
        if method in EXACT_METHODS:
            return {"exact": "RESET ann.target_recall"}
        settings = {
            target if target == DEFAULT else f"target {target}": f"SET ann.target_recall = {target}"
            for target in self.options.targets
        }
        if method == "gpu_cagra":
            settings[NOT_PERSISTENT] = "RESET ann.target_recall; SET ann.persistent = off"
        return settings

    def _uses_index(self, setting: str) -> bool:
        """Whether both plans do that a prepared statement can get."""
        with self.cluster.connect() as connection:
            connection.execute(f"{setting}; PREPARE search AS {self._query('$1')}")
            custom = explain(connection, self._sample_query())
            connection.execute("SET plan_cache_mode = force_generic_plan")
            generic = explain(connection, f"EXECUTE search('{literal(self.dataset.queries[-1])}')")
        return scans_index(custom, INDEX) and scans_index(generic, INDEX)

    def _with_index_plan(self, method: str, setting: str) -> str:
        if self._uses_index(setting):
            return f"RESET enable_seqscan; {setting}"
        forced = f"SET enable_seqscan = off; {setting}"
        if not self._uses_index(forced):
            raise HarnessError(f"The planner does not use the {method} index.")
        self._note(f"The planner needed enable_seqscan = off to use {method}.")
        return forced

    def _sweep(self, result: MethodResult) -> None:
        options = self.options
        with self._connect(max(options.clients)) as load:
            for name, setting in self._settings(result.method).items():
                load.begin_point(self._with_index_plan(result.method, setting))
                if not result.points:
                    with step("Warming up"):
                        load.warm_up(max(options.clients), options.seconds)
                        load.warm_up(1, options.seconds / 2)
                result.points.append(self._measure_point(load, name, options.clients))
                self.save()
                if result.method == PEER and result.points[-1].recall >= ENOUGH_PEER_RECALL:
                    break

    def _measure_point(self, load: LoadGenerator, name: str, client_counts: list[int]) -> Point:
        runs = {}
        for clients in client_counts:
            load.run(clients, LEAD_IN * self.options.seconds)
            runs[clients] = load.run(clients, self.options.seconds)
        speeds = {clients: run.queries_per_second for clients, run in runs.items()}
        point = Point(name, *load.recall(self.true_ids), runs[1].median_ms, runs[1].p99_ms, speeds)
        by_clients = ", ".join(f"{clients}: {number(speed)}" for clients, speed in speeds.items())
        print(f"  {name}: recall {point.recall:.4f}; queries/s by clients {by_clients}")
        return point
