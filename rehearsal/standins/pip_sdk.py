"""A stand-in for AMD's pip SDK: a ROCm tree, packed under AMD's package names and layout."""

import io
import json
import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from rehearsal.standins.rocm_torch import ROCM_VERSION, edit
from rocmbuild.wheels import write

_TAG = "py3-none-linux_x86_64"
_PRELOAD = 'import rocm_sdk; rocm_sdk.initialize_process(["amdhip64", "hipblas", "rocm_smi64"])'
_CORE = re.compile(
    r"lib/(llvm|rocm_sysdeps)/.*|share/amd_smi/.*|bin/.*"
    r"|lib/lib(amd|hiprtc|hsa|rocm|roctx|e_smi).*\.so.*"
)
_LIBRARIES = re.compile(r"lib/lib.*\.so.*")
# Unlike Debian's, AMD's rocm_smi needs pkg-config and libdrm. Debian has no hipfile.
_MORE_FILES = {
    "lib/cmake/rocm_smi/rocm_smi-config.cmake": "find_package(PkgConfig REQUIRED)\n"
    "pkg_check_modules(DRM REQUIRED IMPORTED_TARGET libdrm)\n",
    "lib/cmake/hipfile/hipfile-config.cmake": "",
    "lib/rocm_sysdeps/lib/pkgconfig/libdrm.pc": "Name: libdrm\nDescription: A stand-in\n"
    "Version: 2.4.125\n",
}


def pack(tree: Path, index: Path, version: str, family: str, devices: Sequence[str] = ()) -> None:
    """With `devices`, as on the multi-arch index; otherwise as on the index of one `family`."""
    libraries = "rocm-sdk-libraries" + ("" if devices else f"-{family}")
    wheels: dict[str, dict[str, Path | bytes]] = {"rocm-sdk-core": {}, libraries: {}}
    devel = io.BytesIO()
    with tarfile.open(fileobj=devel, mode="w") as tar:
        for path in sorted(p for p in tree.rglob("*") if p.is_symlink() or p.is_file()):
            name = str(path.relative_to(tree))
            is_gone = name == "share/amd_smi/setup.py" and Version(version) >= Version("10.1")
            if is_gone or name in _MORE_FILES:
                continue
            entry = tar.gettarinfo(path, f"_rocm_sdk_devel/{name}")
            owner = (
                "rocm-sdk-core"
                if _CORE.fullmatch(name)
                else _LIBRARIES.fullmatch(name) and libraries
            )
            if path.is_symlink():  # A wheel can't hold one.
                tar.addfile(entry)
            elif owner:
                member = f"_{owner.replace('-', '_')}/{name}"
                wheels[owner][member] = path
                entry.type, entry.size = tarfile.SYMTYPE, 0
                entry.linkname = os.path.relpath(member, Path(entry.name).parent)
                tar.addfile(entry)
            else:
                tar.add(path, entry.name)
        for name, text in _MORE_FILES.items():
            _add(tar, f"_rocm_sdk_devel/{name}", text.encode())
    for runtime in tree.glob("lib/libamdhip64.so.?"):
        wheels["rocm-sdk-core"]["_rocm_sdk_core/lib/libamdhip64.so"] = _forwarder(runtime)
    wheels["rocm-sdk-devel"] = {"rocm_sdk_devel/_devel.tar": devel.getvalue()}
    for arch in devices:
        wheels[f"rocm-sdk-device-{arch}"] = {f"_rocm_sdk_libraries/.kpack/{arch}.kpack": b""}
    for name, members in wheels.items():
        write.make(index, name, version, members, tag=_TAG, compress=False)
    _write_sdist(index, version, devices)


def _forwarder(library: Path) -> bytes:
    """Return an empty library that loads `library`.

    HIP 7.2's hipGetProcAddress opens libamdhip64.so, a name that no wheel has. The SDK's own HIP
    opens libamdhip64.so.7, and needs no such file.
    """
    with tempfile.NamedTemporaryFile() as out:
        link = ["-xnone", "-Wl,--no-as-needed", str(library), "-o", out.name]
        subprocess.run(["gcc", "-shared", "-xc", "/dev/null", *link], check=True)
        return Path(out.name).read_bytes()


def adapt_torch(
    torch: Path, vision: Path, old: str, version: str, triton: str, devices: Sequence[str]
) -> str:
    """Make the unpacked stand-in torch and torchvision, whose suffix is `old`, those of the SDK.

    Return their new suffix.
    """
    new = f"rocm{version}.standin"
    for file in (torch / "torch/version.py", vision / "torchvision/version.py"):
        edit(file, (old, new))
    edit(torch / "torch/version.py", (f"'{ROCM_VERSION}'", f"'{version}'"))
    init = torch / "torch/__init__.py"
    init.write_text(re.sub(r'(?m)(^ctypes.CDLL\("lib[hr].*\n)+', f"{_PRELOAD}\n", init.read_text()))
    _require_amds_packages(torch / "torch/share/cmake/Caffe2/public/LoadHIP.cmake")
    for site, name in ((torch, "torch"), (vision, "torchvision")):
        lines = [f"Provides-Extra: device-{arch}" for arch in devices]
        needs = [f'amd-{name}-device-{arch}; extra == "device-{arch}"' for arch in devices]
        if name == "torch":
            needs += [f"rocm[libraries]=={version}", f"triton=={triton}+{new}"]
        lines += [f"Requires-Dist: {need}" for need in needs]
        metadata = next(site.glob("*-info/METADATA"))
        text = re.sub(r"Requires-Dist: triton-rocm.*\n", "", metadata.read_text().replace(old, new))
        metadata.write_text(
            text.replace("Requires-Dist: ", "\n".join([*lines, "Requires-Dist: "]), 1)
        )
    return new


def _require_amds_packages(load_hip: Path) -> None:
    """AMD's torch 2.11 requires rocm_smi. torch 2.14 requires hipfile, from ROCm 7.14."""
    text, hsa = load_hip.read_text(), "find_package_and_print_version(hsa-runtime64 REQUIRED)"
    if "hipfile REQUIRED" in text:  # The stand-in's headers are those of 7.2.
        edit(load_hip, ('VERSION_GREATER_EQUAL "7.14.0"', 'VERSION_GREATER_EQUAL "7.2.0"'))
    elif "rocm_smi REQUIRED" not in text:
        edit(load_hip, (hsa, f"{hsa}\n{hsa.replace('hsa-runtime64', 'rocm_smi')}"))


def pack_devices(index: Path, name: str, release: str, sdk: str, devices: Sequence[str]) -> None:
    """Write the packages that hold the GPU code of torch or torchvision."""
    for arch in devices:
        members = {f"{name}/.kpack/{name}_{arch}.kpack": b""}
        needs = [f"rocm-sdk-device-{arch}=={sdk}"]
        write.make(index, f"amd-{name}-device-{arch}", release, members, requires=needs)


def _write_sdist(index: Path, version: str, devices: Sequence[str]) -> None:
    source = Path(__file__).with_name("rocm_sdist")
    about = json.dumps({"version": version, "devices": list(devices)}).encode()
    with tarfile.open(index / f"rocm-{version}.tar.gz", "w:gz") as tar:
        for name, path in write.members_of(source).items():
            tar.add(path, f"rocm-{version}/{name}")
        _add(tar, f"rocm-{version}/rocm_sdk/about.json", about)


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    tar.addfile(entry, io.BytesIO(content))
