"""Random commands, killed or in pairs, leave a stranger's files and the last good build alone.

STRANGERS_SEEDS=3-20 runs other seeds. STRANGERS_COMMIT=759aee6 tests the program of that commit.
"""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from tests.server import Server
from tests.user import Result, released_program

FIRST, _, LAST = os.environ.get("STRANGERS_SEEDS", "0-2").partition("-")
STEPS = 14
HASH = re.compile("[0-9a-f]{10}")
ELSEWHERE = ("--work-dir", "second", "--cache-dir", "second")
# By the seed, the folders are first filled by today's rocmbuild or by a release.
MAKERS = (None, "759aee6", "985f356")
# As sitecustomize, this kills rocmbuild just before its Nth rename or deletion.
KILLER = """import os, sys
left, events = int(os.environ["KILL_AT"]), os.environ["KILL_EVENTS"].split()
def count(event, arguments):
    global left
    if event in events and "__pycache__" not in str(arguments[0]) and (left := left - 1) == 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
"""
IN_ENVIRONMENTS = ("", "bin", "etc", "include", "lib", "share/models", "rocmbuild-logs")
FOLDERS = (
    *("work", "work/builds", "work/builds/links", "work/builds/names", "work/envs", "work/logs"),
    *("work/out", "work/records", "work/records/vllm", "work/scratch", "work/trees", "work/tuning"),
    *("cache", "cache/built", "cache/downloads", "cache/git", "cache/indexes", "cache/triton"),
    *("wheelhouse", "wheelhouse/deps", "wheelhouse/simple", "wheelhouse/simple/vllm", "saved"),
    *("project", "project/bin", "project/lib"),
)
# Other programs fill these, so a name like theirs counts as theirs.
SHARED_FOLDERS = ("cache/ccache", "cache/uv", "work/records/git")
NAMES = (
    *("notes.txt", ".hidden", "my models/deep/weights.bin", "rocmbuild.toml", "rocmbuild-notes"),
    *("{hash}", "{hash}.json", "{hash}.log", "{hash}/notes", ".{hash}ab.draft", ".holder"),
    *("run-{hash}/bin/python", "build-{hash}/notes", "vllm-{hash}/notes", "serve-{hash}/notes"),
    *("vllm-9.9-py3-none-any.whl", "pylock.mine.toml", "mine.log", "install/notes"),
)


def works(venv):
    command = [venv / "bin/python", "-I", "-B", "-c", "import vllm._C"]
    return command[0].exists() and subprocess.run(command).returncode == 0


class Stranger:
    def __init__(self, home, rng):
        self.home, self.rng, self.planted = home, rng, {}
        self.plant(home / "elsewhere/kept")
        self.plant(home / "project/rocmbuild.json", '{"ok": true, "builds": []}')
        self.plant(home / "project/rocmbuild-builds.json", '{"ok": true, "builds": []}')
        self.plant(home / "theirs", link=home / "elsewhere")

    def folders(self):
        environments = [self.home / "srv", *sorted(self.home.glob("work/envs/run-*"))]
        made = [venv for venv in environments if (venv / "pyvenv.cfg").exists()]
        inside = [venv / name for venv in made for name in IN_ENVIRONMENTS]
        inside += [folder for venv in made for folder in venv.glob("lib/*/site-packages/vllm")]
        return [*(self.home / name for name in FOLDERS), *inside]

    def listing(self):
        return {path for folder in self.folders() if folder.is_dir() for path in folder.iterdir()}

    def scatter(self):
        """Put a file or a link into half of the folders."""
        folders = self.folders()
        for folder in self.rng.sample(folders, len(folders) // 2):
            name = self.rng.choice(NAMES).format(hash=f"{self.rng.getrandbits(40):010x}")
            link = self.rng.choice([None] * 4 + [self.home / "elsewhere", Path("nowhere")])
            self.plant(folder / name, link=link)
        for name in SHARED_FOLDERS:
            self.plant(self.home / name / self.rng.choice(NAMES[:5]))

    def plant(self, path, text=None, link=None):
        if os.path.lexists(path) or any(folder in self.planted for folder in path.parents):
            return
        if any(folder.is_file() for folder in path.parents):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if link:
            path.symlink_to(link)
        else:
            path.write_text(text or f"mine {self.rng.random()}")
        self.planted[path] = self.state(path)

    def state(self, path):
        if path.is_symlink():
            return path.readlink()
        return path.read_bytes() if path.is_file() else None

    def losses(self):
        lost = (path for path, state in self.planted.items() if self.state(path) != state)
        return sorted(str(path.relative_to(self.home)) for path in lost)


def draw(rng, user, ids):
    """Return a command, and the number of renames and deletions within which to kill it."""
    install = ("install", "wheelhouse", "--build", rng.choice(ids))
    patch = user.answering(rng.choice([50, 51]))
    flags = rng.choice([(), ("--name", "mine"), ("--venv", "prod"), ("--out", "work/out")])
    weighted = [
        (2, ("all", *patch, *flags), 40),
        (3, (*install, "--venv", "srv"), 30),
        (1, (*install, "--venv", "srv", *ELSEWHERE), 40),
        (1, (*install, *rng.choice([(), ("--venv", "work/envs/prod")])), 40),
        (1, (*install, "--venv", rng.choice(["project", "theirs", "cache/git", "work/trees"])), 3),
        (1, ("all", *patch, *rng.choice([("--venv", "theirs"), ("--out", "project")])), 40),
        (3, ("use", "previous"), 3),
        (3, ("clean",), 40),
        (1, ("clean", "--cache"), 300),
        (1, ("builds", "--remove", "previous"), 100),
        (2, ("wheelhouse", "--default", rng.choice(ids)), 8),
        (1, ("wheelhouse", "--prune", "--keep", "2"), 8),
        (1, ("doctor", "--save", "saved"), 3),
    ]
    return rng.choices(weighted, [one[0] for one in weighted])[0][1:]


def start(user, words, kill_at=0):
    events = "os.rename" + " os.remove os.rmdir" * (words[0] in ("clean", "builds"))
    killer = {
        "PYTHONPATH": str(user.home / "killer"),
        "KILL_AT": str(kill_at),
        "KILL_EVENTS": events,
    }
    return user.start(*words, env=killer if kill_at else None)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_random_commands_spare_a_strangers_files_and_the_last_good_build(user, tmp_path, seed):
    rng, home, tested = random.Random(seed), user.home, user.program
    if commit := os.environ.get("STRANGERS_COMMIT"):
        tested = released_program(commit, tmp_path)
    maker = MAKERS[seed % len(MAKERS)] or commit
    user.program = released_program(maker, tmp_path) if maker else tested
    user.build()
    user.build(*user.answering(50))
    user.run("install", "wheelhouse", "--venv", "srv")
    user.program = tested
    (home / "killer").mkdir()
    (home / "killer/sitecustomize.py").write_text(KILLER)
    ids = [build["id"] for build in user.run("wheelhouse", "--json").json["builds"]]
    stranger, history, errors = Stranger(home, rng), [], []

    def check():
        assert not stranger.losses(), f"lost {stranger.losses()} after {history}"

    for _ in range(STEPS):
        stranger.scatter()
        before, good = stranger.listing(), [(user.work / "current").resolve()]
        way = rng.choice(["alone", "killed", "in a pair"])
        drawn = [draw(rng, user, ids) for _ in range(1 + (way == "in a pair"))]
        commands = [words for words, _ in drawn]
        if commands == [("use", "previous")]:
            good += [Path(one["venv"]) for one in user.builds().values() if one["previous"]]
        children = [start(user, w, rng.randint(1, most) * (way == "killed")) for w, most in drawn]
        results = list(map(Result, children))
        codes = [result.code for result in results]
        history.append((way, [" ".join(map(str, words)) for words in commands], codes))
        check()
        # One of a pair may find the folder busy, or its downloads deleted.
        allowed = {0, 2, -9} if way != "in a pair" else {0, 2, 3, 4, 8}
        errors += [result.err for result in results if result.code not in allowed]
        for name in re.findall(r"error: (/.*) is not rocmbuild's", "".join(r.err for r in results)):
            assert any(path.is_relative_to(name) for path in stranger.planted), "it is rocmbuild's"
        if -9 in codes:
            for words in (("clean",), ("wheelhouse", "--prune", "--dry-run")):
                errors += [done.err] if (done := user.run(*words, expect=None)).code else []
            if "srv" in commands[0] and not works(home / "srv"):  # Killed within the swap.
                user.run(*commands[0])
        elif gone := sorted(p for p in before - stranger.listing() if HASH.search(p.name)):
            stranger.plant(rng.choice(gone))  # The very name that was rocmbuild's a moment ago.
        if "--remove" in (word for words in commands for word in words):
            good = []
        for venv in (*good, user.work / "current", home / "srv"):
            assert works(venv), f"{venv} is broken after {history}"

    print(*history, sep="\n")
    assert not errors
    with Server(home) as server:
        user.run("install", f"{server.url}/wheelhouse", "--venv", "last", *ELSEWHERE)
    user.run("clean", "--all", "--cache")
    check()
    assert sum(0 in codes for _, _, codes in history) >= 3
    # What is rocmbuild's does get deleted, whichever release made it.
    made = ("envs/run-*/lib", "envs/build-*", "out/*-??????????", "trees", "logs", "records")
    folders = [home / "cache", *(folder for name in made for folder in user.work.glob(name))]
    walked = (os.walk(folder) for folder in folders if not folder.is_symlink())
    left = {Path(top, name) for walk in walked for top, _, names in walk for name in names}
    left = {file for file in left - stranger.planted.keys() if not file.match(".*.draft")}
    assert not [f for f in left if not {".rocmbuild-own", "rocmbuild-cache.json"} & {*f.parts}]
