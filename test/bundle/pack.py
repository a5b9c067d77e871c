"""Writes the bundle: a zip file that Python runs, holding run.py and several .tar.xz parts.

Parts are compressed and unpacked side by side, and those that have not changed come from a cache.
"""

import hashlib
import importlib.util
import io
import shutil
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from harness import datasets
from harness.installation import ROOT, Installation, build_dir, staged_files
from harness.process import HarnessError, core_count, output_of, run_main
from harness.progress import step

# From a path in the bundle to the file that goes there.
Files = dict[str, Path]

CACHE = ROOT / "build/bundle-cache"
PYTHON_PACKAGES = [
    "psycopg",
    "psycopg_c",
    "psycopg_binary",
    "typing_extensions",
    "xdist",
    "execnet",
]
SOURCES = ["README.md", "docs", "pyproject.toml", "sql", "expected", "specs", "test"]
FASHION_LICENCE = Path("/usr/share/doc/dataset-fashion-mnist/copyright")


def files_under(path: Path, name: str) -> Files:
    if path.is_file():
        return {name: path}
    found = (file for file in path.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {f"{name}/{file.relative_to(path)}": file for file in found}


def server_files(installation: Installation) -> Files:
    files = installation.runtime_files()
    return {f"postgres/{path.relative_to(installation.prefix)}": path for path in files}


def python_files() -> Files:
    """The host has NumPy, Matplotlib and pytest, but no PostgreSQL driver or pytest plugin."""
    files: Files = {}
    for name in PYTHON_PACKAGES:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            origin = Path(spec.origin)
            path = origin.parent if spec.submodule_search_locations else origin
            for part in (path, path.with_name(f"{name}.libs")):
                files |= files_under(part, f"python/{part.name}")
    # Under another version of Python, a folder of these would be taken for the compiled module.
    return {name: path for name, path in files.items() if path.suffix != ".pxd"}


def ann_files() -> Files:
    files = {f"build/stage/{path.parent.name}/{path.name}": path for path in staged_files()}
    for name in ("unit", "bench-client", "bench-engine"):
        files |= files_under(build_dir() / name, f"build/{name}")
    for name in SOURCES:
        files |= files_under(ROOT / name, name)
    return files


def fashion_files() -> Files:
    found = (datasets.fashion_file(part) for part in ("train", "t10k"))
    files = {f"fashion/{path.stem}": path for path in found if path}
    return files | files_under(FASHION_LICENCE, "fashion/copyright")


def stripped(path: Path, strip: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output_of([strip, "--strip-unneeded", path, "-o", Path(folder) / "stripped"])
        return (Path(folder) / "stripped").read_bytes()


def content(name: str, path: Path, strip: str) -> bytes:
    if name.startswith("fashion/") and path.suffix == ".gz":
        return datasets.fashion_bytes(path.name.split("-")[0])
    data = path.read_bytes()
    # ann keeps its symbols, for the reports of sanitizers and debuggers.
    is_foreign_binary = data.startswith(b"\x7fELF") and not name.startswith("build/")
    return stripped(path, strip) if is_foreign_binary else data


def compress(files: Files, target: Path, strip: str, preset: Literal[1, 6]) -> None:
    unfinished = target.with_suffix(".unfinished")
    with tarfile.open(unfinished, "w:xz", preset=preset) as archive:
        for name, path in sorted(files.items()):
            data = content(name, path, strip)
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755 if path.stat().st_mode & 0o100 else 0o644
            archive.addfile(member, io.BytesIO(data))
    unfinished.rename(target)


def cached_part(part: str, files: Files, strip: str) -> Path:
    stamps = [(name, path.stat().st_size, path.stat().st_mtime) for name, path in files.items()]
    key = hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()[:16]
    target = CACHE / f"{part}-{key}.tar.xz"
    if not target.exists():
        for stale in CACHE.glob(f"{part}-*"):
            stale.unlink()
        compress(files, target, strip, 1 if part == "ann" else 6)
    return target


def all_parts(installation: Installation) -> dict[str, Files]:
    server = server_files(installation)
    parts = {"ann": ann_files(), "python": python_files()}
    for library in ("libopenblas", "libicu"):
        parts[library] = {name: server.pop(name) for name in list(server) if library in name}
    parts["postgres"] = server
    if datasets.has_fashion():
        parts["fashion"] = fashion_files()
    else:
        print("Fashion-MNIST is not installed, so the bundle goes without it.")
    return parts


def find_strip(installation: Installation) -> str:
    folders = installation.environment()["PATH"]
    for name in ("x86_64-conda-linux-gnu-strip", "strip"):
        if found := shutil.which(name, path=folders):
            return found
    raise HarnessError("A bundle needs the program strip, from binutils.")


def main() -> None:
    target = Path(sys.argv[1])
    installation = Installation.chosen()
    parts, strip = all_parts(installation), find_strip(installation)
    CACHE.mkdir(parents=True, exist_ok=True)
    with step("Compressing what has changed"), ThreadPoolExecutor(core_count()) as pool:
        archives = list(pool.map(lambda part: cached_part(part, parts[part], strip), parts))
    with zipfile.ZipFile(target, "w") as bundle:
        bundle.write(Path(__file__).with_name("run.py"), "__main__.py")
        for archive in archives:
            bundle.write(archive, archive.name)
    print(f"Wrote {target}, {target.stat().st_size / 2**20:.1f} MiB. Run: python3 {target} --help")


if __name__ == "__main__":
    run_main(main)
