"""Plant each fault of faults.toml in a copy of the build, and see whether verify fails.

Run it once on a build of each release that has faults. Results are kept, so a run resumes where
the last one stopped. They are dropped when the checks or the fault change.
"""

import argparse
import contextlib
import difflib
import os
import subprocess
import time
import tomllib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

import rocmbuild.verify
from rehearsal import stock
from rehearsal.arguments import one_of
from rehearsal.places import HOME, say
from rehearsal.servers import ask, require
from rocmbuild import files
from rocmbuild.pipeline.outcomes import SourceTree, VllmWheel
from rocmbuild.serving.preflight import installed
from rocmbuild.shipped import shipped
from rocmbuild.sources import trees
from rocmbuild.verify import gpu

OUT = HOME / "planted-faults"
_WANTED_SHARE = 0.9


class PlantedFault(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    name: str
    vllm: str
    language: Literal["Python", "Triton", "HIP"]
    effect: str
    file: str
    old: str
    new: str
    try_first: str = "answer"

    def applied(self, text: str) -> str:
        if self.old not in text:
            raise SystemExit(f"The fault {self.name} doesn't fit {self.file}.")
        return text.replace(self.old, self.new)


class Detection(Struct):
    caught_by: str | None
    detail: str


def load() -> list[PlantedFault]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["fault"]
    return msgspec.convert(tables, list[PlantedFault])


@contextlib.contextmanager
def planted(fault: PlantedFault, venv: Path, work: Path) -> Iterator[Path]:
    """Yield a copy of the build `venv` that has the fault. The build's own files stay whole."""
    copy = work.with_name(f"planted-{os.getpid()}")
    subprocess.run(["cp", "-al", venv.resolve(), copy], check=True)
    try:
        (copy / "rocmbuild-wheel").unlink()
        (site,) = copy.glob("lib/*/site-packages")
        if fault.language == "HIP":
            with zipfile.ZipFile(_compile(fault, work)) as wheel:
                for name in (name for name in wheel.namelist() if name.endswith(".so")):
                    files.write(site / name, wheel.read(name))
        else:
            text = fault.applied((site / fault.file).read_text())
            compile(text, fault.file, "exec")  # A fault that doesn't parse would be too easy.
            files.write(site / fault.file, text)
        yield copy
    finally:
        files.remove(copy)


def _compile(fault: PlantedFault, work: Path) -> Path:
    """Return the wheel of the release with the fault as a patch."""
    flags = f"--vllm={fault.vllm}", f"--work-dir={work}"
    require(ask("stage", "source", *flags)["ok"], f"vLLM {fault.vllm}'s source is there")
    before = (stock.outcome(work, "source", SourceTree).tree / fault.file).read_text()
    lines = before.splitlines(True), fault.applied(before).splitlines(True)
    diff = difflib.unified_diff(*lines, f"a/{fault.file}", f"b/{fault.file}")
    files.write(patch := OUT / f"{fault.name}.patch", "".join(diff))
    require(ask("stage", "vllm", *flags, f"--patch={patch}")["ok"], f"{fault.name} compiles")
    return stock.outcome(work, "vllm", VllmWheel).files[0]


def verify(venv: Path, first: str) -> Detection:
    """Run the test `first`, and the rest of the two checks only if that test passes."""
    never = gpu.skipped(os.environ["ROCMBUILD_SKIP_GPU_TEST"].split(","))
    every = {*gpu.TESTS, "answer"}
    for skipped in (every - {first}, never | {first}):
        flags = "--check=gpu", "--check=answer", f"--skip-gpu-test={','.join(skipped)}"
        for check in ask("verify", f"--venv={venv}", *flags)["checks"]:
            if check["status"] == "fail":
                return Detection(check["id"], check["detail"])
    return Detection(None, "")


def _result_file(fault: PlantedFault) -> Path:
    checks = trees.fingerprint(Path(rocmbuild.verify.__file__).parent)
    key = files.digest([fault, checks, files.sha256(shipped("build") / "catalogue/twins.toml")])
    return OUT / f"{fault.name}-{key}.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        type=one_of([fault.name for fault in load()]),
        help="default: all faults of the build's release",
    )


def run(options: argparse.Namespace) -> None:
    faults, work = {one.name: one for one in load()}, Path(os.environ["ROCMBUILD_WORK_DIR"])
    names = options.names
    release = (installed(options.venv, "vllm") or "").partition("+")[0]
    here = [name for name, fault in faults.items() if fault.vllm == release]
    if not here or set(names) - set(here):
        raise SystemExit(
            f"The build {options.venv} has only these faults: {', '.join(here) or 'none'}"
        )
    for fault in map(faults.__getitem__, names or here):
        if not _result_file(fault).exists():
            started = time.monotonic()
            with planted(fault, options.venv, work) as venv:
                files.write_json(_result_file(fault), verify(venv, fault.try_first))
            say(f"tried {fault.name} in {time.monotonic() - started:.0f} s")
    results = {
        name: msgspec.json.decode(_result_file(faults[name]).read_bytes(), type=Detection)
        for name in names or faults
        if _result_file(faults[name]).exists()
    }
    for name, result in results.items():
        say(f"{name}: {f'caught by {result.caught_by}' if result.caught_by else 'MISSED'}")
        print(f"    {result.detail[:200] or faults[name].effect}")
    caught = sum(bool(result.caught_by) for result in results.values())
    require(
        caught >= _WANTED_SHARE * len(results),
        f"the checks catch nine in ten faults: {caught} of the {len(results)} that were tried",
    )
