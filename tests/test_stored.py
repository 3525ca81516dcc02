"""Stored files are read in one way: within limits, and with one policy for their format number."""

import json
import tomllib
from pathlib import Path

import pytest
from msgspec import Struct

from rocmbuild import files, settings, stored
from rocmbuild.builds import environment, record
from rocmbuild.engine import records
from rocmbuild.errors import UsageError
from rocmbuild.host import saved
from rocmbuild.kernels import families
from rocmbuild.packages import pins
from rocmbuild.serving import bench
from rocmbuild.sources.git import Commit, GitRef, PinnedRefs
from rocmbuild.wheelhouse import lock
from rocmbuild.wheelhouse.manifest import Wheelhouse
from rocmbuild.wheels import metadata

_REF = GitRef("file:///vllm", "main")
_READERS = {
    environment.RECORD: lambda folder: (record.read_record(folder), record.checks_of(folder)),
    environment.MARKER: environment.marker_of,
    "latest": records.latest,
    families.FILE_IN_WHEEL: families.installed_kernels,
    metadata.LIST_IN_WHEEL: metadata.installed_modules,
    saved.MANIFEST: saved.read_manifest,
    "run.json": lambda folder: bench.read(folder / "run.json"),
    "rocmbuild-builds.json": lambda folder: Wheelhouse(folder).choices(),
    f"{files.digest(str(_REF))}.json": lambda folder: PinnedRefs(folder).get(_REF),
}


@pytest.mark.parametrize("name", _READERS)
def test_a_later_format_is_never_taken_for_damage(tmp_path, name):
    (tmp_path / name).write_text('{"format": 99, "all": "new"}')
    with pytest.raises(UsageError, match="has format 99") as refused:
        _READERS[name](tmp_path)
    assert refused.value.fix == "Upgrade rocmbuild."


@pytest.mark.parametrize("name", _READERS)
@pytest.mark.parametrize("depth", [stored.MOST_DEPTH, 900, 5000])
def test_deep_json_is_treated_like_any_other_damage(tmp_path, name, depth):
    def outcome(text):
        (tmp_path / name).write_text(text)
        try:
            return _READERS[name](tmp_path)
        except UsageError as error:
            return error.fix

    assert outcome('{"format": 1, "x": ' + "[" * depth + "]" * depth + "}") == outcome("{")


@pytest.mark.parametrize("text", ["with = " + "[" * 5000 + "]" * 5000, "a" + ".a" * 500 + " = 1"])
def test_deep_toml_is_refused(tmp_path, text):
    (file := tmp_path / "deep.toml").write_text(text)
    for read in (lambda: settings.load({}, file), lambda: pins.read_pylock(file)):
        with pytest.raises(UsageError, match="nested more than 100 levels"):
            read()


def test_nesting_up_to_the_limit_is_read():
    text = "[" * stored.MOST_DEPTH + "]" * stored.MOST_DEPTH
    assert stored.parse(json.loads, text) == json.loads(text)
    assert stored.parse(tomllib.loads, "") == {}


def test_an_earlier_format_is_migrated(tmp_path):
    class Size(Struct):
        gib: int = 0
        mib: int = 0

        @staticmethod
        def migration(table):
            return {"mib": table["gib"] * 1024}

    (file := tmp_path / "size.json").write_bytes(b'\xef\xbb\xbf{"format": 1,\r\n"gib": 2}')
    assert stored.read(file, Size, 2) == Size(mib=2048)
    file.write_text('{"gib": null}')
    assert stored.recall(file, Size, 2) is None


def test_a_pin_gets_a_format_number_and_is_still_read_without_one(tmp_path):
    PinnedRefs(tmp_path).set(_REF, commit := Commit("abc", "1.0"))
    (file,) = tmp_path.iterdir()
    table = json.loads(file.read_text())
    assert (table.pop("format"), PinnedRefs(tmp_path).get(_REF)) == (1, commit)
    file.write_text(json.dumps(table))
    assert PinnedRefs(tmp_path).get(_REF) == commit


def test_a_locks_wrong_setting_is_named():
    locked = lock.LockedBuild(1, {"triton": "mine"}, {}, lock.Lock("triton", "3", (), ()))
    with pytest.raises(UsageError, match=r"pylock\.toml is damaged: .*'mine'"):
        lock.repeating(settings.Settings(lock=Path("pylock.toml")), locked)


def test_an_endless_file_is_refused():
    with pytest.raises(UsageError, match="is over 16 MiB"):
        files.read_text(Path("/dev/zero"), "patch")


@pytest.mark.parametrize("name", ["out", "vllm", "patch", "torch-index", "only-for", "work-dir"])
def test_a_tilde_that_names_no_user_is_explained(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="no such user or folder") as refused:
        settings.load({name: "~wheelhouse"})
    assert "~/wheelhouse" in refused.value.fix
    (tmp_path / "~wheelhouse").mkdir()
    assert settings.load({"out": "~wheelhouse"}).out == tmp_path / "~wheelhouse"
