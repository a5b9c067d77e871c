"""`make test`: the unit programs, the pg_regress and isolation cases, and the cluster tests."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from harness.cluster import Cluster
from harness.installation import ROOT, Installation, build_dir, cuda_library
from harness.process import HarnessError, run_main


def unit_command(program: Path, options: argparse.Namespace) -> list[str | Path]:
    command: list[str | Path] = [program]
    if options.device == "gpu":
        command += ["--gpu", cuda_library()]
    if options.sanitizer:
        # The programs provoke failed allocations, which are API errors.
        flags = ["--error-exitcode=1", "--report-api-errors=no", f"--tool={options.sanitizer}"]
        command[:0] = ["compute-sanitizer", *flags]
    return [*command, *options.rest]


def run_unit(options: argparse.Namespace) -> bool:
    names = options.only or sorted({path.parent.name for path in ROOT.glob("test/unit/*/*.c")})
    environment = Installation.chosen().environment()
    passed = bool(names)
    for name in names:
        command = unit_command(build_dir() / "unit" / name, options)
        print(shlex.join(map(str, command)))
        if shutil.which(command[0]) is None:
            raise HarnessError(f"There is no program {command[0]}.")
        passed &= subprocess.run(command, env=environment, check=False).returncode == 0
    return passed


def run_regress(options: argparse.Namespace) -> bool:
    cases = [path.stem for path in ROOT.glob("sql/*.sql") if not path.name.startswith("ann--")]
    return run_cases("regress/pg_regress", ROOT, options.only or sorted(cases), options.device)


def run_isolation(options: argparse.Namespace) -> bool:
    folder = ROOT / "test/isolation"
    cases = options.only or sorted(path.stem for path in folder.glob("specs/*.spec"))
    return run_cases("isolation/pg_isolation_regress", folder, cases, options.device)


def run_cases(driver: str, folder: Path, cases: list[str], device: str) -> bool:
    output = build_dir() / Path(driver).parent
    output.mkdir(exist_ok=True)
    with Cluster.temporary({"ann.device": device, "fsync": "off"}) as cluster:
        installation = cluster.sandbox.installation
        command = [
            str(installation.drivers_dir / driver),
            *(f"--bindir={installation.bindir}", f"--inputdir={folder}", f"--outputdir={output}"),
            *("--dbname=contrib_regression", "--load-extension=vector", "--load-extension=ann"),
        ]
        done = subprocess.run(command + cases, env=cluster.environment(), cwd=folder, check=False)
        if done.returncode != 0:
            differences = output / "regression.diffs"
            print(differences.read_text()[:6000] if differences.exists() else "")
            print(f"The server's log ends:\n{cluster.log()[-2000:]}")
    return done.returncode == 0 and bool(cases)


def run_cluster(options: argparse.Namespace) -> bool:
    files = [f"test/cluster/test_{name}.py" for name in options.only] or ["test/cluster"]
    command = [sys.executable, "-m", "pytest", *files, f"--device={options.device}"]
    environment = dict(os.environ)
    # A test spends a third of its time waiting. Tests of memory need a GPU to themselves.
    if options.device == "cpu":
        command += ["--numprocesses=2", "--dist=worksteal"]
        # NumPy's idle threads spin on the cores that the servers need.
        environment["OPENBLAS_NUM_THREADS"] = "1"
    command += options.rest
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as pytest:
        try:
            return pytest.wait() == 0
        except KeyboardInterrupt:
            # Each worker must be told, since one that pytest kills leaves its servers running.
            os.killpg(pytest.pid, signal.SIGTERM)
            pytest.wait()
            raise


SUITES: dict[str, Callable[[argparse.Namespace], bool]] = {
    "unit": run_unit,
    "regress": run_regress,
    "isolation": run_isolation,
    "cluster": run_cluster,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="test",
        allow_abbrev=False,
        epilog="Other options go to the suite's own program, such as -k and -x to pytest.",
    )
    parser.add_argument("suite", nargs="?", choices=["all", *SUITES], default="all")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument(
        "--only",
        type=lambda names: names.split(","),
        default=[],
        help="unit programs, pg_regress cases or cluster test files, such as data,queries",
    )
    parser.add_argument(
        "--sanitizer",
        choices=["memcheck", "racecheck", "initcheck", "synccheck"],
        help="run the unit programs under this tool of compute-sanitizer",
    )
    options, rest = parser.parse_known_args()
    options.rest = rest
    if options.suite == "all" and (rest or options.only):
        parser.error("name the suite that these options are for")
    return options


def main() -> int:
    options = parse_options()
    verdicts = []
    for name in SUITES if options.suite == "all" else [options.suite]:
        print(f"== {name} tests on the {options.device.upper()}")
        started = time.monotonic()
        verdicts.append((name, SUITES[name](options), time.monotonic() - started))
    for name, passed, seconds in verdicts:
        print(f"{name}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    return 0 if all(passed for _, passed, _ in verdicts) else 1


if __name__ == "__main__":
    run_main(main)
