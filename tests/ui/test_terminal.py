"""What a user's terminal, pipes and redirections get."""

import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rocmbuild import files, settings
from rocmbuild.checks import Check
from rocmbuild.doctor.advice import remark
from rocmbuild.engine.runner import _with_original_names
from rocmbuild.errors import Lines, ShellCommand, UsageError
from rocmbuild.ui import messages
from rocmbuild.ui.messages import wrapped
from tests.serving.kit import alone, answering, free_port, program, run  # noqa: F401
from tests.user import CHECKOUT

ROCMBUILD = [sys.executable, "-m", "rocmbuild"]


def test_prose_is_broken_only_between_words_and_keeps_its_indent():
    pick = random.Random(0)
    for _ in range(200):
        words = pick.choices(["a", "Python.h", "--max-num-seqs", "/usr/include/python3.12"], k=40)
        indent = pick.randrange(30)
        first, *rest = (" " * indent + wrapped(" ".join(words), indent, 80)).split("\n")
        assert " ".join([first, *rest]).split() == words
        assert all(len(line) <= 80 and line[:indent].isspace() == bool(indent) for line in rest)


@pytest.mark.parametrize("in_error", [False, True])
def test_a_wrapped_command_can_be_pasted(monkeypatch, capsys, in_error):
    for name, value in {
        "FORCE_COLOR": "1",
        "NO_COLOR": "1",
        "TERM": "xterm",
        "COLUMNS": "60",
    }.items():
        monkeypatch.setenv(name, value)
    command = "echo 'options ttm pages_limit=3932160' and some more words of its own to fill a line"
    fix, prose = remark(ShellCommand(command), "then reboot"), "sudo isn't needed for this " * 5
    if in_error:
        messages.show_error(UsageError(prose, Lines([fix, "# and that is all"])))
    else:
        messages.show_checks([Check("gtt", "warn", prose, fix)])
    before, _, text = capsys.readouterr().err.partition("fix: ")
    assert "\\" not in before and json.loads(files.to_json(fix)) == fix
    assert text.count("\n") > 1 and max(map(len, text.split("\n"))) <= 60
    said = subprocess.check_output(["sh", "-c", text], text=True)
    assert said == " ".join(shlex.split(command)[1:]) + "\n"


def test_doctor_fits_80_columns():
    env = os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}
    done = subprocess.run([*ROCMBUILD, "doctor", "--arch=gfx1151"], env=env, capture_output=True)
    lines = done.stdout.decode().splitlines()
    assert len(lines) > 10
    assert [line for line in lines if len(line) > 80 and len(line.split()) > 4] == []


def test_a_reader_that_leaves_ends_the_command_quietly():
    read, write = os.pipe()
    os.close(read)
    assert subprocess.run([*ROCMBUILD, "serve", "--list"], stdout=write).returncode == 141


def test_json_that_cannot_be_written_is_an_error_without_a_traceback():
    with Path("/dev/full").open("w") as full:
        command = [*ROCMBUILD, "serve", "--list", "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 3 and "No space left" in done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr


def test_a_quoted_format_number_is_taken_and_a_word_is_named():
    Path("rocmbuild.toml").write_text('format = "1"\njobs = 3')
    assert settings.load({}).jobs == 3
    Path("rocmbuild.toml").write_text('format = "one"')
    with pytest.raises(UsageError, match="is no number"):
        settings.load({})


def test_a_compile_error_names_the_file_that_the_user_edits(tmp_path):
    for name in ("third.cu", "moe/tile.cuh"):
        files.write(tmp_path / "vllm-1/source/csrc" / name, "")
    said = "csrc/third.hip:3:1: error\n../objects/csrc/moe/tile_hip.cuh:9: note\ncsrc/own.hip:1: x"
    expected = "csrc/third.cu:3:1: error\ncsrc/moe/tile.cuh:9: note\ncsrc/own.hip:1: x"
    assert _with_original_names(said, tmp_path) == expected


def test_a_command_that_only_reads_installs_no_system_package(tmp_path):
    for name in ("apt-get", "sudo"):
        files.write(tmp_path / "bin" / name, f"#!/bin/sh\n: >{tmp_path}/installed\n")
        (tmp_path / "bin" / name).chmod(0o755)
    for name in ("dirname", "id", "env", "mkdir"):
        (tmp_path / "bin" / name).symlink_to(f"/usr/bin/{name}")
    script, env = CHECKOUT / "scripts/rocmbuild", {"PATH": f"{tmp_path}/bin"}
    for command, installs in (("doctor", False), ("all", True)):
        words = ["/bin/bash", script, command]
        done = subprocess.run(words, env=env | {"HOME": str(tmp_path)}, capture_output=True)
        assert b"system packages" in done.stderr and (tmp_path / "installed").exists() == installs


HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\u202e\x08x\r::stop-commands::a\n ::error::b ##[error]c"


def assert_inert(text):
    assert "stop-commands" in text and "##[" not in text
    assert all(line.isprintable() and line.lstrip()[:2] != "::" for line in text.split("\n"))


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_a_servers_words_steer_neither_the_terminal_nor_a_ci_runner(form, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    for reply in ((500, HOSTILE.encode()), {"data": [{"id": HOSTILE}]}):
        with answering(lambda *_, reply=reply: reply) as url:
            done = run("smoke", "--url", url, "--model=other", *form)
        *said, ours, _ = done.stderr.split("\n")
        assert ours.startswith("::error::")
        assert_inert("\n".join([*said, ours[2:], done.stdout]))


def test_a_servers_output_is_inert_on_the_terminal_and_in_its_private_log(monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    program(Path("v/bin/vllm"), f"sys.exit({HOSTILE!r})")
    for _ in range(2):
        flags = ("--arch=gfx1151", "--venv=v", "--log=log", "--verbose", f"--port={free_port()}")
        assert_inert(run("serve", "a/b", *flags).stderr.rpartition("\n::error::")[0])
    for log in (Path("log"), Path("log.1")):
        assert "\x1b" not in log.read_text() and log.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (("matrix",), "gfx1151"),
        (("serve", "--list"), "minicpm-v-4.6"),
        (("plan", "--arch=gfx1151"), "wheelhouse"),
    ],
)
def test_what_the_user_asked_to_see_goes_to_stdout(words, wanted):
    assert wanted in run(*words).stdout
    assert json.loads(run(*words, "--json").stdout)["ok"]
