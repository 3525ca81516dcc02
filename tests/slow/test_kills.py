"""SIGKILL at seeded random moments of a whole small build. KILLS sets how many there are."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rocmbuild import files
from tests.user import Result

pytestmark = pytest.mark.no_gpu
KILLS = int(os.environ.get("KILLS", "12"))


def assert_whole(user):
    user.run("verify")
    subprocess.run(["sha256sum", "--quiet", "--check", "SHA256SUMS"], cwd=user.out, check=True)


@pytest.mark.parametrize("seed", range(2))
def test_kills_lose_nothing(user, seed):
    # The builds take turns, so that each has a last good one to replace.
    turns = [[], ["--patch", user.patch("mine.patch", "csrc/base.h", "40", "50")]]
    wheels = [files.sha256(Path(user.build(*flags).json["wheel"])) for flags in turns]
    user.run("clean", "--all")
    started = time.monotonic()
    user.build(*turns[1])
    seconds, moments, kills, turn = time.monotonic() - started, random.Random(seed), 0, 1
    while kills < KILLS / 2:
        turn ^= 1
        for made in ("records", "trees", "out"):  # So that every stage has to run.
            files.remove(user.work / made)
        if moments.random() < 0.3:
            files.remove(user.home / "cache")
        child = user.start("all", *turns[turn])
        time.sleep(moments.uniform(0, seconds))
        child.kill()
        kills += Result(child).code == -signal.SIGKILL
        assert_whole(user)
        assert files.sha256(Path(user.build(*turns[turn]).json["wheel"])) == wheels[turn]
    assert_whole(user)
