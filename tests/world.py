"""A small world in which whole builds run: a made-up ROCm, and local indexes of tests/tiny."""

import compileall
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from rehearsal.standins import pip_sdk
from rehearsal.standins.vendor_index import write_pages
from rocmbuild import files, shipped
from rocmbuild.stacks.layouts import CMAKE_PACKAGES
from rocmbuild.wheels import write

TINY = Path(__file__).with_name("tiny")
BOTH = ("gfx1150", "gfx1151")
_AMDSMI = """import ctypes, pathlib
def amdsmi_get_lib_version():
    here = pathlib.Path(__file__).parent
    ctypes.CDLL(str([*here.glob("libamd_smi.so"), *here.glob("../../../lib/libamd_smi.so.*")][0]))
"""
# As much of transformers and Pillow as the `model` check uses.
_TRANSFORMERS = {
    "transformers.py": b"class MiniCPMV4_6ImageProcessor:\n"
    b"    __call__ = lambda self, sizes, **_: {'target_sizes': sizes}\n",
    "PIL/Image.py": b"new = lambda mode, size: size\n",
}


def make(world):
    make_rocm(world / "rocm")
    _make_public(world / "public")
    index = world / "rocm7.2"
    add_torch(index, "2.11.0+rocm7.2")
    add_torch(index, "2.14.0+rocm7.2", vision="0.29.0+rocm7.2")
    add_torch(index, "2.10.0+rocm7.2", vision="0.25.0+rocm7.2")
    add_torch(index, "2.11.0.dev20260205+rocm7.2")
    # The newest night has no torchvision.
    add_torch(index, "2.11.0.dev20260206+rocm7.2", vision=None)
    add_triton(index, "triton-rocm", "3.6.0")
    write.make(index, "cmake", "3.99.0", summary="A decoy")
    write_pages(index)
    for version, devices in (("7.13.0", ()), ("7.13.0a20260425", ()), ("7.14.0", BOTH)):
        index = world / f"rocm{version[:4]}"
        for family in BOTH:
            pip_sdk.pack(world / "rocm", index, version, family, devices)
        extras = [f"device-{arch}" for arch in devices]
        needs = [f"rocm[libraries]=={version}", *(f'amd-torch-{e}; extra == "{e}"' for e in extras)]
        torch = f"2.11.0+rocm{version}"
        add_torch(index, torch, rocm=version[:6], needs=[*needs, "triton"], extras=extras)
        pip_sdk.pack_devices(index, "torch", torch, version, devices)
        add_triton(index, "triton", f"3.6.0+rocm{version}")
        write_pages(index)


def make_rocm(root):
    files.write(root / ".info/version", "7.2.4\n")
    for name in CMAKE_PACKAGES:
        files.write(root / f"lib/cmake/{name}/{name}-config.cmake", "")
    # Without these the canary would find the headers of a ROCm that this machine has, and stop.
    canary = (shipped.shipped("build") / "canary/libraries.hip").read_text()
    for header in re.findall(r"#include <(.*)>", canary):
        files.write(root / "include" / header, "")
    files.write(root / "lib/llvm/amdgcn/bitcode/ocml.bc", "")
    files.write(root / "lib/llvm/bin/clang++", "#!/bin/sh\necho clang version 22\n")
    (root / "lib/llvm/bin/clang++").chmod(0o755)
    files.write(root / "share/amd_smi/amdsmi/__init__.py", _AMDSMI)
    for name in ("libamd_smi.so.26", "libhipblas.so.3"):
        subprocess.run(
            ["gcc", "-shared", "-xc", "/dev/null", "-o", root / "lib" / name], check=True
        )
    return root


def add_torch(index, version, *, vision="", rocm="7.2.4", needs=("triton-rocm==3.6.0",), extras=()):
    facts = {
        "__version__": version,
        "hip": rocm and "7.2.53211",
        "rocm": rocm,
        "archs": "gfx942 gfx1150 gfx1151" if rocm else "sm_90",
    }
    members = write.members_of(TINY / "torch")
    members["torch/version.py"] = "".join(f"{k} = {v!r}\n" for k, v in facts.items()).encode()
    wheel = write.make(index, "torch", version, members, requires=needs, extras=extras)
    if vision is not None:
        module = {"torchvision.py": b"class ops:\n    nms = staticmethod(lambda *args: None)\n"}
        name = vision or version.replace("2.11.0", "0.26.0")
        write.make(index, "torchvision", name, module, requires=[f"torch=={version}"])
    return wheel


def add_triton(index, name, version, more=None):
    members = write.members_of(TINY / "triton/triton", "triton/")
    return write.make(index, name, version, members | (more or {}))


def _make_public(index):
    for name in ("setuptools", "scikit-build-core", "packaging", "pathspec"):
        _add_by_reference(index, name)
    # The real programs, from this environment.
    for name, version in (("cmake", "3.31.0"), ("ninja", "1.13.0")):
        listed = importlib.metadata.distribution(name).files
        real = max((Path(f.locate()) for f in listed if f.name == name), key=_size)
        script = f'#!/bin/sh\nexec {real} "$@"\n'.encode()
        write.make(index, name, version, {f"{name}-{version}.data/scripts/{name}": script})
    for name, version in (("transformers", "4.56"), ("transformers", "5.9"), ("psutil", "7")):
        write.make(index, name, version, _TRANSFORMERS if name == "transformers" else {})
    script = {"pkgconf-3.data/scripts/pkg-config": b"#!/bin/sh\necho 3.0\n"}
    write.make(index, "pkgconf", "3", script)
    write.make(index, "xgrammar", "1", requires=["torch", "triton"])
    write.make(index, "soundfile", "0.13", {"soundfile.py": b""})
    write.make(index, "needs-cuda", "1", requires=["nvidia-cublas"])
    # What the real public index has under the vendors' names.
    add_torch(index, "2.16.0", vision="0.31.0", rocm=None, needs=["nvidia-cublas", "triton"])
    add_triton(index, "triton", "3.9.0")
    for name in ("nvidia-cublas", "amdsmi", "rocm", "rocm-sdk-core", "rocm-sdk-devel"):
        write.make(index, name, "99", summary="A decoy")
    for name in ("rocm-sdk-core", "rocm-sdk-libraries-gfx1151"):
        write.make(index, name, "7.13.0", summary="A decoy")
    with tarfile.open(index / "vllm-0.1.0.tar.gz", "w:gz") as tar:
        tar.add(TINY / "vllm", "vllm-0.1.0")
    write.make(index, "vllm", "0.1.0", {"vllm/third_party/triton_kernels/__init__.py": b""})
    write_pages(index)


def _add_by_reference(index, name):
    """Add a wheel of an installed package, whose modules stay in one folder that a .pth file names.

    Unpacking and compiling a thousand modules in each environment would be half of a tiny build.
    """
    found, shared = importlib.metadata.distribution(name), index.parent / "modules" / name
    members = {f"_{name}.pth": f"{shared}\n".encode()}
    for file in found.files:
        if file.suffix == ".pth" or file.parts[0].endswith(".dist-info"):
            members[str(file)] = Path(file.locate())
        elif not {"..", "tests", "__pycache__"} & set(file.parts):
            (shared / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.locate(), shared / file)
    compileall.compile_dir(shared, quiet=2)
    members = {path: file for path, file in members.items() if not path.endswith("/INSTALLER")}
    write.pack(index / f"{name.replace('-', '_')}-{found.version}-py3-none-any.whl", members)


def _size(path):
    return path.stat().st_size


def settings_text(world):
    public = world / "public"
    return f"""
python = "{Path(sys.executable).resolve()}"
vllm = "0.1.0"

[[release]]
version = "0.1.0"
torch = "2.11"
torchvision = "0.26"
sdist-sha256 = "{files.sha256(public / "vllm-0.1.0.tar.gz")}"
wheel-sha256 = "{files.sha256(public / "vllm-0.1.0-py3-none-any.whl")}"
hip-modules = ["_C", "_rocm_C"]
heavy-objects = {{ second = 2 }}
"""


def disk_settings_text():
    return "[disk-gib]\n" + "".join(f"{step} = 0.01\n" for step in shipped.catalogue("disk"))


def git(folder, *words):
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", "-C", folder, *author, *words], check=True)


def repository(folder, source, tag=None):
    """A git repository in `folder` with one commit, of the files in `source`."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(folder, *words)
    if tag:
        git(folder, "tag", tag)
    return folder
