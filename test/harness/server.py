"""`make start`, `make psql` and `make stop`: a server that outlives the command."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from harness.cluster import Cluster
from harness.installation import build_dir
from harness.process import run_main
from harness.sandbox import Sandbox


def link() -> Path:
    """Points to the cluster's folder, which is outside the checkout."""
    return build_dir() / "server"


def existing_cluster() -> Cluster | None:
    folder = link().resolve()
    # Once the system has cleared its temporary files, anybody can reuse the name.
    if not (folder / "data/PG_VERSION").exists() or folder.parent.stat().st_uid != os.geteuid():
        return None
    return Cluster(Sandbox(folder.parent), folder)


def start() -> Cluster:
    """Restarts a running server, so that it has the current build. Its data stays."""
    cluster = existing_cluster()
    if cluster is None:
        cluster = Cluster.create(Sandbox.install(Sandbox.make_folder()))
        link().unlink(missing_ok=True)
        link().symlink_to(cluster.folder)
    else:
        cluster.stop()
        Sandbox.install(cluster.sandbox.folder)
    cluster.start(detach=True)
    cluster.execute("CREATE EXTENSION IF NOT EXISTS ann CASCADE")
    return cluster


def psql(arguments: list[str]) -> None:
    cluster = existing_cluster()
    if cluster is None or not cluster.is_running():
        cluster = start()
    program = cluster.sandbox.installation.bindir / "psql"
    os.execve(program, [str(program), *arguments], cluster.environment())


def stop(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="make stop")
    parser.add_argument("--delete", action="store_true", help="delete the server's data too")
    delete = parser.parse_args(arguments).delete
    cluster = existing_cluster()
    if cluster is None:
        print("No server is running.")
        return
    cluster.stop()
    if delete:
        shutil.rmtree(cluster.sandbox.folder)
        link().unlink()
    print("Stopped and deleted." if delete else f"Stopped. The data stays in {cluster.data_dir}.")


def main() -> None:
    command, *arguments = sys.argv[1:]
    if command == "start":
        cluster = start()
        print(f"The server is running and logs to {cluster.log_path}. Connect with:")
        print(cluster.conninfo())
    else:
        {"psql": psql, "stop": stop}[command](arguments)


if __name__ == "__main__":
    run_main(main)
