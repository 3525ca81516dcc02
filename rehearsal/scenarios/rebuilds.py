"""Change the real vLLM step by step, and compare each rebuild's wheel with a first build's.

It runs inside the rehearsal's root. The first builds have a compiler cache of their own, which
starts empty. So only one of them compiles everything.
"""

import argparse
import difflib
import os
import subprocess
import time
from pathlib import Path

from rehearsal import stock
from rehearsal.places import HOME, say
from rocmbuild import files
from rocmbuild.pipeline.outcomes import SourceTree, VllmWheel

RUN = HOME / "rebuilds"
_HOURS_NS = 2 * 3600 * 10**9
# Each step adds one patch to those before it: a file, a text in it, and the new text.
# With no old text, the file is new.
STEPS = {
    "a module is edited": ("vllm/logger.py", "%m-%d", "%d.%m"),
    "a kernel is edited after the clock stepped back": (
        "csrc/cache_kernels.cu",
        "fmaxf(amax, 1e-4) / kFp8",
        "fmaxf(amax, 2e-4) / kFp8",
    ),
    "a new header shadows one in the folder above": (
        "csrc/moe/core/registration.h",
        "",
        '#include "../../core/registration.h"\nextern "C" { int shadowed = 1; }\n',
    ),
}


def build(work: Path, patches: list[Path], env: dict[str, str]) -> tuple[str, str]:
    """Return the name and the hash of the wheel."""
    words = ["stage", "vllm", f"--work-dir={work}", *(f"--patch={one}" for one in patches)]
    with (RUN / "builds.log").open("a") as log:
        if subprocess.call(["rocmbuild", *words], env=os.environ | env, stderr=log):
            raise SystemExit(f"The build failed: see {log.name}")
    wheel = stock.outcome(work, "vllm", VllmWheel).files[0]
    return wheel.name, files.sha256(wheel)


def write_patch(source: Path, name: str, old: str, new: str) -> Path:
    before = (source / name).read_text() if old else ""
    after = before.replace(old, new, 1)
    diff = difflib.unified_diff(
        before.splitlines(True),
        after.splitlines(True),
        f"a/{name}" if old else "/dev/null",
        f"b/{name}",
    )
    files.write(patch := RUN / f"{Path(name).stem}.patch", "".join(diff))
    return patch


def step_clock_back(work: Path) -> None:
    later = time.time_ns() + _HOURS_NS
    for made in work.glob("trees/vllm-*/objects/CMakeFiles/**/*.o"):
        os.utime(made, ns=(later, later))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(no_gpu=True)  # No kernel is run.


def run(options: argparse.Namespace) -> int:
    work, patches = files.fresh(RUN) / "work", list[Path]()
    wheels = [build(work, patches, {})]
    source, wrong = stock.outcome(work, "source", SourceTree).tree, 0
    for number, (change, edit) in enumerate(STEPS.items()):
        patches.append(write_patch(source, *edit))
        if "clock" in change:
            step_clock_back(work)
        rebuilt = build(work, patches, {})
        first = build(RUN / f"first/{number}", patches, {"CCACHE_DIR": str(RUN / "ccache")})
        files.remove(RUN / "first")
        good = rebuilt == first and rebuilt not in wheels
        say(f"{'ok' if good else 'WRONG'}: {change}: {rebuilt[0]}")
        wheels.append(rebuilt)
        wrong += not good
    files.remove(work / "out")  # So that the wheel has to be made again, and isn't looked up.
    back = build(work, [], {}) == wheels[0]
    say(f"{'ok' if back else 'WRONG'}: every patch is dropped: {wheels[0][0]}")
    return 1 if wrong or not back else 0
