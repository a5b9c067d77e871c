"""pgvector's metrics and formats, and loading tables through binary COPY."""

import select
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.cluster import Cluster, Connection
from harness.datasets import Vectors
from harness.process import core_count

OPERATORS = {"l2": "<->", "ip": "<#>", "cosine": "<=>"}
ELEMENT_FORMATS = {"vector": ">f4", "halfvec": ">f2"}

COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
COPY_TRAILER = struct.pack(">h", -1)
COPY_CHUNK_BYTES = 1 << 19


def literal(vector: Vectors) -> str:
    """The text form, with enough digits to give back the same float32 values."""
    return "[" + ",".join(f"{value:.9g}" for value in vector.tolist()) + "]"


def wire_format(width: int, type_name: str) -> np.dtype[np.void]:
    element = ELEMENT_FORMATS[type_name]
    return np.dtype([("width", ">i2"), ("unused", ">i2"), ("elements", element, (width,))])


def to_wire(vectors: Vectors, type_name: str) -> NDArray[Any]:
    """One record a vector, as the type's receive function reads it."""
    records = np.zeros(len(vectors), wire_format(vectors.shape[1], type_name))
    records["width"] = vectors.shape[1]
    records["elements"] = vectors
    return records


def copy_tuples(vectors: Vectors, first_id: int, type_name: str) -> bytes:
    value = wire_format(vectors.shape[1], type_name)
    layout = [("fields", ">i2"), ("id_bytes", ">i4"), ("id", ">i4"), ("bytes", ">i4"), ("v", value)]
    tuples = np.zeros(len(vectors), layout)
    tuples["fields"], tuples["id_bytes"], tuples["bytes"] = 2, 4, value.itemsize
    tuples["id"] = np.arange(first_id, first_id + len(vectors))
    tuples["v"]["width"] = vectors.shape[1]
    tuples["v"]["elements"] = vectors
    return tuples.tobytes()


def drain(connection: Connection) -> None:
    """Waits until all is sent. libpq moves its whole backlog at every write, which is quadratic."""
    writable = select.poll()
    writable.register(connection.fileno(), select.POLLOUT | select.POLLIN)
    while connection.pgconn.flush():
        writable.poll()
        connection.pgconn.consume_input()


def copy_rows(
    connection: Connection,
    vectors: Vectors,
    *,
    table: str = "items",
    type_name: str = "vector",
    first_id: int = 0,
) -> None:
    """Appends to the columns `id integer` and `v`, with ids that count up."""
    step = max(1, COPY_CHUNK_BYTES // (4 * vectors.shape[1]))
    with connection.cursor().copy(f"COPY {table} (id, v) FROM STDIN (FORMAT binary)") as copy:
        copy.write(COPY_HEADER)
        for start in range(0, len(vectors), step):
            copy.write(copy_tuples(vectors[start : start + step], first_id + start, type_name))
            drain(connection)
        copy.write(COPY_TRAILER)


def copy_rows_in_parallel(cluster: Cluster, vectors: Vectors, type_name: str = "vector") -> None:
    """Fills the table `items` through one connection a core."""
    share = -(-len(vectors) // core_count())

    def copy_share(start: int) -> None:
        with cluster.connect() as connection:
            rows = vectors[start : start + share]
            copy_rows(connection, rows, type_name=type_name, first_id=start)

    with ThreadPoolExecutor(core_count()) as pool:
        list(pool.map(copy_share, range(0, len(vectors), share)))
