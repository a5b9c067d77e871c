"""usage: python3 ann-bundle.pyz COMMAND [OPTIONS]

  test    the tests: test [unit | regress | isolation | cluster] [--device gpu]
  bench   the benchmark
  engine  the benchmark of the engine alone, beside cuVS
  inserts the benchmark of inserts
  busy    the benchmark of searches beside writes and builds
  survey  the benchmark over sizes, widths and limits
  classes the benchmark over types and metrics
  demo    the demo
  exec    any command, with PGHOST and PATH set for a new server: exec [--set a=b] psql -f x.sql

Each takes --help. The host needs Python 3.10 or later with NumPy, Matplotlib and pytest.
"""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODULES = {
    "test": "harness.suite",
    "bench": "bench",
    "engine": "bench.engine",
    "inserts": "bench.inserts",
    "busy": "bench.busy",
    "survey": "bench.survey",
    "classes": "bench.classes",
    "demo": "harness.demo",
    "exec": "harness.with_server",
}
CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
# libpq and what it loads, which Python must prefer to the host's older copies.
CLIENT_LIBRARIES = "pq ssl crypto gssapi_krb5 krb5 k5crypto com_err keyutils ldap lber sasl2"


def unpack_part(bundle: Path, name: str, folder: Path) -> None:
    with (
        zipfile.ZipFile(bundle) as outer,
        outer.open(name) as stream,
        tarfile.open(fileobj=stream, mode="r|xz", bufsize=1 << 16) as part,
    ):
        for member in part:
            target = folder / member.name
            target.parent.mkdir(parents=True, exist_ok=True)
            data = part.extractfile(member)
            assert data is not None
            with target.open("wb") as file:
                shutil.copyfileobj(data, file)
            target.chmod(member.mode)


def link_client_libraries(folder: Path) -> None:
    links = folder / "client-lib"
    links.mkdir()
    for name in CLIENT_LIBRARIES.split():
        for library in folder.glob(f"postgres/**/lib{name}*.so.*"):
            if not (links / library.name).exists():
                (links / library.name).symlink_to(".." / library.relative_to(folder))
    for libpq in list(links.glob("libpq.so.*")):
        (links / "libpq.so").symlink_to(libpq.name)


def unpack(bundle: Path) -> Path:
    """Into a folder beside the bundle, unless an earlier run has done so."""
    with zipfile.ZipFile(bundle) as outer:
        parts = [name for name in outer.namelist() if name.endswith(".tar.xz")]
    home = bundle.with_suffix("")
    folder = home / hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]
    if not folder.exists():
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        unfinished = Path(tempfile.mkdtemp(dir=home))
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(lambda name: unpack_part(bundle, name, unfinished), parts))
        link_client_libraries(unfinished)
        unfinished.rename(folder)
    return folder


def search_path(*folders: Path | str | None) -> str:
    return os.pathsep.join(str(folder) for folder in folders if folder)


def environment(folder: Path) -> dict[str, str]:
    inherited = os.environ.get
    variables = {
        "ANN_PG_CONFIG": str(next(folder.glob("postgres/**/pg_config"))),
        "ANN_BUILD_DIR": str(folder / "build"),
        # PyTorch must keep its own CUDA libraries, so only the harness's children get these.
        "ANN_LIBRARY_PATH": search_path("/usr/local/nvidia/lib64", CUDA_HOME / "lib64"),
        "LD_LIBRARY_PATH": search_path(folder / "client-lib", inherited("LD_LIBRARY_PATH")),
        "PATH": search_path(inherited("PATH"), CUDA_HOME / "bin"),
        "PYTHONPATH": search_path(folder / "test", folder / "python", inherited("PYTHONPATH")),
        "PYTHONUNBUFFERED": "1",
        # The host's plugins can take seconds to import.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "xdist.plugin",
    }
    if (folder / "fashion").exists():
        variables["ANN_FASHION_DIR"] = str(folder / "fashion")
    return os.environ | variables


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in MODULES:
        print(__doc__)
        sys.exit(0 if command in ("-h", "--help") else 2)
    folder = unpack(Path(sys.argv[0]).resolve())
    arguments = [sys.executable, "-m", MODULES[command], *sys.argv[2:]]
    os.execve(sys.executable, arguments, environment(folder))


if __name__ == "__main__":
    main()
