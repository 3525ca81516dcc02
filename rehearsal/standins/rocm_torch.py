"""A stand-in for ROCm's torch, made from the public CUDA wheel.

From 2.11, ROCm's torch keeps the `c10::cuda` names, so the CUDA libraries satisfy the linker.
With converted headers and CMake files it compiles, links and loads HIP extensions and computes on
the CPU. It has no GPU kernels of its own; where the emulated GPU is, it launches those of others.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from rehearsal.standins import nvidia_libraries

HIP_VERSION = "7.2.53211"
ROCM_VERSION = "7.2.4"

# Where each header folder lies in torch's own source tree, which is the layout hipify expects.
_HEADERS = {
    "c10/cuda": "",
    "torch/csrc": "",
    "torch/headeronly": "",
    "ATen/cuda": "aten/src",
    "ATen/native/cuda": "aten/src",
    "THC": "aten/src",
}
_HIPIFY = """
import sys
from hipify.hipify_python import hipify
hipify(sys.argv[1], output_directory=sys.argv[1], hip_clang_launch=True, show_progress=False)
"""
# ROCm's torch brings hipBLAS into the process, and vLLM's stable extension counts on it.
# It also brings librocm_smi64, whose symbols have the same names as some of libamd_smi's.
_BEFORE_LIBRARIES = """
ctypes.CDLL("libhipblas.so.3", mode=ctypes.RTLD_GLOBAL)
ctypes.CDLL("librocm_smi64.so.7", mode=ctypes.RTLD_GLOBAL)
if _emulated := os.path.exists("/opt/emulated-gpu/emulated_torch.py"):
    import runpy as _runpy
    _emulator = _runpy.run_path("/opt/emulated-gpu/emulated_torch.py")
    _emulator["before_libraries"]()
"""
_AFTER_IMPORT = """
_C._cuda_getArchFlags = lambda: "gfx942 gfx1100 gfx1150 gfx1151"
if _emulated:
    _emulator["after_import"](sys.modules[__name__])
"""
# What ROCm's torch exports to all that link to it: HIP_CXX_FLAGS and
# Caffe2_PUBLIC_HIP_DEPENDENCY_LIBS in its cmake/Dependencies.cmake.
_OPTIONS = """-fPIC -D__HIP_PLATFORM_AMD__=1 -DCUDA_HAS_FP16=1 -DUSE_ROCM
    -D__HIP_NO_HALF_OPERATORS__=1 -D__HIP_NO_HALF_CONVERSIONS__=1 -DTORCH_HIP_VERSION=702
    -Wno-shift-count-negative -Wno-shift-count-overflow -DCAFFE2_USE_MIOPEN
    -DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_HIP -DHIPBLAS_V2 -DHIP_ENABLE_WARP_SYNC_BUILTINS"""
_LINKED = """hip::host MIOpen hiprtc::hiprtc roc::hipblas roc::rocblas hip::hipfft hip::hiprand
    roc::hipsparse roc::hipsolver roc::hipblaslt roc::rocsolver"""
_LOADS_LIBRARIES = "\nif (USE_RTLD_GLOBAL_WITH_LIBTORCH or"


def convert(site: Path, scratch: Path, others: list[Path]) -> None:
    """Turn the unpacked CUDA wheel in `site` into the stand-in; `others` also link to NVIDIA."""
    torch = site / "torch"
    _hipify_headers(torch, scratch)
    _switch_cmake_to_hip(torch / "share/cmake")
    edit(
        torch / "version.py",
        ("cuda: Optional[str] = '13.0'", "cuda: Optional[str] = None"),
        ("hip: Optional[str] = None", f"hip: Optional[str] = '{HIP_VERSION}'"),
        ("rocm: Optional[str] = None", f"rocm: Optional[str] = '{ROCM_VERSION}'"),
    )
    edit(torch / "__init__.py", (_LOADS_LIBRARIES, _BEFORE_LIBRARIES + _LOADS_LIBRARIES))
    with (torch / "__init__.py").open("a") as module:
        module.write(_AFTER_IMPORT)
    for unused in ("libtorch_cuda_linalg.so", "libcaffe2_nvrtc.so"):
        (torch / "lib" / unused).unlink()
    nvidia_libraries.write_stubs(torch / "lib", [*(torch / "lib").glob("*.so"), *others])


def relabel(torch: Path, vision: Path, suffix: str, requires: list[str]) -> None:
    """Give the unpacked torch and torchvision the version and requirements of a ROCm build."""
    edit(torch / "torch/version.py", ("+cu130", f"+{suffix}"))
    edit(vision / "torchvision/version.py", ("+cu130", f"+{suffix}"))
    metadata = next(vision.glob("*-info/METADATA"))  # From 0.29 it has no exact pin of torch.
    metadata.write_text(re.sub(r"(torch \(?==[\d.]+)", rf"\1+{suffix}", metadata.read_text()))
    metadata = next(torch.glob("*-info/METADATA"))
    text = re.sub(r"(?m)^Requires-Dist: (cuda|nvidia|triton).*\n", "", metadata.read_text())
    added = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    metadata.write_text(text.replace("Requires-Dist: ", f"{added}Requires-Dist: ", 1))


def edit(path: Path, *changes: tuple[str, str]) -> None:
    text = path.read_text()
    for old, new in changes:
        if old not in text:
            raise SystemExit(f"{path} no longer holds {old!r}: the stand-in needs an update")
        text = text.replace(old, new)
    path.write_text(text)


def _hipify_headers(torch: Path, scratch: Path) -> None:
    include, tree = torch / "include", scratch / "tree"
    for folder, parent in _HEADERS.items():
        shutil.copytree(include / folder, tree / parent / folder)
    shutil.copytree(torch / "utils/hipify", scratch / "hipify")
    subprocess.run(
        [sys.executable, "-c", _HIPIFY, tree], cwd=scratch, check=True, stdout=subprocess.DEVNULL
    )
    for converted in (tree / "c10", tree / "torch", *(tree / "aten/src").iterdir()):
        shutil.copytree(converted, include / converted.name, dirs_exist_ok=True)
    edit(
        include / "ATen/hip/HIPConfig.h",
        ("AT_CUDNN_ENABLED() 1", "AT_CUDNN_ENABLED() 0"),
        ("#define AT_HIPSPARSELT_ENABLED() 1\n", ""),
        ("AT_ROCM_ENABLED() 0", "AT_ROCM_ENABLED() 1"),
    )


def _switch_cmake_to_hip(cmake: Path) -> None:
    load_hip = '\n  include("${CMAKE_CURRENT_LIST_DIR}/public/LoadHIP.cmake")'
    load_cuda = "\n  # The file public/cuda.cmake"
    config = cmake / "Caffe2/Caffe2Config.cmake"
    on = "if(1)" if "if(1)" + load_cuda in config.read_text() else "if(ON)"
    edit(
        config,
        ("if (OFF)" + load_hip, "if (ON)" + load_hip),
        (on + load_cuda, "if(OFF)" + load_cuda),
    )
    edit(cmake / "Torch/TorchConfig.cmake", (f"{on}\n  if(MSVC)", "if(OFF)\n  if(MSVC)"))
    targets = cmake / "Caffe2/Caffe2Targets.cmake"
    edit(
        targets,
        ("torch::cudart;c10_cuda", ";".join([*_LINKED.split(), "c10_cuda"])),
        ("torch::cudart", "hip::host"),
        (
            'INTERFACE_COMPILE_DEFINITIONS "USE_NVSHMEM',
            f'INTERFACE_COMPILE_OPTIONS "{";".join(_OPTIONS.split())}"\n'
            '  INTERFACE_COMPILE_DEFINITIONS "USE_ROCM;ROCM_VERSION=70204',
        ),
    )
    # Before 2.13 the CUDA build exports this relative path, which CMake refuses.
    relative = '  INTERFACE_SYSTEM_INCLUDE_DIRECTORIES "include"\n'
    targets.write_text(targets.read_text().replace(relative, ""))
