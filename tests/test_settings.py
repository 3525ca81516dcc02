from pathlib import Path

import pytest

from rocmbuild import settings
from rocmbuild.errors import UsageError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_layer_overrides_the_one_below(monkeypatch):
    assert settings.load({}).jobs is None
    monkeypatch.setenv("MAX_JOBS", "1")
    assert settings.load({}).jobs == 1
    Path("rocmbuild.toml").write_text("jobs = 2")
    assert settings.load({}).jobs == 2
    monkeypatch.setenv("ROCMBUILD_JOBS", "3")
    assert settings.load({}).jobs == 3
    assert settings.load({"jobs": "4"}).jobs == 4


def test_a_flag_turns_off_what_the_file_turned_on():
    Path("rocmbuild.toml").write_text("flash_attn = true")
    assert settings.load({"flash-attn": None}).flash_attn
    assert not settings.load({"flash-attn": False}).flash_attn


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("arch", ("GFX1151",), ("gfx1151",)),
        ("arch", ("gfx1151;gfx1150", "gfx1151"), ("gfx1150", "gfx1151")),
        ("arch", (" gfx1151, Strix Point ",), ("gfx1150", "gfx1151")),
        ("arch", ("strix-halo",), ("gfx1151",)),
        ("vllm", "v0.22.0", "0.22.0"),
        ("rocm", "7.13.0", "7.13"),
        ("rocm", "ROCm7.2", "7.2"),
        ("rocm", "/opt/rocm/", "/opt/rocm"),
        ("torch", "Nightly", "nightly"),
        ("out", "~/wheels/", Path.home() / "wheels"),
    ],
)
def test_values_as_people_type_them(name, typed, clean):
    assert getattr(settings.load({name: typed}), name) == clean


def test_a_file_saved_on_windows_with_paths_relative_to_itself(tmp_path):
    (tmp_path / "conf").mkdir()
    file = tmp_path / "conf/mine.toml"
    file.write_bytes(b'\xef\xbb\xbfarch = "gfx1150"\r\nrocm = 7.2\r\npatch = ["a.patch"]\r\n')
    loaded = settings.load({}, file)
    assert (loaded.arch, loaded.rocm) == (("gfx1150",), "7.2")
    assert loaded.patch == (str(tmp_path / "conf/a.patch"),)


@pytest.mark.parametrize(
    ("content", "message", "fix"),
    [
        (b"flash-atn = true", "no setting named flash-atn", "Did you mean flash-attn?"),
        (b"jobs = 0", "0 is not valid for jobs", "Compile jobs"),
        (b'triton = "git"', "'git' is not valid for triton", "auto builds"),
        (b"python = 3.10", "is a number", "Quote it"),
        (b"arch = gfx1151", "not valid TOML", "Correct"),
        (b"format = 2", "has format 2", "Upgrade"),
        ("jobs = 2".encode("utf-16"), "not UTF-8 text", "Save it as UTF-8"),
    ],
)
def test_a_bad_file_names_its_fault(content, message, fix):
    Path("rocmbuild.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message) as caught:
        settings.load({})
    assert fix in caught.value.fix
