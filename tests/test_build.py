"""Whole builds of the tiny vLLM, and what each kind of change makes them do again."""

import os
import pty
import re
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.stages.flow import NAMES
from tests.user import User

pytestmark = pytest.mark.xdist_group("build")
ANSWER = "import vllm._C; print(vllm._C.answer)"


@pytest.fixture
def built(builder):
    builder.build()
    builder.compiled()
    return builder


def test_a_first_build_runs_every_stage_and_proves_all_but_the_gpu(builder):
    first = builder.first
    assert first.ran == [name for name in NAMES if name != "flash-attn"]
    assert [check["status"] for check in first.json["checks"]] == [*["ok"] * 5, "skip", "skip"]
    assert Path(first.json["wheel"]).name.startswith("vllm-0.1.0+rocm7.2.gfx1151.b")
    assert builder.python(ANSWER, Path(first.json["venv"])) == "42"
    for text in ("Proven:", "Not proven:", "no kernel was run", "Activate:", " objects"):
        assert text in first.err


def test_the_lock_has_the_vendors_torch_one_triton_and_a_new_transformers(built):
    lock = tomllib.loads((built.out / "pylock.toml").read_text())
    assert {p["name"]: p["version"].partition(".b")[0] for p in lock["packages"]} | {
        "amdsmi": 0
    } == {
        "amdsmi": 0,
        "torch": "2.11.0+rocm7.2",
        "torchvision": "0.26.0+rocm7.2",
        "transformers": "5.9",
        "triton": "3.6.0+rocm.alias",
        "triton-rocm": "3.6.0",
        "vllm": "0.1.0+rocm7.2.gfx1151",
        "xgrammar": "1",
    }
    assert all(len(p["wheels"][0]["hashes"]["sha256"]) == 64 for p in lock["packages"])
    build = {pin["name"]: pin["version"] for pin in lock["tool"]["rocmbuild"]["lock"]["build"]}
    assert build["cmake"] == "3.31.0"  # The vendor's index has a newer decoy.


def test_a_second_run_starts_nothing_and_asks_no_server(built):
    built.server.requests.clear()
    logs = {log: files.stamp(log) for log in built.work.glob("logs/*")}
    assert built.build("--jobs", "1").ran == []
    assert logs == {log: files.stamp(log) for log in logs}
    assert built.server.requests == []
    assert {step["action"] for step in built.run("plan", "--json").json["stages"]} == {"skip"}


def test_another_package_compiles_nothing_and_the_run_says_why(built):
    result = built.build("--with", "soundfile")
    assert result.ran == ["resolve", "install", "verify", "wheelhouse"]
    assert "requirements.soundfile was added" in result.err
    assert built.python("import soundfile; print('there')") == "there"


@pytest.mark.parametrize(
    ("path", "old", "new", "compiled", "code", "expected"),
    [
        ("vllm/__init__.py", "hello", "howdy", [], "import vllm; print(vllm.GREETING)", "howdy"),
        ("csrc/second.cu", "return 2", "return 5", ["second.hip"], ANSWER, "45"),
        ("csrc/base.h", "40", "50", ["first.hip"], ANSWER, "52"),
    ],
)
def test_a_patch_compiles_only_what_it_touches(built, path, old, new, compiled, code, expected):
    built.run("stage", "vllm", "--force")
    built.compiled()
    result = built.build("--patch", built.patch("mine.patch", path, old, new))
    assert "patches.mine.patch was added" in result.err
    assert built.compiled() == compiled
    assert built.python(code) == expected
    version = built.python("import vllm._version as v; print(v.__version__)")
    assert version in result.json["wheel"]
    assert "call_backend" not in built.run("logs", "vllm").out


def test_the_short_way_and_the_backend_give_the_same_wheel(built):
    patch = built.patch("both.patch", "vllm/__init__.py", "hello", "again")
    wheel = Path(built.build("--patch", patch).json["wheel"])
    short = wheel.read_bytes()
    for state in built.work.glob("trees/*/state.json"):
        state.unlink()
    built.run("stage", "vllm", "--force", "--patch", patch)
    assert "call_backend" in built.run("logs", "vllm").out
    assert next(built.work.glob(f"out/*/{wheel.name}")).read_bytes() == short


def test_a_patch_saved_on_windows_is_the_same_patch(built):
    patch = built.patch("windows.patch", "vllm/__init__.py", "hello", "crlf")
    built.run("stage", "source", "--patch", patch)
    patch.write_bytes(b"\xef\xbb\xbf" + patch.read_bytes().replace(b"\n", b"\r\n"))
    assert built.run("stage", "source", "--json", "--patch", patch).ran == []


def test_a_compile_error_is_shown_alone_and_the_last_build_stays_current(built):
    current, sums = (built.work / "current").resolve(), (built.out / "SHA256SUMS").read_text()
    patch = built.patch("bad.patch", "csrc/third.cu", "return 3", "return three")
    error = built.build("--patch", patch, expect=6).json["error"]
    assert "three" in error["excerpt"].splitlines()[0]
    assert len(error["excerpt"].splitlines()) < 12
    assert Path(error["log"]) == built.work / "logs/vllm.log"
    assert (built.work / "current").resolve() == current
    assert (built.out / "SHA256SUMS").read_text() == sums


def test_a_build_that_fails_a_rung_does_not_become_current(built):
    current = (built.work / "current").resolve()
    patch = built.patch("unloadable.patch", "csrc/second.cu", "long more()", "long less()")
    result = built.build("--patch", patch, expect=7)
    assert "undefined symbol" in result.checks["extensions"]["detail"]
    assert result.checks["registry"]["status"] == "ok"
    assert (built.work / "current").resolve() == current


def test_a_model_that_the_registry_lacks_fails_with_a_suggestion(built):
    typo = "MiniCPMV46ForConditionalGeneration"
    check = built.run("verify", "--json", "--check-model", typo, expect=7).checks["registry"]
    assert "Did you mean MiniCPMV4_6For" in check["fix"]


def test_a_removed_library_fails_verify_and_the_next_build_mends_it(built):
    next((built.work / "current").glob("lib/*/site-packages/vllm/_rocm_C*")).unlink()
    checks = built.run("verify", "--json", expect=7).checks
    assert "vllm._rocm_C is not installed" in checks["extensions"]["detail"]
    assert built.build().ran == ["install", "verify", "wheelhouse"]
    built.run("verify")


def test_damaged_records_and_cache_entries_cost_only_time(built):
    wheel = built.build().json["wheel"]
    for file in built.work.glob("records/vllm/*.json"):
        file.write_bytes(file.read_bytes()[:50])
    for tree in built.work.glob("trees/*"):
        files.remove(tree)
    for download in built.home.glob("cache/downloads/*/*.tar.gz"):
        download.write_bytes(b"damaged")
    result = built.run("stage", "source", "--force")
    assert "was damaged" in result.err
    assert built.build().json["wheel"] == wheel
    assert "first.hip" in built.compiled()


def test_no_path_of_the_build_is_in_the_wheel(built):
    with zipfile.ZipFile(built.build().json["wheel"]) as wheel:
        assert b"csrc/second.hip" in wheel.read("vllm/_C.abi3.so")
        assert not [n for n in wheel.namelist() if bytes(built.home) in wheel.read(n)]


def test_a_lock_repeats_the_wheel_in_another_folder_from_the_compiler_cache(tmp_path, server):
    built = User(tmp_path, server, ccache=True)
    wheel = Path(built.build().json["wheel"])
    built.compiled()
    elsewhere = ("--work-dir", "a/deeper/folder", "--out", "second", "--offline")
    again = built.build("--lock", built.out / "pylock.toml", *elsewhere)
    assert Path(again.json["wheel"]).read_bytes() == wheel.read_bytes()
    assert built.compiled() == []
    assert "is for arch" in built.build("--lock", built.out, "--arch", "gfx1150", expect=2).err


def test_a_lock_warns_of_a_patch_that_its_build_lacked(built):
    patch = built.patch("mine.patch", "csrc/base.h", "40", "50")
    said = built.run("stage", "source", "--lock", built.out, "--patch", patch).err
    assert "patches that the lock's lacked: mine.patch." in said
    assert "the lock's" not in built.run("stage", "source", "--lock", built.out).err


def test_a_running_server_keeps_its_environment_through_a_rebuild_and_clean(built):
    old = Path(built.build("--with", "psutil").json["venv"])
    code = "print(flush=True); input(); import vllm._C; print(vllm._C.answer)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([old / "bin/python", "-c", code], **pipes) as server:
        server.stdout.readline()
        assert built.run("stage", "install", "--force", "--with", "psutil").code == 0
        built.build("--with", "soundfile")
        built.build()
        assert built.run("clean", "--json").json["in_use"] == [str(old)]
        assert server.communicate("\n")[0] == "42\n"
    assert str(old) in built.run("clean", "--json", "--dry-run").json["removed"]
    assert old.exists()
    built.run("clean")
    assert not old.exists()
    assert built.build().ran == []


def test_env_activates_the_build(built):
    line = built.run("env", "--shell", "bash").out
    said = subprocess.check_output(["bash", "-c", f"{line}python -c '{ANSWER}'"], text=True)
    assert said == "42\n"


@pytest.mark.parametrize("colour", [True, False])
def test_a_terminal_gets_the_live_view_within_80_columns(built, colour):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": None if colour else "1"}
    child = built.start("stage", "canary", "--force", env=env, stderr=theirs)
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            shown += terminal.read(1 << 16)
    assert child.communicate()[0] == ""
    assert "✓" in shown.decode() and "of 4 objects" in shown.decode()
    assert (b"\x1b[32m" in shown) == colour
    lines = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown.decode()).splitlines()
    assert max(map(len, lines)) <= 80
