import os
import signal
from pathlib import Path

import pytest

from rocmbuild import files
from tests import world as worlds
from tests.server import Server
from tests.user import User


def pytest_configure():
    """Children inherit a signal that nohup or `&` ignores, but not a handler that does nothing."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """Made once, for all the workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "world"
    with files.locked(Path(f"{folder}.lock")):
        if not (folder / "complete").exists():
            worlds.make(folder)
            (folder / "complete").touch()
    return folder


@pytest.fixture
def server(world):
    with Server(world) as server:
        yield server


@pytest.fixture
def user(tmp_path_factory, server):
    return User(tmp_path_factory.mktemp("user"), server)


@pytest.fixture
def builder(tmp_path_factory, world):
    """A user who has built once, and who is not the test's `user`."""
    with Server(world) as server:
        user = User(tmp_path_factory.mktemp("builder"), server)
        user.first = user.build()
        user.first_compiled = user.compiled()
        yield user
