"""The GPUs that a server will run on."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct

from rocmbuild.errors import UsageError
from rocmbuild.host import driver, resources
from rocmbuild.host.gpus import Gpu, find_gpus
from rocmbuild.host.view import HostView


class Device(Struct, frozen=True):
    arch: str | None
    is_apu: bool = False
    count: int = 0
    """The number of GPUs of this kind on the machine, which may be 0."""
    memory: int = 0
    """Bytes of memory in each GPU; 0 if unknown."""
    select: str = ""
    """The indices of these GPUs, if GPUs of another kind have to be hidden."""


def choose(wanted: Sequence[str], targets: Sequence[str], view: HostView) -> Device:
    """Return the kind of GPU with the most memory, among the kinds that `wanted` allows."""
    every = find_gpus(view)
    visible = _visible(every)
    usable = [gpu for gpu in visible if gpu.arch in (wanted or targets)]
    if not usable:
        if len(wanted) > 1:
            raise UsageError(
                f"This machine has none of {', '.join(wanted)}.", "Name one GPU with --arch."
            )
        arch = wanted[0] if wanted else None
        return Device(arch, arch is not None and Gpu(arch, view.root, {}).is_apu)
    best = max(usable, key=lambda gpu: _memory(gpu, every, view))
    same = [gpu for gpu in usable if gpu.arch == best.arch]
    mixed = len(same) < len(visible) and visible is every
    return Device(
        best.arch,
        best.is_apu,
        len(same),
        min(_memory(gpu, every, view) for gpu in same),
        ",".join(str(every.index(gpu)) for gpu in same) if mixed else "",
    )


def _visible(gpus: list[Gpu]) -> list[Gpu]:
    """Return the GPUs that *_VISIBLE_DEVICES allow. ROCr filters first; HIP numbers the rest."""
    hip = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    for chosen in filter(None, (os.environ.get("ROCR_VISIBLE_DEVICES"), hip)):
        if re.fullmatch(r"[\d, ]+", chosen):
            gpus = [gpus[n] for n in map(int, re.findall(r"\d+", chosen)) if n < len(gpus)]
        else:
            gpus = list(gpus)  # A selection by UUID is left unchanged.
    return gpus


def _memory(gpu: Gpu, gpus: Sequence[Gpu], view: HostView) -> int:
    """Return the bytes of memory that `gpu` can use, or 0 if unknown.

    ROCm gives an APU its BIOS carve-out or GTT, whichever is larger, and never their sum.
    """
    folder = driver.device_folder(view, gpu, gpus)
    if not folder:
        return 0
    own = driver.number(view, folder / "mem_info_vram_total") or 0
    shared = driver.shared_memory(view, folder) if gpu.is_apu else 0
    return max(own, min(shared, resources.meminfo(view, "MemTotal") or shared))
