"""Children keep the user's umask, and the wheels don't show it."""

import os
import sys
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.packages.uv import Python, Uv
from rocmbuild.process import Task
from tests.test_secrets import add_sdist


@pytest.mark.long
def test_a_private_umask_does_not_change_a_wheel_from_an_sdist(server, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server.url}/public/simple/")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    add_sdist(files.fresh(tmp_path / "index"), "")
    python, hashes = Python(Path(sys.executable), "3"), set()
    for umask in (0o022, 0o077):
        folder, before = files.fresh(tmp_path / str(umask)), os.umask(umask)
        try:
            uv, sdist = (
                Uv(Task(), folder, cache=folder / "uv"),
                tmp_path / "index/source_only-1.tar.gz",
            )
            hashes.add(files.sha256(uv.wheel_from_sdist(python, sdist, folder / "cache", {})))
        finally:
            os.umask(before)
    assert len(hashes) == 1
