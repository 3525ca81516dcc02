"""Reads the same variables as vLLM's, and calls CMake in the same way."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def CMakeExtension(name, optional=False):
    return Extension(name, [], py_limited_api=True, optional=optional)


def _is_hip():
    return os.environ["VLLM_TARGET_DEVICE"] == "rocm"


class cmake_build_ext(build_ext):
    def build_extensions(self):
        options = [f"-DPython_EXECUTABLE={sys.executable}", *os.environ["CMAKE_ARGS"].split()]
        options += ["-DCMAKE_BUILD_TYPE=RelWithDebInfo", "-GNinja"]
        subprocess.check_call(["cmake", "-S.", "-B", self.build_temp, *options])
        subprocess.check_call(["cmake", "--build", self.build_temp, "-j", os.environ["MAX_JOBS"]])
        prefix = Path(self.get_ext_fullpath("vllm._C")).parent.parent
        subprocess.check_call(["cmake", "--install", self.build_temp, "--prefix", prefix])


def requirements(name):
    for line in Path("requirements", name).read_text().splitlines():
        yield from requirements(line[3:]) if line.startswith("-r") else [line]


ext_modules = []
if _is_hip():
    ext_modules.append(CMakeExtension(name="vllm._C"))
    ext_modules.append(CMakeExtension(name="vllm._rocm_C"))

version = os.environ["VLLM_VERSION_OVERRIDE"]
Path("vllm/_version.py").write_text(f"__version__ = {version!r}\n")
setup(
    name="vllm",
    version=version,
    packages=["vllm", "vllm.multimodal"],
    install_requires=list(requirements("rocm.txt")),
    ext_modules=ext_modules,
    cmdclass={"build_ext": cmake_build_ext},
)
