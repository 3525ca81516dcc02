"""Check the emulator's C++ with the ROCm root's clang-format and clang-tidy."""

import argparse
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rehearsal.emulator import libraries
from rehearsal.machine import pythons, roots
from rehearsal.places import HOME, MAKING_LOCK
from rehearsal.standins import vendor_index
from rocmbuild import files


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/lint-emulator", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: all of the emulator's")
    parser.add_argument("--format", action="store_true", help="only format the files, in place")
    pythons.add_argument(parser)
    options = parser.parse_args()
    os.environ.setdefault("UV_CACHE_DIR", str(HOME / "uv"))
    sources = options.files or libraries.sources()
    with files.locked(MAKING_LOCK):
        root = roots.with_rocm()

    def passes(tool: str, *words: str | Path) -> bool:
        return subprocess.run(root.command([libraries.LLVM / tool, *words])).returncode == 0

    if not passes("clang-format", *(["-i"] if options.format else ["-n", "-Werror"]), *sources):
        raise SystemExit("scripts/lint-emulator --format mends the formatting.")
    if options.format:
        return
    with files.locked(MAKING_LOCK):
        wheel = vendor_index.torch_wheels(pythons.choose(options.root_python), "2.11")["2.11"]
        flags = libraries.flags(libraries.unpack(wheel))
    units = [source for source in reversed(sources) if source.suffix == ".cpp"]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(lambda unit: passes("clang-tidy", "--quiet", unit, "--", *flags), units)
        if not all(list(results)):
            raise SystemExit("clang-tidy found faults.")
    print(f"clang-format and clang-tidy passed {len(sources)} files.")


if __name__ == "__main__":
    main()
