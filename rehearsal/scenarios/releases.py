"""Rehearse other vLLM sources than the default release."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from uv import find_uv_bin

from rehearsal import stock
from rehearsal.places import HOME
from rehearsal.servers import ask, require
from rehearsal.standins import github
from rocmbuild import files
from rocmbuild.kernels import omissions
from rocmbuild.pipeline.outcomes import Resolved, SourceTree
from rocmbuild.settings import Settings
from rocmbuild.shipped import shipped
from rocmbuild.sources import patches, requirements
from rocmbuild.stacks import catalogue

KNOWN = catalogue.load_catalogue(Settings())
WORK = Path(os.environ.get("ROCMBUILD_WORK_DIR", ""))


def resolve(versions: Iterable[str]) -> None:
    """Run the source stage and the resolve for every release, or for --releases."""
    kernels = {"TRITON_KERNELS_SRC_DIR": str(github.triton_kernels())}
    for version in versions:
        row = KNOWN.releases[version]
        env = kernels if "/ROCm/" in (row.triton_kernels or "") else {}
        answer = ask("stage", "resolve", "--vllm", version, **env)
        require(answer["ok"], f"{version} is patched and resolves")
        source = stock.outcome(WORK, "source", SourceTree)
        torch = stock.outcome(WORK, "resolve", Resolved).lock.pin("torch")
        require(torch and torch.version.startswith(f"{row.torch}."), f"with torch {row.torch}")
        ours = {patch.name for patch in patches.built_in() if patch.fits(version)}
        faster = omissions.wanted(version, Settings(), ["gfx1151"])
        ours |= {one.patch.name for one in faster if one.is_expected}
        require(source.patches.keys() >= ours, f"all {len(ours)} patches and speed-ups are applied")
        read = requirements.read_facts(requirements.in_folder(source.tree), version)
        stale = [n for n in read.__struct_fields__ if getattr(read, n) != getattr(row, n)]
        require(stale == ["exclude_newer"], "its row says what its source says")
        for made in (source.tree.parent, *WORK.glob("trees/sdist-*")):
            files.remove(made)
        subprocess.run([find_uv_bin(), "cache", "prune", "--quiet"], check=True)


def configure() -> None:
    """Take the newest release as far as its first compiled object."""
    words = ["rocmbuild", "stage", "vllm", "--vllm", KNOWN.newest.version]
    env = os.environ | {"TRITON_KERNELS_SRC_DIR": str(github.triton_kernels())}
    with subprocess.Popen(words, env=env, stderr=subprocess.PIPE, text=True) as build:
        compiling = None
        for line in build.stderr or ():
            print(line, end="", file=sys.stderr)
            if not compiling and (compiling := re.match(r"\[vllm\] compiling", line)):
                build.send_signal(signal.SIGINT)
    require(compiling, f"CMake configures vLLM {KNOWN.newest.version}")
    newest = max(WORK.glob("trees/vllm-*/objects/compile_commands.json"), key=os.path.getmtime)
    targets = {Path(one["output"]).parts[1] for one in json.loads(newest.read_bytes())}
    modules = (*KNOWN.newest.hip_modules, *KNOWN.newest.host_modules)
    require({f"{name}.dir" for name in modules} <= targets, f"it would build {', '.join(modules)}")


def unlisted() -> None:
    """Build `latest` with a rocmbuild whose catalogue lacks that release."""
    copy = files.fresh(HOME / "unlisted")
    shutil.copytree(shipped("build").parent, copy / "rocmbuild")
    rows = copy / "rocmbuild/build/catalogue/releases.toml"
    files.write(rows, rows.read_text().rpartition("[[release]]")[0])
    kernels = str(github.triton_kernels())
    answer = ask("all", "--vllm=latest", PYTHONPATH=str(copy), TRITON_KERNELS_SRC_DIR=kernels)
    require(answer["ok"] and answer["untested"], "a release with no row builds, and is untested")
    require(
        f"vllm-{KNOWN.newest.version}+" in answer["wheel"], "it is the release that was removed"
    )


def refs() -> None:
    """Build main and a pull request of the stand-in repository."""
    github.vllm()
    for ref, modules in (("main", ["on_main"]), ("pr/1", ["in_pull_request", "on_main"])):
        answer = ask("all", "--vllm", ref)
        require(answer["ok"], f"--vllm {ref} builds and passes its checks")
        found = {file.stem for file in Path(answer["venv"]).glob("lib/*/site-packages/vllm/*.py")}
        require(found & {"on_main", "in_pull_request"} == set(modules), "it has that ref's files")


def bisect() -> None:
    """Bisect 20 commits on top of the default release. One of them spoils a kernel."""
    repository = HOME / "bisect-repository"
    files.remove(repository)
    github.start(repository, KNOWN.releases[Settings().vllm])
    for number in range(1, 21):
        name = "csrc/cuda_utils_kernels.cu" if number % 4 == 0 else "vllm/logger.py"
        with (repository / name).open("a") as file:
            file.write(f"{'//' if number % 4 == 0 else '#'} Change {number}\n")
        if number == 13:
            kernel = repository / "csrc/libtorch_stable/activation_kernels.cu"
            old, new = "1.0f + expf(", "1.5f + expf("
            require(old in kernel.read_text(), "the source has the SiLU that is to be spoilt")
            kernel.write_text(kernel.read_text().replace(old, new))
            culprit = github.commit(repository, "Tune SiLU")
        else:
            github.commit(repository, f"Change {number}")
    before = (WORK / "current").resolve()
    skip = f"--skip-gpu-test={os.environ['ROCMBUILD_SKIP_GPU_TEST']},answer,gguf*,*attention,int4*"
    answer = ask("bisect", Settings().vllm, "main", "--vllm", repository, skip)
    require(
        answer["commit"] == culprit, f"bisect names the commit in {len(answer['verdicts'])} builds"
    )
    require("silu_and_mul" in answer["failure"]["message"], "it names the kernel that is wrong")
    require((WORK / "current").resolve() == before, "the current build is as it was")


_STEPS: dict[str, Callable[..., None]] = {
    step.__name__: step for step in (resolve, configure, unlisted, refs, bisect)
}
# The stand-in torches that a step needs, besides the one for the default release.
_TORCH_SERIES = {"resolve": "all", "configure": "newest", "unlisted": "newest", "refs": "newest"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "steps:\n" + "".join(f"  {n:<11}{one.__doc__}\n" for n, one in _STEPS.items())
    parser.add_argument("steps", nargs="+", choices=_STEPS, metavar="STEP", help="see below")
    parser.add_argument(
        "--releases",
        nargs="+",
        choices=KNOWN.releases,
        default=KNOWN.releases,
        metavar="VERSION",
        help="the releases of the step `resolve`; default: all of the catalogue",
    )
    parser.set_defaults(needed_torches=_needed_torches)


def _needed_torches(options: argparse.Namespace) -> list[str]:
    return [_TORCH_SERIES[step] for step in options.steps if step in _TORCH_SERIES]


def run(options: argparse.Namespace) -> None:
    for name in options.steps:
        if name == "resolve":
            resolve(options.releases)
        else:
            _STEPS[name]()
