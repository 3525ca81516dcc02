"""Compile the emulator's libraries in the ROCm root, once for each version of their source."""

import os
import shutil
import subprocess
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rehearsal.machine.roots import Root
from rehearsal.places import CACHE, HOME, making
from rocmbuild import files

SOURCE = Path(__file__).parent
LLVM = Path("/usr/lib/llvm-22/bin")
_FLAGS = (
    *("-std=c++23", "-O2", "-march=x86-64-v3", "-fPIC", "-Wall", "-Wextra", "-Werror"),
    "-Wno-pass-failed",  # Loops that call libm ask to be vectorised too, and cannot be.
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-semantic-interposition"),
    *("-D__HIP_PLATFORM_AMD__", f"-I{SOURCE}"),
)
_DRIVER = [path for path in SOURCE.glob("driver/*.cpp") if path.name != "preload.cpp"]
# Each library's sources and link flags. The process has loaded HIP and torch before they are used.
_LIBRARIES = {
    "libemulator.so": ([*SOURCE.glob("isa/*.cpp"), *_DRIVER], ["-Wl,-Bsymbolic"]),
    "libpreload.so": ([SOURCE / "driver/preload.cpp"], ["-Wl,--as-needed"]),
    "libcuda_runtime.so": (
        [SOURCE / "torch/allocator.cpp", SOURCE / "torch/cuda_runtime.cpp"],
        ["-lemulator", "-lamdhip64"],
    ),
}
_FALLBACK = ([SOURCE / "torch/cpu_fallback.cpp"], ["-ltorch_cpu", "-lc10"])
_Libraries = Mapping[str, tuple[list[Path], list[str]]]


def sources() -> list[Path]:
    return sorted(path for path in SOURCE.rglob("*") if path.suffix in (".cpp", ".h"))


def flags(torch: Path) -> list[str]:
    """Return the compiler's flags, given the folder of an unpacked torch."""
    return [*_FLAGS, "-isystem", str(torch / "include")]


def make(root: Root, torch_wheels: Mapping[str, Path]) -> list[Path]:
    """Return the compiled libraries, with a CPU fallback for each series of torch."""
    hashes = [root.folder.name, *(files.sha256(path) for path in (*sources(), Path(__file__)))]
    folders = [HOME / "gpu" / f"libraries-{files.digest(hashes)}"]
    if not folders[0].exists():
        with making(folders[0], "the emulated GPU") as draft:
            _compile(root, _LIBRARIES, HOME, draft)
    for series, wheel in torch_wheels.items():
        folders.append(HOME / "gpu" / f"fallback-{files.digest([wheel, hashes])}")
        if not folders[-1].exists():
            torch = unpack(wheel)
            with making(folders[-1], f"the CPU fallback for torch {series}") as draft:
                _compile(root, {f"libcpu_fallback-{series}.so": _FALLBACK}, torch, draft)
    return [library for folder in folders for library in folder.iterdir()]


def unpack(wheel: Path) -> Path:
    """Return a folder with torch's headers, and the libraries that the fallback links to."""
    folder = HOME / "gpu" / f"torch-{files.digest(wheel)}"
    wanted = ("torch/include/", "torch/lib/libtorch_cpu.so", "torch/lib/libc10.so")
    if not folder.exists():
        with making(folder, "a copy of torch's headers") as draft, zipfile.ZipFile(wheel) as packed:
            packed.extractall(
                draft, [name for name in packed.namelist() if name.startswith(wanted)]
            )
    return folder / "torch"


def _compile(root: Root, wanted: _Libraries, torch: Path, out: Path) -> None:
    objects = files.fresh(out / "objects")
    env = {"PATH": "/usr/bin", "CCACHE_DIR": str(CACHE / "emulator-ccache")}

    def clang(*words: str | Path) -> None:
        if subprocess.run(root.command(["ccache", LLVM / "clang++", *words]), env=env).returncode:
            raise SystemExit("The emulated GPU didn't compile. --no-gpu goes without it.")

    def compile_one(source: Path) -> None:
        clang(*flags(torch), "-c", source, "-o", objects / f"{source.stem}.o")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        every = [source for units, _ in wanted.values() for source in units]
        list(pool.map(compile_one, every))
    for name, (units, link) in wanted.items():
        parts = sorted(objects / f"{source.stem}.o" for source in units)
        places = (f"-L{out}", f"-L{torch}/lib", "-Wl,-rpath,$ORIGIN")
        clang("-shared", *parts, "-o", out / name, f"-Wl,-soname,{name}", *places, *link)
    shutil.rmtree(objects)
