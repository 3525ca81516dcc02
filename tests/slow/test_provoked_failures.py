"""Make real tools fail, and have `explain` name the fault from what they print.

Runs inside the rehearsal's root: a real ROCm under /usr, and no GPU. Nothing here uses the network.
"""

import os
import shutil
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from rocmbuild import diagnose

pytestmark = pytest.mark.no_gpu
VENV = Path(os.environ["REHEARSAL_BUILD_VENV"])
SOURCE = Path(os.environ["REHEARSAL_SOURCE"])
PYTHON = VENV / "bin/python"
SITE = next(VENV.glob("lib/python*/site-packages"))
CLANG = Path("/usr/lib/llvm-22/bin/clang++")
HIP = (CLANG, "-x", "hip", "-fsyntax-only", "--offload-device-only")
KERNEL = "__attribute__((global)) void kernel() {}\n"
ENVIRONMENT = {
    "PATH": f"{VENV / 'bin'}:/usr/bin",
    "LC_ALL": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",
    "HIP_DEVICE_LIB_PATH": "/usr/lib/llvm-22/lib/clang/22/amdgcn/bitcode",
}
UV_PIP = (find_uv_bin(), "--no-config", "--no-cache", "--offline", "pip")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name: str, text: str = "") -> Path:
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def run(*argv, **variables) -> subprocess.CompletedProcess:
    return subprocess.run(
        argv,
        env=ENVIRONMENT | {"HOME": str(Path.cwd())} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=120,
    )


def failure(*argv, **variables) -> bytes:
    done = run(*argv, **variables)
    assert done.returncode, done.stdout.decode()
    return done.stdout


def cmake_failure(body: str, *options, minimum="3.26", languages="NONE", **variables) -> bytes:
    head = f"cmake_minimum_required(VERSION {minimum})\nproject(tiny {languages})\n"
    write("CMakeLists.txt", head + body)
    return failure("cmake", "-GNinja", "-S.", "-Bbuild", *options, **variables)


def local_index(name: str, package: str, version: str) -> str:
    file = f"{package}-{version}-py3-none-any.whl"
    page = write(f"{name}/{package}/index.html", f'<a href="{file}">{file}</a>')
    with zipfile.ZipFile(page.with_name(file), "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        wheel.writestr(f"{package}-{version}.dist-info/METADATA", metadata)
    return page.parent.parent.as_uri()


def resolve_failure(requirement: str, *options) -> bytes:
    return failure(*UV_PIP, "compile", "-p", PYTHON, write("wanted.in", requirement), *options)


def assert_explained(log: bytes, kind: str, first_error: str) -> None:
    print(log.decode())  # pytest shows it if an assertion fails.
    assert [finding.kind for finding in diagnose.of_output(log).findings][:1] == [kind]
    assert first_error in diagnose.of_output(log).first_error


def test_clang_without_device_libraries():
    source = write("kernel.hip", KERNEL)
    log = failure(*HIP, "--offload-arch=gfx1151", source, HIP_DEVICE_LIB_PATH=str(Path.cwd()))
    assert_explained(log, "rocm-device-libs", "device library")


def test_cmake_hiding_the_missing_device_libraries():
    log = cmake_failure(
        "",
        f"-DCMAKE_HIP_COMPILER={CLANG}",
        "-DCMAKE_HIP_COMPILER_ROCM_LIB=/usr/lib/x86_64-linux-gnu",
        languages="HIP",
        ROCM_PATH="/usr",
        HIP_DEVICE_LIB_PATH=str(Path.cwd()),
    )
    assert_explained(log, "rocm-device-libs", "CMake Error")


def test_clang_choosing_a_gcc_that_has_no_headers():
    gcc = write("gcc/lib/gcc/x86_64-linux-gnu/99/crtbegin.o").parent
    source = write("kernel.hip", KERNEL)
    log = failure(*HIP, "--offload-arch=gfx1151", f"--gcc-install-dir={gcc}", source)
    assert_explained(log, "libstdcxx-missing", "error: ")


def test_asking_for_the_target_of_a_gpu_that_is_not_there():
    log = failure(*HIP, "--offload-arch=native", write("kernel.hip", KERNEL))
    assert_explained(log, "gpu-less-build", "architecture")


def test_a_target_that_clang_does_not_know():
    log = failure(*HIP, "--offload-arch=gfx1159", write("kernel.hip", KERNEL))
    assert_explained(log, "wrong-arch", "gfx1159")


def test_clang_as_host_compiler_for_the_include_in_stock_vllm():
    source = write("spinloop.cpp", "#include <mwaitxintrin.h>\n")
    log = failure(CLANG, "-fsyntax-only", "-fcolor-diagnostics", source)
    assert_explained(log, "host-compiler", "mwaitxintrin.h")


def test_vllm_source_without_python_headers():
    log = failure("g++", "-fsyntax-only", "-fdiagnostics-color", SOURCE / "csrc/spinloop.cpp")
    assert_explained(log, "python-headers", "#include <Python.h>")


def test_vllms_cmake_without_python_headers():
    log = cmake_failure(
        f'include({SOURCE}/cmake/utils.cmake)\nfind_python_from_executable({PYTHON} "3.12")\n',
        f"-DPython_INCLUDE_DIR={Path.cwd()}",
    )
    assert_explained(log, "python-headers", "CMake Error")


def test_a_compiler_that_is_killed():
    # Reading a pipe that nobody writes to holds the compiler still, at no cost.
    os.mkfifo("stuck.h")
    source = write("big.cpp", '#include "stuck.h"\n')
    command = ["g++", "-fsyntax-only", source]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE) as driver:
        while not (compilers := psutil.Process(driver.pid).children()):
            assert driver.poll() is None
            time.sleep(0.01)
        os.kill(compilers[0].pid, signal.SIGKILL)
        log = driver.communicate()[1]
    assert_explained(log, "compiler-oom", "Killed")


def test_a_compiler_writing_to_a_full_disk():
    log = failure("g++", "-S", write("one.cpp", "int one = 1;\n"), "-o", "/dev/full")
    assert_explained(log, "disk-full", "No space left")


def test_a_rocm_library_without_its_cmake_package():
    log = cmake_failure(
        "find_package(rocthrust REQUIRED)\n",
        "-DCMAKE_FIND_ROOT_PATH=/absent",
        "-DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY",
    )
    assert_explained(log, "rocm-dev-package", "rocthrustConfig.cmake")


def test_torchs_cmake_with_a_stale_rocm_path():
    load_hip = SITE / "torch/share/cmake/Caffe2/public/LoadHIP.cmake"
    log = cmake_failure(f"include({load_hip})\n", ROCM_PATH=str(Path.cwd() / "rocm-6.4.0"))
    assert_explained(log, "rocm-path", "ROCM_PATH")


def test_pkg_config_without_libdrm():
    body = "find_package(PkgConfig REQUIRED)\npkg_check_modules(DRM REQUIRED libdrm)\n"
    log = cmake_failure(body, PKG_CONFIG_LIBDIR=str(Path.cwd()))
    assert_explained(log, "libdrm-missing", "- libdrm")


def test_a_cmake_that_is_too_old_for_the_project():
    assert_explained(cmake_failure("", minimum="9.0"), "cmake-version", "9.0 or higher")


def test_fetchcontent_failing_to_clone():
    log = cmake_failure(
        "include(FetchContent)\n"
        f"FetchContent_Declare(triton_kernels GIT_REPOSITORY {Path.cwd()}/absent GIT_TAG main)\n"
        "FetchContent_MakeAvailable(triton_kernels)\n"
    )
    assert_explained(log, "fetchcontent-network", "absent")


def test_a_vendor_index_hiding_a_newer_package():
    vendor = local_index("vendor", "cmake", "3.25.0")
    general = local_index("general", "cmake", "3.31.0")
    log = resolve_failure("cmake>=3.26.1", "--index", vendor, "--default-index", general)
    assert_explained(log, "uv-index-strategy", "cmake>=3.26.1")


def test_a_pin_on_a_nightly_that_was_deleted():
    index = local_index("nightly", "torch", "2.12.0.dev20260401")
    log = resolve_failure("torch==2.11.0.dev20260206+rocm7.0", "--default-index", index)
    assert_explained(log, "nightly-gone", "dev20260206")


def test_installing_amdsmi_from_a_folder_that_takes_no_writes():
    project = write("share/amd_smi/pyproject.toml", '[project]\nname = "amdsmi"\nversion = "7"\n')
    # Permissions don't stop root. A file where setuptools wants its folder stops anyone.
    write("share/amd_smi/amdsmi.egg-info")
    options = ("-p", PYTHON, "--no-build-isolation", "--target", "site")
    log = failure(*UV_PIP, "install", *options, project.parent)
    assert_explained(log, "amdsmi-readonly-source", "amdsmi.egg-info")


def test_a_source_tree_without_git_metadata():
    log = failure(PYTHON, "-c", "import setuptools_scm; setuptools_scm.get_version()")
    assert_explained(log, "scm-version", "LookupError")


def test_a_rust_extension_without_rust():
    write("Cargo.toml", '[package]\nname = "front"\nversion = "0.1.0"\n')
    setup = write(
        "setup.py",
        "from setuptools import setup\nfrom setuptools_rust import RustExtension\n"
        "setup(name='front', rust_extensions=[RustExtension('front')])\n",
    )
    log = failure(PYTHON, setup, "build_rust", PATH=str(VENV / "bin"))
    assert_explained(log, "rust-toolchain", "Rust compiler")


def test_source_that_needs_a_newer_torch():
    source = write(
        "view.cpp",
        "#include <torch/headeronly/core/ScalarType.h>\n"
        "torch::headeronly::AddedInTheNextRelease value;\n",
    )
    log = failure("g++", "-fsyntax-only", f"-I{SITE}/torch/include", source)
    assert_explained(log, "torch-too-old", "2 | torch::headeronly::AddedInTheNextRelease")


def test_an_extension_built_for_another_torch():
    source = write(
        "ops.cpp",
        "namespace c10::hip { int getCurrentHIPStream(signed char); }\n"
        "int stream = c10::hip::getCurrentHIPStream(0);\n",
    )
    library = (f"-L{SITE}/torch/lib", "-lc10", f"-Wl,-rpath,{SITE}/torch/lib")
    assert run("g++", "-shared", "-fPIC", source, "-o", "_C.abi3.so", *library).returncode == 0
    log = failure(PYTHON, "-c", "import _C")
    assert_explained(log, "extension-undefined-symbol", "ImportError")


def test_torchvision_whose_library_does_not_load():
    shutil.copytree(SITE / "torchvision", "torchvision", ignore=shutil.ignore_patterns("*.so"))
    log = failure(PYTHON, "-c", "import torchvision")
    assert_explained(log, "torchvision-mismatch", "torchvision::nms")


def test_an_amdsmi_binding_newer_than_its_library():
    code = "import ctypes; ctypes.CDLL('libamd_smi.so').amdsmi_added_in_the_next_release"
    assert_explained(failure(PYTHON, "-c", code), "amdsmi-mismatch", "AttributeError")


def test_a_library_of_another_rocm_release():
    code = "import ctypes; ctypes.CDLL('libamdhip64.so.4')"
    assert_explained(failure(PYTHON, "-c", code), "rocm-version-mismatch", "OSError")


def test_the_hip_runtime_without_device_nodes():
    source = write(
        "count.cpp",
        "#include <cstdio>\n#include <hip/hip_runtime_api.h>\n"
        "int main() { int count; hipError_t status = hipGetDeviceCount(&count);\n"
        '  std::printf("error: %s\\n", hipGetErrorString(status));\n'
        "  return status != hipSuccess; }\n",
    )
    assert run("g++", "-D__HIP_PLATFORM_AMD__", source, "-lamdhip64", "-o", "count").returncode == 0
    assert_explained(failure("./count"), "device-permissions", "device")
