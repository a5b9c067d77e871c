"""The server that is measured: its settings, its table and its description."""

import os
import platform
import re
from pathlib import Path

from bench import batches, filters
from bench.options import PEER, Options
from harness.cluster import Cluster, Connection, scalar
from harness.datasets import Dataset
from harness.process import core_count
from harness.vectors import copy_rows_in_parallel

MEGABYTE = 1 << 20
# Only while the table is filled.
LOADING_SETTINGS = {"fsync": "off", "wal_init_zero": "off"}


def graph_megabytes(rows: int, width: int) -> int:
    """Enough for pgvector to build its graph in memory."""
    return int(1.1 * rows * (4 * width + 1024)) // MEGABYTE + 64


def shared_buffers(rows: int, width: int) -> str:
    """Enough for the table and the largest index, up to a third of the machine."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MEGABYTE
    return f"{min(3 * graph_megabytes(rows, width), memory // 3)}MB"


def common_settings(shape: tuple[int, ...], device: str, methods: list[str]) -> dict[str, object]:
    """For every benchmark, given the rows and width of its largest table."""
    values: dict[str, object] = {
        "ann.device": device,
        "shared_buffers": shared_buffers(*shape),
        "max_worker_processes": core_count() + 8,
        # Nothing runs in the background of a measurement.
        "autovacuum": "off",
        "checkpoint_timeout": "1d",
        "max_wal_size": "1TB",
    }
    if PEER in methods:
        # Taken from the server's own segment, since /dev/shm may be too small for the graph.
        values["min_dynamic_shared_memory"] = f"{graph_megabytes(*shape) + 128}MB"
    return values


def settings(dataset: Dataset, options: Options) -> dict[str, object]:
    values = common_settings(dataset.rows.shape, options.device, options.methods)
    values["max_connections"] = max(options.clients) + core_count() + 20
    return values | LOADING_SETTINGS | dict(options.set)


def load_table(cluster: Cluster, dataset: Dataset, options: Options) -> None:
    extension = "vector" if options.methods == [PEER] else "ann CASCADE"
    cluster.execute(f"CREATE EXTENSION {extension}")
    columns = f"id integer, v {options.type}({dataset.rows.shape[1]})"
    columns += filters.columns(dataset) if options.filters else ""
    cluster.execute(f"CREATE TABLE items ({columns})")
    copy_rows_in_parallel(cluster, dataset.rows, options.type)
    if options.filters:
        cluster.execute(filters.INDEXES)
    if options.batch:
        batches.load_queries(cluster, dataset, options.type, options.batch)
    # Or else the first scan would pay for setting hint bits.
    cluster.execute("VACUUM (FREEZE, ANALYZE) items")
    cluster.execute("CHECKPOINT")
    os.sync()


def restore_durability(cluster: Cluster, options: Options) -> None:
    cluster.reload(dict.fromkeys(LOADING_SETTINGS, "on") | dict(options.set))


def read_whole_table(cluster: Cluster) -> None:
    """Brings the table back into shared buffers after a restart."""
    cluster.execute("CREATE EXTENSION IF NOT EXISTS pg_prewarm")
    cluster.execute(
        "SELECT pg_prewarm(part) FROM pg_class, unnest(ARRAY[oid, reltoastrelid]) AS part "
        "WHERE relname = 'items' AND part <> 0"
    )


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def describe(connection: Connection, options: Options) -> list[str]:
    """This also starts ann's engine, which is thus not part of a build's time."""
    machine = f"{core_count()} cores of {processor_name()}"
    if options.methods != [PEER]:
        machine += scalar(
            connection, "SELECT '; ann on the ' || kind || ' device, ' || name FROM ann_devices"
        )
    pgvector = scalar(connection, "SELECT extversion FROM pg_extension WHERE extname = 'vector'")
    names = dict.fromkeys(["server_version", "shared_buffers", "fsync", *dict(options.set)])
    values = [f"{name} {scalar(connection, 'SELECT current_setting(%s)', name)}" for name in names]
    return [machine, ", ".join([f"pgvector {pgvector}", *values])]
