"""The AMD GPUs, their driver and their firmware, as the kernel reports them."""

import os
import re
from collections.abc import Collection, Container, Sequence
from pathlib import Path

from msgspec import Struct

from rocmbuild import files, process
from rocmbuild.host import system
from rocmbuild.host.view import HostView

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_APUS = ("gfx90c", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")
PCI_DEVICES = Path("/sys/bus/pci/devices")
AMD_VENDOR = "0x1002"
PAGE = 4096
COMMAND_LINE = Path("/proc/cmdline")
_DRM = Path("/sys/class/drm")


class Gpu(Struct, frozen=True):
    arch: str
    render_node: Path
    properties: dict[str, int]
    node: Path = Path(_NODES)
    """The GPU's folder in KFD's topology."""

    @property
    def is_apu(self) -> bool:
        return self.arch in _APUS


def find_gpus(view: HostView) -> list[Gpu]:
    gpus = []
    for file in view.glob(_NODES, "*/properties"):
        properties = _properties(view, file)
        if version := properties.get("gfx_target_version"):  # A CPU's node has 0.
            arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            node = Path(f"/dev/dri/renderD{properties.get('drm_render_minor', 0)}")
            gpus.append(Gpu(arch, node, properties, file.parent))
    return gpus


def reported_memory(gpu: Gpu, view: HostView) -> int:
    """Return the bytes that KFD gives HIP as the GPU's total memory, or 0 if unknown."""
    return _properties(view, gpu.node / "mem_banks/0/properties").get("size_in_bytes", 0)


def selections() -> dict[str, str]:
    """Return the variables that choose GPUs, as far as they are set."""
    names = (f"{api}_VISIBLE_DEVICES" for api in ("ROCR", "HIP", "CUDA"))
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def visible(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that the variables choose, in the order in which HIP numbers them.

    ROCr chooses first. HIP chooses among the rest, by its own variable or else by CUDA's.
    """
    chosen, left = selections(), list(gpus)
    hip = chosen.get("HIP_VISIBLE_DEVICES") or chosen.get("CUDA_VISIBLE_DEVICES")
    for listed in filter(None, (chosen.get("ROCR_VISIBLE_DEVICES"), hip)):
        indices: list[int] = []
        for word in (part.strip().lower() for part in listed.split(",")):
            found = [n for n, gpu in enumerate(left) if word == str(n) or _is_uuid(word, gpu)]
            if len(found) != 1 or found[0] in indices:
                break  # The run time ignores all from the first entry that names no further GPU.
            indices += found
        left = [left[n] for n in indices]
    return left


def sysfs_number(view: HostView, file: Path | str) -> int | None:
    """Return the decimal or 0x number in a sysfs file."""
    text = view.read(file)
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", text):
        return int(text, 16)
    return int(text) if re.fullmatch(r"-?[0-9]{1,20}", text) else None


def device_folder(view: HostView, gpu: Gpu, gpus: Sequence[Gpu]) -> Path | None:
    """Return the sysfs folder of `gpu`, which is one of `gpus`."""
    if view.glob(own := _DRM / gpu.render_node.name / "device", "mem_info_gtt_total"):
        return own
    # Without that link, go by the PCI id, and last by order: both lists rise as devices are probed.
    cards = [path for path in view.glob(_DRM, "card*/device") if "-" not in path.parent.name]
    amd = [card for card in cards if view.glob(card, "mem_info_*_total") or mes_version(view, card)]
    for card in amd:
        if sysfs_number(view, card / "device") == gpu.properties.get("device_id", -1):
            return card
    in_order = sorted(gpus, key=lambda one: one.properties.get("drm_render_minor", 0))
    return amd[in_order.index(gpu)] if len(amd) == len(gpus) else None


def mes_version(view: HostView, device: Path) -> int | None:
    """Return the version of the loaded scheduler (MES) firmware."""
    return sysfs_number(view, device / "fw_version/mes_fw_version") or None


def dkms_version(view: HostView) -> str:
    """Return the version of the loaded amdgpu module. The kernel's own module has none."""
    return view.read("/sys/module/amdgpu/version")


def ttm_module(view: HostView) -> str:
    """Return the name of the GPU memory manager's module.

    amdgpu-dkms brings its own, amdttm, which ignores the options given to ttm.
    """
    return "amdttm" if view.exists("/sys/module/amdttm/parameters/pages_limit") else "ttm"


def ttm_pages(view: HostView) -> int | None:
    return sysfs_number(view, f"/sys/module/{ttm_module(view)}/parameters/pages_limit")


def shared_memory(view: HostView, device: Path | None) -> int:
    """Return the bytes of system memory that an APU can use, or 0 if that is unknown.

    The driver tells torch ttm's limit, whatever size it gives GTT. It can't map more than GTT.
    """
    gtt = sysfs_number(view, device / "mem_info_gtt_total") if device else None
    return min(filter(None, (gtt, (ttm_pages(view) or 0) * PAGE)), default=0)


def kernel_argument(view: HostView, name: str) -> str:
    """Return the last NAME=VALUE of that name on the kernel's command line, or an empty string."""
    words = view.read(COMMAND_LINE).replace('"', "").split()
    return next((w for w in reversed(words) if w.replace("-", "_").startswith(f"{name}=")), "")


def gttsize(view: HostView) -> int:
    """Return amdgpu's gttsize option, or 0 if it isn't set. Only root can read it in sysfs."""
    booted = kernel_argument(view, "amdgpu.gttsize").partition("=")[2]
    loaded = sysfs_number(view, "/sys/module/amdgpu/parameters/gttsize")
    return int(booted) if re.fullmatch("[0-9]{1,20}", booted) else max(0, loaded or 0)


def amd_pci_devices(view: HostView, wanted: Container[str]) -> list[str]:
    """Return the `wanted` device ids that are on the PCI bus, with or without a driver."""
    vendors = view.glob(PCI_DEVICES, "*/vendor")
    ids = (view.read(v.with_name("device")) for v in vendors if view.read(v) == AMD_VENDOR)
    return [found for found in ids if found in wanted]


def describe_gpus(view: HostView, archs: Collection[str]) -> str:
    """Return a line that changes whenever a check of the targets `archs` could end otherwise."""
    gpus = find_gpus(view)
    tested = sorted({gpu.arch for gpu in gpus if not archs or gpu.arch in archs})
    parts = [
        " and ".join(tested),
        f"Linux {view.read(system.KERNEL_RELEASE) or 'unknown'}",
        *(f"amdgpu {version}" for version in [dkms_version(view)] if version),
        f"devices and firmware {files.digest([_facts(view, gpu, gpus) for gpu in gpus])}",
        *(f"{name}={value}" for name, value in sorted(process.inherited(*process.GPU).items())),
    ]
    return ", ".join(parts)


def _is_uuid(word: str, gpu: Gpu) -> bool:
    uuid = f"gpu-{gpu.properties.get('unique_id', 0):016x}"
    return word.startswith("gpu-") and uuid.startswith(word)


def _properties(view: HostView, file: Path) -> dict[str, int]:
    pairs = (line.split() for line in view.read(file).splitlines())
    return {p[0]: int(p[1]) for p in pairs if len(p) == 2 and p[1].isdecimal()}


def _facts(view: HostView, gpu: Gpu, gpus: list[Gpu]) -> list[object]:
    folder = device_folder(view, gpu, gpus)
    loaded = view.glob(folder, "fw_version/*") if folder else []
    return [
        gpu.arch,
        [gpu.properties.get(name) for name in ("device_id", "fw_version", "sdma_fw_version")],
        {file.name: view.read(file) for file in loaded},
        view.read("/sys/module/amdgpu/srcversion"),
    ]
