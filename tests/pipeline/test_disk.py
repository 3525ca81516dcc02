"""The check of free disk space before a build."""

import pytest

from rocmbuild.errors import UsageError
from rocmbuild.host.resources import GIB, disk_needs
from rocmbuild.settings import Settings


def test_the_settings_replace_only_the_sizes_that_they_name():
    needs = disk_needs(Settings(disk_gib={"compile": 0.5}))
    assert (needs.compile, needs.unpack_sdk) == (GIB // 2, 9 * GIB)


@pytest.mark.parametrize("table", [{"compiel": 1}, {"compile": -1}, {"source": float("nan")}])
def test_a_wrong_size_is_refused(table):
    with pytest.raises(UsageError, match=r"\[disk-gib\]"):
        disk_needs(Settings(disk_gib=table))


@pytest.mark.parametrize("step", ["source", "resolve", "compile", "install", "wheelhouse"])
def test_a_build_that_would_not_fit_does_not_start(user, step):
    with (user.home / "rocmbuild.toml").open("a") as settings:
        settings.write(f"[disk-gib]\n{step} = 1_000_000\n")
    result = user.build(expect=3)
    assert "GiB free" in result.err and result.ran == []
