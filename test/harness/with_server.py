"""Runs a command against a new server, which goes when the command ends."""

import argparse
import subprocess

from harness.cluster import Cluster
from harness.process import run_main


def main() -> int:
    parser = argparse.ArgumentParser(prog="exec", description=__doc__)
    parser.add_argument("--set", action="append", default=[], help="a server setting: name=value")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command or not all("=" in setting for setting in options.set):
        parser.error("expected: [--set name=value]... command")
    with Cluster.temporary(dict(setting.split("=", 1) for setting in options.set)) as cluster:
        cluster.execute("CREATE EXTENSION ann CASCADE")
        status = subprocess.run(options.command, env=cluster.environment(), check=False).returncode
        print(f"The server's log ends:\n{cluster.log()[-2000:]}")
    return status


if __name__ == "__main__":
    run_main(main)
