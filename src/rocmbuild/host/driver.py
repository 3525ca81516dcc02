"""Read what the amdgpu driver reports about itself and each GPU, beyond KFD's topology."""

import re
from collections.abc import Container, Sequence
from pathlib import Path

from rocmbuild.host.gpus import Gpu
from rocmbuild.host.view import HostView

PCI_DEVICES = Path("/sys/bus/pci/devices")
AMD_VENDOR = "0x1002"
PAGE = 4096
COMMAND_LINE = Path("/proc/cmdline")
_DRM = Path("/sys/class/drm")


def number(view: HostView, file: Path | str) -> int | None:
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
    amd = [card for card in cards if view.glob(card, "mem_info_*_total") or _has_mes(view, card)]
    for card in amd:
        if number(view, card / "device") == gpu.properties.get("device_id", -1):
            return card
    in_order = sorted(gpus, key=lambda one: one.properties.get("drm_render_minor", 0))
    return amd[in_order.index(gpu)] if len(amd) == len(gpus) else None


def mes_version(view: HostView, device: Path) -> int | None:
    """Return the version of the loaded scheduler (MES) firmware."""
    return number(view, device / "fw_version/mes_fw_version") or None


def dkms_version(view: HostView) -> str:
    """Return the version of the loaded amdgpu module. The kernel's own module has none."""
    return view.read("/sys/module/amdgpu/version")


def ttm_module(view: HostView) -> str:
    """Return the name of the GPU memory manager's module.

    amdgpu-dkms brings its own, amdttm, which ignores the options given to ttm.
    """
    return "amdttm" if view.exists("/sys/module/amdttm/parameters/pages_limit") else "ttm"


def ttm_pages(view: HostView) -> int | None:
    return number(view, f"/sys/module/{ttm_module(view)}/parameters/pages_limit")


def shared_memory(view: HostView, device: Path | None) -> int:
    """Return the bytes of system memory that an APU can use, or 0 if that is unknown.

    The driver tells torch ttm's limit, whatever size it gives GTT. It can't map more than GTT.
    """
    gtt = number(view, device / "mem_info_gtt_total") if device else None
    return min(filter(None, (gtt, (ttm_pages(view) or 0) * PAGE)), default=0)


def kernel_argument(view: HostView, name: str) -> str:
    """Return the last NAME=VALUE of that name on the kernel's command line, or an empty string."""
    words = view.read(COMMAND_LINE).replace('"', "").split()
    return next((w for w in reversed(words) if w.replace("-", "_").startswith(f"{name}=")), "")


def gttsize(view: HostView) -> int:
    """Return amdgpu's gttsize option, or 0 if it isn't set. Only root can read it in sysfs."""
    booted = kernel_argument(view, "amdgpu.gttsize").partition("=")[2]
    loaded = number(view, "/sys/module/amdgpu/parameters/gttsize")
    return int(booted) if re.fullmatch("[0-9]{1,20}", booted) else max(0, loaded or 0)


def amd_pci_devices(view: HostView, wanted: Container[str]) -> list[str]:
    """Return the `wanted` device ids that are on the PCI bus, with or without a driver."""
    vendors = view.glob(PCI_DEVICES, "*/vendor")
    ids = (view.read(v.with_name("device")) for v in vendors if view.read(v) == AMD_VENDOR)
    return [found for found in ids if found in wanted]


def _has_mes(view: HostView, device: Path) -> bool:
    return mes_version(view, device) is not None
