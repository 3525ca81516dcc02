""".ci/run in a copy of the checkout, whose scripts only say that they were called."""

import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest
import yaml

from rocmbuild import files
from tests.user import CHECKOUT

SCRIPT = """#!/bin/bash
call=$(echo "${0##*/}" "$@")
echo "called $call"
[[ $call != ${HANG-} ]] || exec sleep 600
[[ $call != ${FAIL-} ]] || exit 9
[[ $call != "rehearse --work-dir "* ]] || mkdir -p "$2/current"
"""


@pytest.fixture
def start(tmp_path):
    for name in ("lint", "lint-ci", "test", "lint-emulator", "rehearse"):
        files.write(tmp_path / "scripts" / name, SCRIPT)
        (tmp_path / "scripts" / name).chmod(0o755)
    files.write(tmp_path / "scripts/_env", "development() { :; }\n")
    script = shutil.copy(CHECKOUT / ".ci/run", files.fresh(tmp_path / ".ci"))

    def start(*parts, **env):
        env |= {"PATH": os.defpath, "REHEARSAL_HOME": str(tmp_path / "home")}
        return subprocess.Popen(
            ["bash", script, *parts], env=env, stdout=subprocess.PIPE, text=True
        )

    return start


def finish(child):
    """Return the exit code, the calls with the step that made each, and the failed steps."""
    said = re.sub(r"ci-\w+", "work", child.communicate()[0])
    calls = sorted(re.findall(r"(?m)^\d+:\d+ (\S+) +\| called (.*)$", said))
    return child.returncode, calls, re.findall(r"(?m)^(\S+) +FAILED", said)


def test_githubs_jobs_together_do_what_a_whole_run_does(start):
    code, calls, _ = finish(start())
    assert code == 0 and ("tests", "test") in calls and "twin" in dict(calls)
    workflow = yaml.safe_load((CHECKOUT / ".github/workflows/checks.yml").read_text())
    jobs = [
        start(one["part"]) for one in workflow["jobs"]["checks"]["strategy"]["matrix"]["include"]
    ]
    assert sorted(call for job in jobs for call in finish(job)[1]) == calls


@pytest.mark.parametrize(
    ("call", "failed"),
    [
        ("lint", ["lint"]),
        ("test -m long", ["long-tests"]),
        ("rehearse --quick *", ["sdk"]),
        ("rehearse --work-dir *", ["build", "twin"]),
        ("rehearse models *", ["twin"]),
    ],
)
def test_a_failed_command_fails_its_part_and_the_run(start, tmp_path, call, failed):
    code, _, named = finish(start(FAIL=call))
    assert (code, named) == (1, failed) and not any((tmp_path / "home").iterdir())


def test_an_unknown_part_runs_nothing(start):
    assert finish(start("lint", "lnit")) == (2, [], [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_leaves_nothing_behind(start, tmp_path, number):
    child = start(HANG="lint*")
    for _ in ("lint", "emulator"):  # Neither of them ends, so the two run side by side.
        assert "called lint" in child.stdout.readline()
    family = psutil.Process(child.pid).children(recursive=True)
    child.send_signal(number)
    assert finish(child) == (128 + number, [], [])
    assert not psutil.wait_procs(family, timeout=30)[1] and not any((tmp_path / "home").iterdir())
