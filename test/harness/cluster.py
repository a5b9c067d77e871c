"""One PostgreSQL cluster in a sandbox."""

import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from harness.process import HarnessError, output_of
from harness.sandbox import Sandbox, server_account

Connection = psycopg.Connection[tuple[Any, ...]]
Settings = Mapping[str, object]

SUPERUSER = "postgres"
PORT = 5432
SANITIZER_REPORT = re.compile(r"(ERROR: AddressSanitizer|\S+: runtime error:)(.*\n){1,60}")
# PostgreSQL frees little before it exits, and tests make the engine crash and run out of memory.
SANITIZER_OPTIONS = "detect_leaks=0:handle_segv=0:allocator_may_return_null=1"


def wait_until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise HarnessError(f"Waited {seconds} s in vain until {what}.")
        time.sleep(0.01)


def scalar(connection: Connection, query: str, *parameters: object) -> Any:  # noqa: ANN401
    """The first column of the first row."""
    return connection.execute(query, parameters or None).fetchall()[0][0]


class Cluster:
    """Listens only on a socket in a folder that no other account can enter.

    Leaving a `with` block stops the cluster and deletes it.
    """

    def __init__(self, sandbox: Sandbox, folder: Path) -> None:
        self.sandbox = sandbox
        self.folder = folder
        self.data_dir = folder / "data"
        self.log_path = folder / "server.log"
        self._postmaster: subprocess.Popen[bytes] | None = None

    @classmethod
    def create(cls, sandbox: Sandbox, settings: Settings | None = None) -> "Cluster":
        """A new cluster, not yet started."""
        cluster = cls(sandbox, sandbox.make_server_folder())
        cluster.run(
            *("initdb", "--no-sync", "--no-locale", "--encoding=UTF8", f"--username={SUPERUSER}"),
            *("--auth-local=trust", "--auth-host=reject"),
        )
        cluster.configure({"listen_addresses": "", "port": PORT, **(settings or {})})
        return cluster

    @classmethod
    @contextmanager
    def temporary(cls, settings: Settings | None = None) -> Iterator["Cluster"]:
        """A running cluster in a sandbox of its own."""
        with Sandbox.temporary() as sandbox, cls.create(sandbox, settings) as cluster:
            cluster.start()
            yield cluster

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("immediate")
        # A query outlasts an engine that a sanitizer has ended, so only the log tells.
        report = self.log_path.exists() and SANITIZER_REPORT.search(self.log())
        shutil.rmtree(self.folder)
        if report:
            raise HarnessError(f"A sanitizer reported:\n{report[0]}")

    def conninfo(self, database: str = "postgres", user: str = SUPERUSER) -> str:
        return make_conninfo(host=str(self.folder), port=PORT, user=user, dbname=database)

    def connect(self, database: str = "postgres", user: str = SUPERUSER) -> Connection:
        """In autocommit mode. A statement is prepared only when the caller asks."""
        conninfo = self.conninfo(database, user)
        return psycopg.connect(conninfo, autocommit=True, prepare_threshold=2**62)

    def execute(self, statement: str, database: str = "postgres") -> None:
        with self.connect(database) as connection:
            connection.execute(statement)

    def environment(self) -> dict[str, str]:
        """Points PostgreSQL's programs at this cluster."""
        return self.sandbox.installation.environment() | {
            "PGDATA": str(self.data_dir),
            "PGHOST": str(self.folder),
            "PGPORT": str(PORT),
            "PGUSER": SUPERUSER,
        }

    def run(self, program: str, *arguments: str | Path, input: str = "") -> str:
        """Runs one of PostgreSQL's programs as the cluster's owner, and returns its output."""
        return output_of([self._program(program), *arguments], input=input, **self._as_owner())

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def configure(self, settings: Settings) -> None:
        """Takes effect at the next start or reload."""
        with (self.data_dir / "postgresql.conf").open("a") as file:
            for name, value in settings.items():
                quoted = str(value).replace("\\", "\\\\").replace("'", "''")
                file.write(f"{name} = '{quoted}'\n")

    def start(self, *, detach: bool = False) -> None:
        """Unless detached, the server is in this process group and is interrupted with it."""
        with self.log_path.open("ab") as log:
            postmaster = self._postmaster = subprocess.Popen(
                self._server_command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=detach,
                **self._as_owner(),
            )
        wait_until(lambda: self._has_started(postmaster), "the server started")

    def is_running(self) -> bool:
        if self._postmaster is not None:
            return self._postmaster.poll() is None
        command = [str(self._program("pg_ctl")), "status"]
        status = subprocess.run(command, capture_output=True, check=False, **self._as_owner())
        return status.returncode == 0

    def stop(self, mode: str = "fast") -> None:
        if self.is_running():
            try:
                self.run("pg_ctl", "stop", "--mode", mode, "--timeout=300")
            except HarnessError:
                # Ctrl-C reaches the server too, so it may have ended first.
                if self._pid_file_lines():
                    raise
        if self._postmaster is not None:
            self._postmaster.wait()

    def restart(self, settings: Settings | None = None) -> None:
        self.stop()
        self.configure(settings or {})
        self.start()

    def crash(self) -> None:
        """Stops without a checkpoint, and starts again through recovery."""
        self.stop("immediate")
        self.start()

    def reload(self, settings: Settings) -> None:
        """Returns once new connections have the settings."""
        before = self._configuration_time()
        self.configure(settings)
        self.run("pg_ctl", "reload")
        wait_until(lambda: self._configuration_time() != before, "the server reloaded")

    def standby(self, settings: Settings | None = None) -> "Cluster":
        """A running hot standby that streams from this cluster."""
        standby = Cluster(self.sandbox, self.sandbox.make_server_folder())
        # Without a slot, a standby that falls behind may never get the WAL that it lacks.
        slot = re.sub(r"\W", "_", standby.folder.name)
        standby.run(
            *("pg_basebackup", "--pgdata", standby.data_dir, "--dbname", self.conninfo()),
            *("--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
            *("--create-slot", "--slot", slot),
        )
        standby.configure(settings or {})
        standby.start()
        return standby

    def catch_up_with(self, primary: "Cluster") -> None:
        """Waits until this standby has replayed all that the primary has done so far."""
        with primary.connect() as source, self.connect() as replica:
            # A commit flushes what VACUUM and others without a transaction id have logged.
            target = scalar(source, "SELECT pg_logical_emit_message(true, 'catch up', '')")
            replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
            wait_until(lambda: scalar(replica, replayed, target), "the standby caught up")

    def promote(self) -> None:
        self.run("pg_ctl", "promote")

    def set_checksums(self, *, enabled: bool) -> None:
        """Of a stopped cluster."""
        if enabled == bool(re.search(r"checksum version: +0", self.run("pg_controldata"))):
            self.run("pg_checksums", "--enable" if enabled else "--disable", "--no-sync")

    def _server_command(self) -> list[str | Path]:
        return [self._program("postgres"), "-k", self.folder]

    def _program(self, name: str) -> Path:
        return self.sandbox.installation.bindir / name

    def _as_owner(self) -> dict[str, Any]:
        own = {"HOME": str(self.folder), "TMPDIR": str(self.folder), "LC_ALL": "C"}
        if self.sandbox.sanitizer:
            own |= {"LD_PRELOAD": self.sandbox.sanitizer, "ASAN_OPTIONS": SANITIZER_OPTIONS}
        return {"cwd": self.folder, "env": self.environment() | own, **server_account()}

    def _pid_file_lines(self) -> list[str]:
        try:
            return (self.data_dir / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return []

    def _has_started(self, postmaster: "subprocess.Popen[bytes]") -> bool:
        if postmaster.poll() is not None:
            raise HarnessError(f"The server did not start:\n{self.log()[-2000:]}")
        lines = [line.strip() for line in self._pid_file_lines()]
        return lines[:1] == [str(postmaster.pid)] and lines[-1] == "ready"

    def _configuration_time(self) -> str:
        with self.connect() as connection:
            return str(scalar(connection, "SELECT pg_conf_load_time()::text"))
