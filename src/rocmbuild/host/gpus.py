"""The AMD GPUs that the kernel reports. Unlike the run time, sysfs ignores any override."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from rocmbuild.host.view import HostView

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_APUS = ("gfx90c", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")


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


def _is_uuid(word: str, gpu: Gpu) -> bool:
    uuid = f"gpu-{gpu.properties.get('unique_id', 0):016x}"
    return word.startswith("gpu-") and uuid.startswith(word)


def _properties(view: HostView, file: Path) -> dict[str, int]:
    pairs = (line.split() for line in view.read(file).splitlines())
    return {p[0]: int(p[1]) for p in pairs if len(p) == 2 and p[1].isdecimal()}
