import signal
import time

import pytest

from rocmbuild import files
from rocmbuild.bisect import CommitSearch
from rocmbuild.errors import UsageError
from rocmbuild.process import Task
from tests import world as worlds


@pytest.fixture
def history(user):
    """Return a function that makes a repository of 8 commits after v0.1.0, and their hashes."""
    user.prepare_toolchain()

    def make(changes):
        upstream = worlds.repository(
            user.home / "github/vllm-project/vllm.git", user.folder(), "v0.1.0"
        )
        hashes = [None]
        for number in range(1, 9):
            for name, text in changes.get(number, {"vllm/other.py": f"N = {number}\n"}).items():
                files.write(upstream / name, text)
            worlds.git(upstream, "add", ".")
            worlds.git(upstream, "commit", "-qm", f"Change {number}")
            hashes.append((upstream / ".git/refs/heads/main").read_text().strip())
        return hashes

    return make


ANSWERS_42 = "python -c 'import vllm._C; assert vllm._C.answer == 42, \"another answer\"'"
WRONG_BASE = {"csrc/base.h": "constexpr long kBase = 50;\n"}


def bisect(user, *flags, **options):
    return user.run("bisect", "0.1.0", "main", "--json", *flags, **options)


@pytest.mark.long
def test_the_commit_that_breaks_the_compile_is_named_with_its_error(user, history):
    hashes = history({5: {"csrc/third.cu": "this is no C++\n"}})
    current = user.build().json["venv"]
    user.compiled()
    found = bisect(user)
    assert (found.json["commit"], found.json["failure"]["stage"]) == (hashes[5], "vllm")
    assert f"First bad commit: {hashes[5][:12]} Change 5" in found.err
    assert "expected unqualified-id" in found.json["failure"]["excerpt"]
    assert user.compiled().count("first.hip") == 1
    assert [str(venv) for venv in user.work.glob("envs/run-*")] == [current]
    assert str((user.work / "current").resolve()) == current


@pytest.mark.long
def test_an_interruption_and_a_failed_download_are_no_verdicts(user, history):
    needs_more = {"requirements/rocm.txt": "-r common.txt\nsoundfile\n"}
    hashes = history(
        {3: WRONG_BASE, 4: needs_more, 5: {"requirements/rocm.txt": "-r common.txt\n"}}
    )
    script = f"echo >>runs; [ -e go ] || while :; do :; done; {ANSWERS_42}"
    child = user.start("bisect", "0.1.0", "main", "--run", script)
    while not (user.home / "runs").exists():
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.05)
    child.send_signal(signal.SIGINT)
    assert child.wait() == 130
    (user.home / "go").touch()
    user.server.faults["simple/soundfile"] = [404] * 20
    stopped = bisect(user, "--run", script, expect=4)
    assert f"--skip {hashes[4][:12]}" in stopped.json["error"]["fix"]
    user.server.faults.clear()
    found = bisect(user, "--run", script).json
    assert found["commit"] == hashes[3] and "another answer" in found["failure"]["excerpt"]
    # Only the interrupted commit was tried twice.
    assert len((user.home / "runs").read_text()) == len(found["verdicts"]) + 1


@pytest.mark.long
def test_skipped_commits_leave_several_suspects_and_wrong_ends_are_refused(user, history):
    hashes = history({8: WRONG_BASE})
    found = user.run(
        "bisect", hashes[6], "main", "--json", "--run", ANSWERS_42, "--skip", hashes[7]
    ).json
    assert (found["commit"], found["suspects"]) == (None, [hashes[8], hashes[7]])
    assert "passes here" in user.run("bisect", hashes[7], "main", expect=2).err
    assert "fails here" in user.run("bisect", hashes[7], "main", "--run", "typo", expect=2).err
    assert "GOOD first" in user.run("bisect", "main", "0.1.0", expect=2).err


@pytest.mark.long
def test_a_finished_bisect_is_not_answered_from_memory_and_a_full_disk_is_no_verdict(user, history):
    hashes = history({})
    ends, script = (hashes[7], hashes[8], "--run", "sh repro.sh"), user.home / "repro.sh"
    script.write_text("python -c 'from vllm.other import N; assert N < 8'")
    assert user.run("bisect", *ends, "--json").json["commit"] == hashes[8]
    script.write_text("true")
    assert "passes here" in user.run("bisect", *ends, expect=2).err
    script.write_text("echo 'OSError: [Errno 28] No space left on device'; false")
    assert "No verdict was recorded" in user.run("bisect", *ends, expect=3).err


@pytest.mark.parametrize("at_base", ["skip", "bad", "good"])
def test_a_release_on_a_branch_is_trusted_only_as_far_as_its_base(tmp_path, at_base):
    files.write(tmp_path / "source/file", "")
    repository = worlds.repository(tmp_path / "repository", tmp_path / "source", "base")

    def commit(branch):
        worlds.git(repository, "checkout", "-qB", branch, *["base"] * (branch == "release"))
        worlds.git(repository, "commit", "-q", "--allow-empty", "-m", branch)
        return (repository / ".git/refs/heads" / branch).read_text().strip()

    base = (repository / ".git/refs/heads/main").read_text().strip()
    first, last, good = commit("main"), commit("main"), commit("release")
    search = CommitSearch(Task(), tmp_path / "search")
    search.start(repository / ".git", good, last)
    assert search.next_commit() == base
    if at_base == "bad":
        with pytest.raises(UsageError, match="already bad"):
            search.mark(base, "bad")
        return
    while one := search.next_commit():
        search.mark(one, at_base if one == base else "bad")
    assert search.suspects() == [first, *[base] * (at_base == "skip")]


@pytest.mark.long
def test_a_rocmbuild_in_the_command_uses_the_commits_build(user, history):
    hashes = history({2: WRONG_BASE})
    user.build()
    script = f'eval "$({user.program[0]} env --shell sh)"; {ANSWERS_42}'
    assert (
        user.run("bisect", "0.1.0", hashes[2], "--json", "--run", script).json["commit"]
        == hashes[2]
    )
