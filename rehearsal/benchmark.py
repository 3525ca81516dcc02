"""Stock vLLM's build against ours, inside the rehearsal's root. docs/speed.md has the method.

Arguments go to rocmbuild.
"""

import difflib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rehearsal import chart, kernels, measure, stock
from rehearsal.measure import Cost
from rehearsal.places import CACHE, CHECKOUT, HOME, say
from rehearsal.stock import StockBuild
from rocmbuild import files
from rocmbuild.host import resources
from rocmbuild.host.view import HostView
from rocmbuild.stages.outcomes import BuildVenv, Compilers, VllmWheel
from rocmbuild.wheels import write

ARCH, JOBS = "gfx1151", resources.job_count(HostView())
RUN = HOME / "benchmark/run"
EDITS = {
    "python_edit": ("vllm/logger.py", '"%m-%d %H:%M:%S"', '"%Y-%m-%d %H:%M:%S"'),
    # One constant in one kernel, which the comparison of kernels has to notice.
    "kernel_edit": (
        "csrc/cache_kernels.cu",
        "fmaxf(amax, 1e-4) / kFp8",
        "fmaxf(amax, 2e-4) / kFp8",
    ),
}
_LIST_OPS = """import glob, sys, torch
before = set(map(str, torch._C._jit_get_all_schemas()))
for library in glob.glob(sys.argv[1] + "/vllm/*_C*.so"): torch.ops.load_library(library)
for schema in torch._C._jit_get_all_schemas():
    if str(schema) not in before:
        print(schema, torch._C._dispatch_has_kernel_for_dispatch_key(schema.name, "CUDA"))
"""


def ours(work: Path, *words: str | Path) -> Cost:
    flags = [f"--work-dir={work}", f"--out={RUN / 'wheelhouse'}", f"--jobs={JOBS}", *sys.argv[1:]]
    env = os.environ | {"CCACHE_DIR": str(RUN / "ccache-ours")}
    with (RUN / "ours.log").open("a") as log:
        child = subprocess.Popen(["rocmbuild", *words, *flags], env=env, stdout=log, stderr=log)
        return measure.wait(child, RUN / "ours.log")


def theirs(build: StockBuild) -> Cost:
    return measure.wait(build.start(), build.folder / "build.log")


def new_work_folder(name: str) -> Path:
    """With the build environment that stock is given too."""
    ours(RUN / name, "stage", "canary")
    return RUN / name


def source_to_wheel(work: Path) -> Cost:
    for made in ("records/source", "trees"):
        files.remove(work / made)
    return ours(work, "stage", "vllm")


def edit(tree: Path, key: str) -> Path:
    """Make that edit in stock's tree, and return it as a patch for ours."""
    name, old, new = EDITS[key]
    before = (tree / name).read_text()
    after = before.replace(old, new, 1)
    assert after != before
    (tree / name).write_text(after)
    diff = difflib.unified_diff(
        before.splitlines(True), after.splitlines(True), f"a/{name}", f"b/{name}"
    )
    files.write(RUN / f"{key}.patch", "".join(diff))
    return RUN / f"{key}.patch"


def reference_wheel(work: Path) -> Path:
    """Return stock with our fixes and no debug information. It is kept until an input changes."""
    build = StockBuild(HOME / "benchmark/reference", work, None, ARCH, JOBS, reference=True)
    versions, kept = stock.outcome(work, "torch", Compilers).versions, build.folder / "toolchain"
    key = files.digest([versions, [patch.sha256 for patch in stock.fixes()]])
    if not (kept.exists() and kept.read_text() == key):
        say("building the reference for the comparison of kernels")
        build.prepare(CACHE)
        theirs(build)
        kept.write_text(key)
    return build.wheel


def ops_of(wheel: Path, work: Path) -> set[str]:
    python = stock.outcome(work, "venv", BuildVenv).venv / "bin/python"
    with tempfile.TemporaryDirectory() as site:
        write.unpack(wheel, Path(site))
        return set(subprocess.check_output([python, "-c", _LIST_OPS, site], text=True).splitlines())


def wheel_in(work: Path) -> Path:
    return stock.outcome(work, "vllm", VllmWheel).files[0]


def disk(*folders: Path) -> int:
    total = subprocess.check_output(["du", "--block-size=1", "-sc", *folders], text=True)
    return int(total.split()[-2])


def main() -> int:
    files.fresh(RUN)
    work = new_work_folder("work")
    reference = reference_wheel(work)
    rows: dict[str, dict[str, float]] = {}

    def row(key: str, baseline: float, seconds: float) -> None:
        ratio = round(baseline / seconds, 2)
        rows[key] = {
            "baseline_seconds": round(baseline, 2),
            "seconds": round(seconds, 2),
            "ratio": ratio,
        }
        say(f"{key}: {rows[key]}")

    def median(run: Callable[[], Cost]) -> float:
        return statistics.median(run().seconds for _ in range(3))

    base = StockBuild(RUN / "stock", work, RUN / "ccache-stock", ARCH, JOBS)
    base.prepare(CACHE)
    our_cold, wheel = source_to_wheel(work), wheel_in(work)
    compared = kernels.compare(reference, wheel)
    their_ops, our_ops = ops_of(reference, work), ops_of(wheel, work)
    say(f"ours took {our_cold.seconds:.0f} s; kernels: {compared}")
    their_cold = theirs(base)
    row("cold", their_cold.seconds, our_cold.seconds)
    (objects,) = work.glob("trees/vllm-*/objects")
    ninja = stock.outcome(work, "venv", BuildVenv).venv / "bin/ninja"
    row("critical_path", *(measure.critical_path(one, ninja) for one in (base.objects, objects)))
    sizes = {
        "peak_memory": (their_cold.peak_bytes, our_cold.peak_bytes),
        "wheel_size": (base.wheel.stat().st_size, wheel.stat().st_size),
        "disk": (
            disk(base.folder, RUN / "ccache-stock"),
            disk(work / "trees", work / "out", RUN / "ccache-ours"),
        ),
    }
    say(f"bytes, for stock and for ours: {sizes}")
    ours(work, "all")
    row("noop", theirs(base).seconds, median(lambda: ours(work, "all")))
    patches: list[str] = []
    for key in EDITS:
        patches.append(f"--patch={edit(base.tree, key)}")
        row(key, theirs(base).seconds, ours(work, "stage", "vllm", *patches).seconds)
    noticed = kernels.compare(reference, wheel_in(work))["different"]
    second = new_work_folder("another/work")
    our_warm = source_to_wheel(second)
    moved = StockBuild(RUN / "another/stock", second, RUN / "ccache-stock", ARCH, JOBS)
    moved.prepare(CACHE)
    row("warm_cache", theirs(moved).seconds, our_warm.seconds)

    result = {
        **rows,
        **{key: {"baseline_bytes": pair[0], "bytes": pair[1]} for key, pair in sizes.items()},
        "kernels": compared,
        "kernels_different_after_edit": noticed,
        "ops": {"stock": len(their_ops), "different": sorted(their_ops ^ our_ops)},
        "wheel_sha256": files.sha256(wheel),
        "jobs": JOBS,
    }
    files.write(CHECKOUT / "benchmark.json", json.dumps(result, indent=2) + "\n")
    files.write(CHECKOUT / "docs/speed.svg", chart.draw(rows))
    same = not compared["different"] and their_ops == our_ops and their_ops
    return 0 if same and noticed else 1


if __name__ == "__main__":
    sys.exit(main())
