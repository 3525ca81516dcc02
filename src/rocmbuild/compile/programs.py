"""Find and hash the compilers, linkers and device libraries that a build uses."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rocmbuild import files, process
from rocmbuild.errors import HostError
from rocmbuild.process import Task
from rocmbuild.stacks.layouts import Rocm

# In AMD's wheels, clang++ is only a stub that starts clang-NN.
_BESIDE_CLANG = (
    *("clang-[0-9]*", "*lld", "*.cfg", "llvm-link"),
    *("clang-offload-bundler", "clang-linker-wrapper"),
)
_COMPILER_LIBRARY = re.compile(r"=> (/\S*/lib(?:LLVM|clang|lld|bfd)[^/\s]*)")


def on_path() -> dict[str, Path]:
    """Find g++, and the other programs that it or CMake takes from PATH."""
    found: dict[str, Path] = {}
    for name in ("g++", "gcc", "as", "ld"):
        folders = process.search_path().split(":")
        for program in map(Path, filter(None, (shutil.which(name, path=one) for one in folders))):
            if "ccache" not in program.resolve().name:  # A compiler cache may pose as the compiler.
                found[name] = program
                break
    if "g++" not in found:
        raise HostError("g++ is not on PATH.", "Install it; rocmbuild doctor gives the command.")
    return found


def version_of(task: Task, compiler: Path) -> str:
    broken = HostError(f"{compiler} doesn't run.", "Install it again.")
    said = task.run([compiler, "--version"], capture=True, or_raise=broken).stdout
    return said.partition("\n")[0]


def fingerprint(task: Task, rocm: Rocm, host: dict[str, Path]) -> tuple[str, list[str]]:
    """Return the toolchain's hash, and the files and folders whose change could alter it."""
    clang, bitcode = rocm.clang or Path(), rocm.bitcode or Path()
    beside = [path for pattern in _BESIDE_CLANG for path in sorted(clang.parent.glob(pattern))]
    compiler = task.run([host["g++"], "-print-prog-name=cc1plus"], capture=True).stdout
    programs = [path for path in (clang, *beside, *host.values(), Path(compiler)) if path.is_file()]
    libraries = sorted({library for one in programs for library in _libraries_of(task, one)})
    every = [*programs, *libraries, *sorted(filter(Path.is_file, bitcode.iterdir()))]
    hashes = {real: _hash(real) for real in {path.resolve() for path in every}}
    digest = files.digest([(path.name, hashes[path.resolve()]) for path in every])
    return digest, list(map(str, (*every, clang.parent, bitcode)))


def _hash(program: Path) -> str:
    with program.open("rb") as stream:
        if stream.read(2) != b"#!":
            return files.sha256(program)
        # Ignore the home folder in a wrapper script, so that users can share a compiler cache.
        return hashlib.sha256(stream.read().replace(bytes(Path.home()) + b"/", b"~/")).hexdigest()


def _libraries_of(task: Task, program: Path) -> Iterator[Path]:
    """Yield the LLVM, clang, lld and bfd shared libraries that `program` loads.

    A distribution's compiler is a small executable with its code in shared libraries.
    """
    with program.open("rb") as stream:
        is_binary = stream.read(4) == b"\x7fELF"
    if is_binary:
        env = {"LD_TRACE_LOADED_OBJECTS": "1"}
        said = task.run([program, "--version"], env=env, capture=True).stdout
        yield from map(Path, _COMPILER_LIBRARY.findall(said))
