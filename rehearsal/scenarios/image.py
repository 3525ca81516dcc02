"""Run build/Containerfile's steps in a throw-away root, with no container engine.

This shows that the commands work. FROM is replaced by a Debian root, and no image is made.
"""

import argparse
import time
from pathlib import Path

from rehearsal.machine import pythons, roots
from rehearsal.places import CHECKOUT, say
from rehearsal.standins import vendor_index
from rehearsal.standins.container_engine import StandinEngine, instructions, scratch_folder
from rocmbuild import process

_ROOTS = {"plain": lambda: roots.make("plain", ["ca-certificates"]), "rocm": roots.with_rocm}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheelhouse", type=Path, help="the wheelhouse to install in the image")
    parser.add_argument(
        "--root",
        default="plain",
        help="plain (no ROCm; the default), rocm (ROCm 7.2 under /usr), or the folder of a root",
    )
    parser.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument(
        "--run", nargs=argparse.REMAINDER, help="run this at the end, in place of rocmbuild verify"
    )
    pythons.add_argument(parser)


def run(options: argparse.Namespace) -> None:
    if not (options.wheelhouse / "SHA256SUMS").is_file():
        raise SystemExit(f"{options.wheelhouse} is not a wheelhouse")
    if options.root not in _ROOTS and not Path(options.root, "usr/bin/apt-get").exists():
        raise SystemExit(f"--root {options.root} is not plain, rocm or the folder of a Debian root")
    base = _ROOTS[options.root]().folder if options.root in _ROOTS else Path(options.root).resolve()
    given = process.inherited("PIP_INDEX_URL", "UV_DEFAULT_INDEX")
    given |= {name: value for name, _, value in (a.partition("=") for a in options.build_arg)}
    python = pythons.choose(options.root_python)
    started = time.monotonic()
    with scratch_folder() as scratch, vendor_index.serving():
        contexts = {"wheelhouse": options.wheelhouse.resolve()}
        engine = StandinEngine(base, scratch, python.path, contexts, given)
        for keyword, rest in instructions((CHECKOUT / "build/Containerfile").read_text()):
            say(f"{keyword} {base if keyword == 'FROM' else ' '.join(rest.split())}")
            engine.step(keyword, rest)
        say("trying the result, with no network and no wheelhouse")
        engine.require(["sh", "-c", 'command -v "$0"', engine.entrypoint[0]])
        engine.require(options.run or ["rocmbuild", "verify"], ["--unshare-net"])
    say(f"the Containerfile's steps passed in {time.monotonic() - started:.0f} s")
