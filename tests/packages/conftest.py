import os
import sys
from pathlib import Path

import pytest

from rehearsal.standins.vendor_index import write_pages
from rocmbuild import process
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.uv import Python
from rocmbuild.settings import Settings
from rocmbuild.wheels import write


class Indexes:
    """A vendor's index and a public one, in folders. Both are empty at first."""

    python = Python(Path(sys.executable), "{}.{}".format(*sys.version_info))

    def __init__(self, folder):
        self.folder, self.notes = folder, []
        (scratch := folder / "scratch").mkdir()
        task = process.Task(emit=self.notes.append)
        self.fetcher = Fetcher(task, Settings(cache_dir=folder / "cache"), scratch)
        self.vendor = self.fetcher.index(self.url("vendor"))

    def url(self, index):
        return f"{(self.folder / index).as_uri()}/simple/"

    def add(self, index, name, version, *requires, **more):
        wheel = write.make(self.folder / index, name, version, requires=requires, **more)
        write_pages(self.folder / index)
        return wheel


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    made = Indexes(tmp_path)
    monkeypatch.setenv("UV_DEFAULT_INDEX", made.url("public"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    return made
