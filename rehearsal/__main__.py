"""Run the installed product in a root that has the real ROCm compiler."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from rehearsal.emulator import device, libraries
from rehearsal.machine import hosts, pythons, roots
from rehearsal.machine.roots import Root
from rehearsal.places import CACHE, CHECKOUT, HOME, say
from rehearsal.standins import github, vendor_index
from rocmbuild import files, process
from rocmbuild.settings import Settings
from rocmbuild.sources import naming
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.query import StackQuery
from rocmbuild.stacks.releases import Release

_NO_TEST_CHOSEN = 5  # pytest's exit code


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="scripts/rehearse",
        allow_abbrev=False,
        description="Build vLLM with the real ROCm compiler and a stand-in torch, prove it on an"
        " emulated GPU, and run the slow tests. Further arguments go to `rocmbuild all`.",
    )
    parser.add_argument("--quick", action="store_true", help="stop after the canary")
    parser.add_argument("--no-tests", action="store_true", help="leave out the slow tests")
    parser.add_argument("--host", choices=hosts.INDEXES, default="debian", help="where ROCm is")
    parser.add_argument(
        "--index",
        choices=("7.2", *vendor_index.SDKS),
        help="the stand-in index; default: the one that rocmbuild would choose",
    )
    parser.add_argument(
        "--torch-series",
        action="append",
        default=[],
        choices=(*vendor_index.TORCHES, "newest", "all"),
        help="a stand-in torch to add to the index, besides the one for the --vllm release",
    )
    parser.add_argument("--no-network", action="store_true", help="cut the root off, for --run")
    gpu = parser.add_mutually_exclusive_group()
    gpu.add_argument(
        "--gpu", choices=device.MODELS, help="the GPU to emulate; default: the first --arch"
    )
    gpu.add_argument("--no-gpu", action="store_true", help="a machine with no GPU")
    parser.add_argument(
        "--run", nargs=argparse.REMAINDER, help="run this command in the root, in place of a build"
    )
    parser.add_argument("--arch", action="append", help="default: the emulated GPU, gfx1151")
    parser.add_argument("--work-dir", type=Path, help="default: one for each host")
    # argparse would drop a `--` from the command, with all that follows it.
    words = sys.argv[1:]
    end = words.index("--run") if "--run" in words else len(words)
    options, passed_on = parser.parse_known_args(words[:end])
    options.run = words[end + 1 :]
    if end < len(words) and not options.run:
        parser.error("--run needs a command")
    return options, passed_on


def source_of(arguments: list[str]) -> tuple[Release, bool]:
    """Return the release that --vllm names or is taken to be like, and whether it is a git ref."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--vllm", default=Settings().vllm)
    known, named = catalogue.load(Settings()), parser.parse_known_args(arguments)[0].vllm
    is_git = bool(naming.git_ref(named))
    like = known.newest if is_git or named == "latest" else known.releases[Settings().vllm]
    return known.releases.get(named, like), is_git


def run_inside(root: Root, argv: Sequence[str | Path], env: dict[str, str]) -> int:
    """Pass signals on: bubblewrap wouldn't, and would end before the command has cleaned up."""
    child = subprocess.Popen(root.command(argv), env=env, process_group=0)

    def forward(number: int, frame: object) -> None:
        for command in psutil.Process(child.pid).children():
            command.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, forward)
    return child.wait()


def run_slow_tests(root: Root, bare: Root, flags: list[str], env: dict[str, str]) -> int:
    """Run the tests that are marked `no_gpu` in the root `bare`, and the others in `root`."""
    say("running the slow tests on that build")
    # stdout stays the product's, for --json.
    pytest = 'python -m pytest -q -p no:cacheprovider -n auto --dist loadgroup -m "$1"'
    script = f'cd "$0" && exec {pytest} ${{REHEARSAL_TESTS:-tests/slow}} >&2'
    given = {"REHEARSAL_FLAGS": "\n".join(flags), "REHEARSAL_CWD": str(Path.cwd())}
    env = env | given
    codes = []
    for place, marker in ((root, "not no_gpu"), (bare, "no_gpu")):
        codes.append(run_inside(place, ["sh", "-c", script, CHECKOUT, marker], env))
        if codes[-1] not in (0, _NO_TEST_CHOSEN):
            return codes[-1]
    return min(codes)


def main() -> int:
    options, passed_on = parse()
    HOME.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("UV_CACHE_DIR", str(HOME / "uv"))
    with files.locked(HOME / "making.lock"):  # Another rehearsal may need the same stand-ins.
        python = pythons.choose()
        root = hosts.make(options.host)
        if options.no_network:
            root = replace(root, extra=(*root.extra, "--unshare-net"))
        release, is_git = source_of([*passed_on, *options.run])
        archs = ",".join(options.arch or [options.gpu or "gfx1151"])
        sdk = (
            StackQuery(tuple(archs.split(",")), release, catalogue.load(Settings())).default().rocm
        )
        rocm = options.index or hosts.INDEXES[options.host] or sdk
        every = [*vendor_index.TORCHES]
        for name in (*options.torch_series, release.torch):
            for series in {"all": every, "newest": every[-1:]}.get(name, [name]):
                index = vendor_index.for_rocm(rocm, python, series)
        product = pythons.install_product(python)
        work = options.work_dir or HOME / f"work-{options.host}".removesuffix("-debian")
        passed = ("HOME", "TERM", "*COLOR*", "CCACHE_*", "HF_*", "REHEARSAL_*")
        env = process.inherited(*process.GIT, *process.UV, *passed)
        env |= {name: text for name, text in os.environ.items() if name.startswith("ROCMBUILD_")}
        env |= {"PATH": f"{product}/bin:/usr/bin", "LANG": "C.UTF-8", "REHEARSAL_HOME": str(HOME)}
        env |= github.VARIABLES
        if is_git:
            github.vllm()
        elif "/ROCm/" in (
            release.triton_kernels or ""
        ):  # No stand-in has the commit that it names.
            env["TRITON_KERNELS_SRC_DIR"] = str(github.triton_kernels())
        bare = root
        gpu = None if options.no_gpu else options.gpu or device.first_among(archs)
        if gpu:
            torch = vendor_index.torch_wheels(python, series)
            root = device.attach(root, libraries.libraries(roots.with_rocm(), torch), gpu)
            env = device.VARIABLES | env | process.inherited("HSA_EMULATOR_LOG")
    with vendor_index.serving() as address:
        settings = {
            "arch": archs,
            "python": str(python.path),
            "torch-index": f"{address}/{index.name}/simple/",
            "work-dir": str(work.expanduser().resolve()),
            "cache-dir": str(CACHE),
        }
        if not index.name.startswith(
            "rocm7.2-"
        ):  # uv prefers this index to the user's default one.
            env["UV_INDEX"] = f"{address}/{vendor_index.decoys().name}/simple/"
        variables = {f"ROCMBUILD_{k.upper().replace('-', '_')}": v for k, v in settings.items()}
        if options.run:
            return run_inside(root, options.run, variables | env)
        # The index above suits the vLLM that the flags name, whatever an earlier rehearsal built.
        flags = ["--no-keep-vllm", *(f"--{n}={value}" for n, value in settings.items()), *passed_on]
        goal = ["stage", "canary"] if options.quick else ["all"]
        code = run_inside(root, [product / "bin/rocmbuild", *goal, *flags], env)
        if not (code or options.quick or options.no_tests or options.host != "debian"):
            code = run_slow_tests(root, bare, flags, env)
        if gpu:
            say(f"the GPU was an emulated {gpu}; nothing ran on real hardware")
        return code


sys.exit(main())
