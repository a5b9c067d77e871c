"""Which files make up PostgreSQL, pgvector and ann, and where they are."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness.process import HarnessError, output_of

ROOT = Path(__file__).resolve().parents[2]

PROGRAMS = (
    "initdb pg_basebackup pg_config pg_controldata pg_ctl pg_dump pg_dumpall pg_resetwal "
    "pg_checksums pg_upgrade pg_restore pg_rewind pg_waldump pgbench postgres psql vacuumdb"
)
TEST_DRIVERS = "regress/pg_regress isolation/pg_isolation_regress isolation/isolationtester"
SHARED_FOLDERS = "extension timezone timezonesets tsearch_data zoneinfo"


def build_dir() -> Path:
    """Where dev.mk put the staged extension, the unit programs and the benchmark's client."""
    environment_name = Path(sys.prefix).name
    default = ROOT / "build" / environment_name.replace("env", "dev")
    return Path(os.environ.get("ANN_BUILD_DIR", default))


def staged_files() -> list[Path]:
    """What `make install` installs."""
    return sorted(path for path in (build_dir() / "stage").rglob("*") if path.is_file())


def is_ann_file(path: Path) -> bool:
    return path.name.startswith(("ann.", "ann-"))


class Installation:
    """A PostgreSQL installation, as its pg_config describes it."""

    def __init__(self, pg_config: Path) -> None:
        values = dict(re.findall(r"^(\S+) = (.*)$", output_of([pg_config]), re.MULTILINE))
        folders = [Path(values[name]) for name in ("BINDIR", "LIBDIR", "PKGLIBDIR", "SHAREDIR")]
        folders.append(Path(values["PGXS"]).parents[1] / "test")
        # Other builds find their files from where they are. conda's keep the paths of the place
        # where they were installed, and only BINDIR follows a move.
        self.fixed_prefix = folders[1].parent if "conda-prefix" in values["CFLAGS"] else None
        if self.fixed_prefix is not None:
            moved = folders[0].parent
            folders[1:] = [moved / path.relative_to(self.fixed_prefix) for path in folders[1:]]
        self.bindir, self.libdir, self.pkglibdir, self.sharedir, self.drivers_dir = folders
        self.prefix = Path(os.path.commonpath(folders))

    @classmethod
    def chosen(cls) -> "Installation":
        """The one that dev.mk names, or else the one beside this Python."""
        pg_config = Path(os.environ.get("ANN_PG_CONFIG", Path(sys.prefix) / "bin/pg_config"))
        if not pg_config.exists():
            raise HarnessError(f"{pg_config} does not exist. Run this through make.")
        installation = cls(pg_config)
        if not (installation.sharedir / "extension/vector.control").exists():
            raise HarnessError(f"The PostgreSQL of {pg_config} lacks pgvector. Install it there.")
        return installation

    def runtime_files(self) -> list[Path]:
        """What a server needs to run, apart from ann and the system's libraries."""
        binaries = self._programs() + self._modules()
        libraries = self.libraries_of(binaries + staged_files())
        files = {*binaries, *libraries, *self._shared_files()}
        return sorted(path for path in files if path.is_file() and not is_ann_file(path))

    def destination_of(self, staged: Path) -> Path:
        is_script = staged.parent.name == "extension"
        return (self.sharedir / "extension" if is_script else self.pkglibdir) / staged.name

    def libraries_of(self, binaries: list[Path]) -> list[Path]:
        """The installation's own libraries that these files load."""
        if (self.libdir / "libc.so.6").exists():
            return []
        # ldd fails on files that are not programs, after listing the rest.
        listing = subprocess.run(
            ["ldd", *binaries], env=self.environment(), capture_output=True, text=True, check=False
        )
        names = set(re.findall(r"^\s+(\S+) =>", listing.stdout, re.MULTILINE))
        return [self.libdir / name for name in sorted(names) if (self.libdir / name).exists()]

    def environment(self) -> dict[str, str]:
        """For its programs. The user's PG variables could point them at another cluster."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        inherited = variables.get
        search_paths = {
            "PATH": [str(self.bindir), inherited("PATH")],
            "LD_LIBRARY_PATH": [
                str(self.libdir),
                inherited("LD_LIBRARY_PATH"),
                inherited("ANN_LIBRARY_PATH"),
            ],
        }
        for name, folders in search_paths.items():
            variables[name] = os.pathsep.join(filter(None, folders))
        return variables

    def _programs(self) -> list[Path]:
        programs = [self.bindir / name for name in PROGRAMS.split()]
        return programs + [self.drivers_dir / name for name in TEST_DRIVERS.split()]

    def _modules(self) -> list[Path]:
        # conda keeps modules among all other libraries. The JIT would bring in all of LLVM.
        found = self.pkglibdir.glob("*.so")
        modules = [path for path in found if not path.name.startswith(("lib", "llvmjit"))]
        return [*modules, self.pkglibdir / "libpqwalreceiver.so"]

    def _shared_files(self) -> list[Path]:
        folders = [self.sharedir / name for name in SHARED_FOLDERS.split()]
        return [*self.sharedir.iterdir(), *(path for top in folders for path in top.rglob("*"))]


def cuda_library() -> Path:
    for path in staged_files():
        if path.name == "ann-cuda.so":
            return path
    raise HarnessError("ann was built without nvcc, so it has no GPU device.")
