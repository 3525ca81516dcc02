"""Build vLLM with the real ROCm compiler and a stand-in torch, prove the build on an emulated GPU,
and run the slow tests. Further arguments go to `rocmbuild all`.
"""

import argparse
import os
from pathlib import Path

from rehearsal.machine import entry
from rehearsal.machine.entry import RehearsalMachine
from rehearsal.places import CHECKOUT, say
from rocmbuild.settings import Settings

_NO_TEST_CHOSEN = 5  # pytest's exit code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="stop after the canary")
    parser.add_argument("--no-tests", action="store_true", help="leave out the slow tests")
    parser.add_argument(
        "--tests",
        default=os.environ.get("REHEARSAL_TESTS") or "tests/slow",
        metavar="WORDS",
        help="pytest's arguments that choose the slow tests, in one word; default: %(default)s",
    )
    parser.add_argument(
        "--earlier-release",
        metavar="COMMIT",
        help="give tests/slow/test_closed_server.py that commit's `serve`, to see it fail",
    )
    parser.add_argument(
        "--run", nargs=argparse.REMAINDER, help="run this command in the root, in place of a build"
    )
    entry.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    with entry.prepared(options, _vllm_in([*options.more, *(options.run or ())])) as machine:
        if options.run:
            return machine.run(options.run)
        # The index suits the vLLM that the flags name, whatever an earlier rehearsal built.
        settings = (f"--{name}={value}" for name, value in machine.settings.items())
        flags = ["--no-keep-vllm", *settings, *options.more]
        goal = ["stage", "canary"] if options.quick else ["all"]
        program = machine.product / "bin/rocmbuild"
        code = entry.run_inside(machine.root, [program, *goal, *flags], machine.env)
        if not (code or options.quick or options.no_tests or options.host != "debian"):
            code = _run_slow_tests(machine, flags, options)
        if machine.gpu:
            say(f"the GPU was an emulated {machine.gpu}; nothing ran on real hardware")
        return code


def _vllm_in(words: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--vllm", default=Settings().vllm)
    return str(parser.parse_known_args(words)[0].vllm)


def _run_slow_tests(
    machine: RehearsalMachine, flags: list[str], options: argparse.Namespace
) -> int:
    """Run the tests that are marked `no_gpu` without the emulated GPU, and the others with it."""
    say("running the slow tests on that build")
    # stdout stays the product's, for --json. The shell splits $2, and expands its patterns.
    pytest = 'python -m pytest -q -p no:cacheprovider -n auto --dist loadgroup -m "$1"'
    script = f'cd "$0" && exec {pytest} $2 >&2'
    env = machine.env | {"REHEARSAL_FLAGS": "\n".join(flags), "REHEARSAL_CWD": str(Path.cwd())}
    if options.earlier_release:
        env["REHEARSAL_RELEASE"] = options.earlier_release
    codes = []
    for root, marker in ((machine.root, "not no_gpu"), (machine.root_without_gpu, "no_gpu")):
        command = ["sh", "-c", script, str(CHECKOUT), marker, options.tests]
        codes.append(entry.run_inside(root, command, env))
        if codes[-1] not in (0, _NO_TEST_CHOSEN):
            return codes[-1]
    return min(codes)
