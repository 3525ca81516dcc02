"""These tests run inside the rehearsal's root, on the build that scripts/rehearse has just made."""

import os
import subprocess
from pathlib import Path

import pytest

from rehearsal import stock
from rehearsal.places import CACHE
from rocmbuild.pipeline.outcomes import BuildVenv, SourceTree
from tests.user import Result

FLAGS = os.environ.get("REHEARSAL_FLAGS", "").splitlines()
if FLAGS:
    WORK = Path([f for f in FLAGS if f.startswith("--work-dir=")][-1].partition("=")[2])
    # Before any worker starts, since some tests build again.
    os.environ.setdefault("REHEARSAL_VENV", str((WORK / "current").resolve()))
    os.environ.setdefault("REHEARSAL_BUILD_VENV", str(stock.outcome(WORK, "venv", BuildVenv).venv))
    os.environ.setdefault("REHEARSAL_SOURCE", str(stock.outcome(WORK, "source", SourceTree).tree))


class Real:
    """The real build."""

    def __init__(self):
        self.flags, self.work = FLAGS, WORK
        self.venv = Path(os.environ["REHEARSAL_VENV"])
        self.source = Path(os.environ["REHEARSAL_SOURCE"])
        self.wheel = (self.venv / "rocmbuild-wheel").resolve()
        self.version = self.wheel.name.split("-")[1].partition("+")[0]

    def start(self, *words, program="rocmbuild"):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([program, *words], cwd=os.environ["REHEARSAL_CWD"], **pipes)

    def run(self, *words, expect=0, **options):
        result = Result(self.start(*words, "--json", **options))
        assert result.code == expect, result.err
        return result


@pytest.fixture(scope="session")
def real():
    return Real()


@pytest.fixture(scope="session")
def emulated_gpu():
    if not Path("/dev/kfd").exists():
        pytest.skip("the rehearsal was given --no-gpu")


@pytest.fixture(scope="session")
def stock_source(real, tmp_path_factory):
    if real.version != "0.22.0":
        pytest.skip("this is about 0.22.0's own source")
    folder = tmp_path_factory.mktemp("stock") / "vllm"
    stock.unpack_source(CACHE, folder)
    return folder


@pytest.fixture
def clone(real):
    """An environment like the real one. Its files are shared: replace them, don't edit them."""
    folder = real.work.with_name(f"clone-{os.getpid()}")
    subprocess.run(["cp", "-al", real.venv, folder], check=True)
    (folder / "rocmbuild-wheel").unlink()
    yield folder
    subprocess.run(["rm", "-rf", folder], check=True)
