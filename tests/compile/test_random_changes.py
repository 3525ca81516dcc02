"""The rule: a rebuild gives the wheel that an empty work folder with empty caches gives, byte for
byte, or it fails as that does. scripts/rehearse random-changes runs this test for much longer."""

import os
import random
import shutil
import time
from pathlib import Path

import pytest

from rocmbuild import files
from tests.compile.scene import Scene
from tests.user import Result

SEEDS = [int(seed) for seed in os.environ.get("REBUILD_SEEDS", "1").split()]
CHANGES = int(os.environ.get("REBUILD_CHANGES", "6"))


def start(scene, place, *, ccache):
    home = scene.user.home
    env = {
        "PATH": ":".join(map(str, [scene.top / "bin", home / "bin", *[home / "more"] * ccache])),
        "TRITON_KERNELS_SRC_DIR": str(scene.top / "kernels"),
        "ROCMBUILD_WORK_DIR": str(place / "work"),
        "ROCMBUILD_CACHE_DIR": str(place / "cache"),
        "UV_CACHE_DIR": str(place / "uv"),
    }
    return scene.user.start("stage", "vllm", "--json", *scene.words, env=env)


def outcome(scene, place, *, ccache=False):
    """Return the wheel's name and hash, or the exit code and the stage that failed."""
    result = Result(start(scene, place, ccache=ccache))
    if result.code:
        return result.code, result.json["error"]["stage"]
    name = result.err.rpartition("[vllm] ")[2].splitlines()[0].split()[-1]
    made = (place / "work/records/vllm/latest").resolve().stem
    return name, files.sha256(place / f"work/out/vllm-{made}" / name)


def disturb(scene, place, chance, *, ccache):
    """Now and then, a build is killed, or the work folder is cleaned."""
    draw = chance.random()
    if draw < 0.08:
        child = start(scene, place, ccache=ccache)
        time.sleep(chance.uniform(0.3, 2))
        child.kill()
        child.communicate()
    elif draw < 0.12:
        folders = (f"--work-dir={place / 'work'}", f"--cache-dir={place / 'cache'}")
        scene.user.run("clean", *folders, env={"UV_CACHE_DIR": str(place / "uv")})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long
def test_a_rebuild_is_a_first_build(user, seed):
    chance = random.Random(seed)
    scene, story = Scene(user, chance), ["nothing is changed yet"]
    (user.home / "more").mkdir()
    (user.home / "more/ccache").symlink_to(shutil.which("ccache"))
    lasting = {user.home / "with-ccache": True, user.home / "without": False}
    scene.kept = [place / name for place in lasting for name in ("work", "cache")]
    results = []
    for step in range(CHANGES + 1):
        scene.commit()
        empty = Path(user.home, *["deeper"] * (step % 3), f"empty-{step}")
        results.append(expected := outcome(scene, empty))
        files.remove(empty)
        for place, ccache in lasting.items():
            if step:
                disturb(scene, place, chance, ccache=ccache)
            if (got := outcome(scene, place, ccache=ccache)) != expected:
                # The test goes on from an empty folder, so that one long run shows every fault.
                story.append(f"WRONG in {place.name}: {got}, and not {expected}")
                print(f"seed {seed}", *story[-4:], sep="\n  ", flush=True)
                place.rename(user.home / f"wrong-{step}-{place.name}")
        if built := isinstance(expected[0], str):
            scene.remember()
        assert built or (step and expected[0] in (5, 6)), "\n".join([str(expected), *story])
        story.append(scene.change() if built or chance.random() < 0.2 else scene.go_back())
    assert not any(line.startswith("WRONG") for line in story), "\n".join(story)
    wheels = {result for result in results if isinstance(result[0], str)}
    failures = sum(isinstance(result[0], int) for result in results)
    print(f"seed {seed}: {CHANGES} changes, {len(wheels)} wheels, {failures} failing builds")
    assert len({name for name, _ in wheels}) == len(wheels) > 1, "each wheel has its own name"
