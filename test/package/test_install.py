"""`make test-package`: the last commit installs on Debian forky in each way that the manual has.

The systems cannot see this checkout or a GPU, and each loses its own copy of the source before the
main job runs.
"""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from harness.installation import ROOT
from harness.process import output_of
from package.debian import APT_INSTALL, System, layers_with, minimal_layers

VERSION = re.findall(r"default_version = '(.*)'", (ROOT / "ann.control").read_text())[0]
NAME = f"ann-{VERSION}"
BUILD_PACKAGES = "build-essential libopenblas-dev postgresql-server-dev-18 postgresql-18-pgvector"
MAKE = "make -s -j$(nproc) WERROR=-Werror"
START = "pg_ctlcluster 18 main start -- -o '-c listen_addresses='"
AS_SUPERUSER = "runuser -u postgres --"


@pytest.fixture(scope="module")
def archive():
    output_of(["make", "-C", ROOT, "dist"], env=os.environ | {"MAKEFLAGS": ""})
    return ROOT / f"build/{NAME}.tar.gz"


@pytest.fixture
def make_system(tmp_path):
    if os.geteuid() != 0:
        pytest.fail("debootstrap and chroot need root")
    yield lambda name, layers: System(tmp_path / name, layers)
    shutil.rmtree(tmp_path)


@pytest.fixture
def builder(make_system):
    return make_system("builder", layers_with(f"{BUILD_PACKAGES} git"))


def check_main_job(system):
    """Returns the server's log."""
    shutil.copy(Path(__file__).with_name("main_job.sql"), system.files)
    output = system.run(f"{START}; {AS_SUPERUSER} psql -qAt < /main_job.sql 2>&1")
    assert output == "answered by the cpu\n"
    return system.run("cat /var/log/postgresql/*.log")


def test_versions_agree(archive):
    with tarfile.open(archive) as files:
        meta = json.load(files.extractfile(f"{NAME}/META.json"))
        changes = files.extractfile(f"{NAME}/CHANGELOG.md").read().decode()
        names = files.getnames()
    provided = meta["provides"]["ann"]
    assert meta["version"] == provided["version"] == re.findall("## (.*)", changes)[0] == VERSION
    assert provided["file"] == f"sql/ann--{VERSION}.sql"
    assert {f"{NAME}/{name}" for name in (provided["file"], "LICENSE")} <= set(names)


def test_archive(builder, archive):
    shutil.copy(archive, builder.files)
    output = builder.run(f"""
        tar xf {archive.name}; cd {NAME}
        {MAKE}; make install
        {START}; {AS_SUPERUSER} createuser --superuser root
        make installcheck
        pg_ctlcluster 18 main stop; rm -r /{NAME} /{archive.name}
    """)
    assert "CPU device alone" in output
    assert re.search(r"All \d+ tests passed", output)
    check_main_job(builder)


def test_clone(builder):
    output_of(["git", "clone", "--bare", "--no-local", ROOT, builder.files / "ann.git"])
    builder.run(f"""
        umask 077; git clone file:///ann.git; cd ann
        {MAKE} install; rm -r /ann /ann.git
    """)
    check_main_job(builder)


def test_debian_package(builder, make_system, archive):
    """The package has the GPU device, and goes to a system without CUDA."""
    shutil.copy(archive, builder.files)
    builder.run(
        f"""
        umask 077; tar xf {archive.name}; cd {NAME}
        {MAKE} CUDA_ARCHS=90 deb
        """,
        ROOT / "build/nvcc",
    )
    (package,) = builder.files.glob(f"{NAME}/build/postgresql-18-ann_{VERSION}-1_*.deb")

    host = make_system("host", minimal_layers())
    shutil.copy(package, host.files)
    host.run(f"{APT_INSTALL} /{package.name}")
    assert "ann-cuda.so" in host.run("dpkg --listfiles postgresql-18-ann")
    log = check_main_job(host)
    # The library loaded and asked for a driver.
    assert re.search("no GPU, so using the CPU: .*driver", log), log
    host.run("apt-get purge -qq -y postgresql-18-ann")
    assert host.run("find /usr -name 'ann[.-]*'") == ""
