"""cuVS's IVF-RaBitQ, called as its other indexes are. Importing this needs nvcc."""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import cuvs
from cuvs.common.exceptions import CuvsException

from harness.process import output_of

SITE = Path(cuvs.__file__).parents[1]
HEADERS = [
    "libraft/include/rapids",
    *(f"{name}/include" for name in ("libcuvs", "libraft", "librmm", "libkvikio", "rapids_logger")),
]


def compile_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        output_of(
            [
                *(
                    "nvcc",
                    "-std=c++20",
                    "-shared",
                    "-Xcompiler=-fPIC",
                    "--expt-relaxed-constexpr",
                    "--extended-lambda",
                    "-arch=sm_80",
                ),
                *(f"-I{SITE / headers}" for headers in HEADERS),
                *(f"-L{SITE}/libcuvs/lib64", "-lcuvs", f"-L{SITE}/librmm/lib64", "-lrmm"),
                *(Path(__file__).with_suffix(".cu"), "-o", f"{folder}/rabitq.so"),
            ]
        )
        return ctypes.CDLL(f"{folder}/rabitq.so")


LIBRARY = compile_library()


def call(function: Any, *arguments: int) -> None:
    """Every argument is an address or a 64-bit number."""
    function.restype = ctypes.c_char_p
    if message := function(*map(ctypes.c_int64, arguments)):
        raise CuvsException(message.decode())


def build(n_lists: int, bits: int, rows: Any, resources: Any) -> int:
    index = ctypes.c_int64()
    call(
        LIBRARY.build,
        resources.get_c_obj(),
        rows.data.ptr,
        *rows.shape,
        n_lists,
        bits,
        ctypes.addressof(index),
    )
    return index.value


def search(n_probes: int, index: int, queries: Any, k: int, *outputs: Any, resources: Any) -> None:
    addresses = (output.data.ptr for output in outputs)
    call(
        LIBRARY.search,
        resources.get_c_obj(),
        index,
        n_probes,
        queries.data.ptr,
        *queries.shape,
        k,
        *addresses,
    )
