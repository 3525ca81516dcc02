"""What the released rocmbuild stored opens whole. That release is run from git's history."""

import shutil
import tomllib
from pathlib import Path

import pytest

from rehearsal import released as first_release
from rocmbuild.sources import trees
from rocmbuild.wheels import write
from tests import world as worlds

# That release wants the room of a real vLLM, and would refuse the settings that ask for less.
ON_A_LARGE_DISK = """import os, shutil
os.environ["XDG_CONFIG_HOME"] = os.path.expanduser("~/no-settings")
room = shutil.disk_usage("/")._replace(free=1 << 40)
shutil.disk_usage = lambda path: room
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Return the command that starts the released rocmbuild."""
    python, flag, start, folder = first_release.command(tmp_path_factory.mktemp("released"))
    return python, flag, ON_A_LARGE_DISK + start, folder


def pins(lock):
    return {p["name"]: p["version"] for p in tomllib.loads(lock.read_text())["packages"]}


@pytest.mark.long
def test_a_work_folder_a_lock_a_wheelhouse_and_an_install_open_whole(user, released):
    index = shutil.copytree(user.world / "public", user.home / "index")
    user.env["UV_DEFAULT_INDEX"] = (index / "simple").as_uri()
    upstream = worlds.repository(user.home / "upstream", user.folder())
    from_git = ("--vllm", f"file://{upstream}@main")
    todays, user.program = user.program, released
    linked = user.build("--venv", "prod", *user.answering(50))
    user.build(*from_git)
    current = user.build()
    user.run("install", user.out, "--venv", "env")
    user.program = todays
    lock = Path(shutil.copy(user.out / "pylock.toml", user.home))
    write.make(index, "xgrammar", "2")
    worlds.write_pages(index)
    (upstream / "csrc/base.h").write_text("constexpr long kBase = 0;\n")
    worlds.git(upstream, "commit", "-qam", "Newer")

    before = trees.stamps(user.work)
    builds = list(user.builds().values())
    assert trees.stamps(user.work) == before
    assert [one["current"] for one in builds] == [True, False, False]
    assert (builds[0]["venv"], builds[0]["checks"]) == (
        current.json["venv"],
        current.json["checks"],
    )
    assert (builds[2]["venv"], builds[2]["patches"]) == (linked.json["venv"], ["50.patch"])
    in_house = user.run("wheelhouse", "--json").json["builds"]
    assert {one["id"] for one in in_house} == {one["id"] for one in builds}
    user.run("verify")
    user.run("use", builds[2]["id"])
    assert user.answer() == 50
    user.run("use", "previous")

    assert not user.run("install", user.out, "--json", "--venv", "env").json["changed"]
    user.run("install", user.out, "--venv", "env", "--build", in_house[-1]["full_name"])
    assert user.answer(user.home / "env") == 50
    again = user.build()
    assert "resolve" not in again.ran and again.json["replaced"] == builds[0]["id"]
    assert user.build(*from_git).json["build"]["commit"] == builds[1]["commit"]
    user.run("clean")
    assert user.answer(user.home / "prod") == 50

    user.build("--lock", lock, "--work-dir", "another", "--out", "second")
    ours = {"vllm": "", "amdsmi": ""}  # rocmbuild makes these wheels itself.
    assert pins(user.home / "second/pylock.toml") | ours == pins(lock) | ours
