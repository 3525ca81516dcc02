"""Where a ROCm keeps its compiler, libraries and amdsmi. Reads files; runs nothing."""

import os
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct

from rocmbuild.host.view import HostView

# The packages that torch's LoadHIP.cmake requires.
CMAKE_PACKAGES = (
    *("hip", "amd_comgr", "hsa-runtime64", "hiprtc", "rocrand", "hiprand", "rocblas", "hipblas"),
    *("hipblaslt", "miopen", "hipfft", "hipsparse", "rocprim", "hipcub", "rocthrust"),
    *("hipsolver", "rocsolver"),
)
# The CMake packages that only some series of PyTorch's own torch require.
_ALSO_FOR_TORCH = {"2.12": ("rocm_smi",), "2.13": ("rocm_smi",)}
_LIBS = ("lib", "lib64", "lib/*-linux-gnu")
_LLVMS = ("lib/llvm", "llvm", "lib64/rocm/llvm", "lib/llvm-*")


class Rocm(Struct, frozen=True):
    root: Path
    layout: Literal["amd", "distribution"]
    version: str
    lib: Path
    clang: Path | None
    bitcode: Path | None
    amdsmi: Path | None
    missing_packages: tuple[str, ...]

    @property
    def series(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def lacks(self) -> tuple[str, ...]:
        """The components that a build needs and this ROCm lacks."""
        parts = {"clang": self.clang, "device-libs": self.bitcode, "amd_smi": self.amdsmi}
        return (*(name for name, path in parts.items() if not path), *self.missing_packages)


def installed(view: HostView, torch: str = "") -> list[Rocm]:
    """Return every ROCm on the machine, starting with the one that the user most likely means."""
    named = [Path(path) for path in [os.environ.get("ROCM_PATH", "")] if path.startswith("/")]
    roots = [*named, Path("/opt/rocm"), *reversed(view.glob("/opt", "rocm-*")), Path("/usr")]
    return [rocm for root in dict.fromkeys(roots) if (rocm := read(view, root, torch=torch))]


def read(view: HostView, root: Path, version: str = "", torch: str = "") -> Rocm | None:
    """Return the ROCm at `root`, if any. From 7.13 it lies in a folder such as core-7.13.

    `torch` is the series of torch that the ROCm is to serve.
    """
    version = version or _version(view, root)
    if not version:
        cores = view.glob(root, "core-*")
        return read(view, cores[-1], torch=torch) if cores else None

    def first(folder: Path, *patterns: str) -> Path | None:
        return next((m for p in patterns for m in reversed(view.glob(folder, p))), None)

    hip = first(root, *(f"{lib}/cmake/hip" for lib in _LIBS))
    lib = hip.parent.parent if hip else root / "lib"
    # A distribution may have several clangs. ROCm's is the one with device libraries.
    compilers = [
        (clang, first(clang.parent.parent, "amdgcn/bitcode", "lib/clang/*/amdgcn/bitcode"))
        for llvm in _LLVMS
        for clang in reversed(view.glob(root, f"{llvm}/bin/clang++"))
    ]
    clang, bitcode = min(compilers, key=lambda pair: not pair[1], default=(None, None))
    amdsmi = first(root, "share/amd_smi/amdsmi", "lib/python3/dist-packages/amdsmi")
    return Rocm(
        root=root,
        layout="amd" if lib == root / "lib" else "distribution",
        version=version,
        lib=lib,
        clang=clang,
        bitcode=first(root, "amdgcn/bitcode") or bitcode,
        amdsmi=amdsmi,
        missing_packages=tuple(
            name
            for name in (*CMAKE_PACKAGES, *_ALSO_FOR_TORCH.get(torch, ()))
            if not any(view.exists(top / "cmake" / name) for top in (lib, root / "share"))
        ),
    )


def _version(view: HostView, root: Path) -> str:
    if match := re.match(r"\d+\.\d+(\.\d+)?", view.read(root / ".info/version")):
        return match[0]
    # HIP's version is ROCm's only up to 7.2, so it comes last.
    for file, prefix in (
        ("include/rocm-core/rocm_version.h", "ROCM"),
        ("share/hip/version", "HIP"),
    ):
        pattern = rf"{prefix}_VERSION_(?:MAJOR|MINOR|PATCH)[ \t=]+(\d+)"
        if numbers := re.findall(pattern, view.read(root / file)):
            return ".".join(numbers[:3])
    return ""
