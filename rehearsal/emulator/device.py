"""The files by which a root has an emulated GPU: sysfs, device files and the preloaded library."""

from dataclasses import dataclass, replace
from pathlib import Path

from rehearsal.emulator.libraries import SOURCE
from rehearsal.machine.roots import Root
from rehearsal.places import CACHE, HOME, making
from rocmbuild import files

MOUNT = "/opt/emulated-gpu"
VARIABLES = {
    # The emulator has no graphs, and torch's own kernels would run on the CPU and prove nothing.
    "ROCMBUILD_SKIP_GPU_TEST": "graph,torch_*",
    # Every command shares the kernels that Triton compiled for the checks.
    "TRITON_CACHE_DIR": str(CACHE / "triton/checks"),
}
_MEMORY = 8 << 30
_AMD = 0x1002
_PCI = "0000:c5:00.0"
# The driver lists these properties even where they are 0. With no SDMA engine, copies are kernels.
_NODE = """cpu_cores_count simd_count p2p_links_count cpu_core_id_base simd_id_base
    max_waves_per_simd lds_size_in_kb gds_size_in_kb num_gws wave_front_size array_count
    simd_arrays_per_engine cu_per_simd_array simd_per_cu max_slots_scratch_cu gfx_target_version
    vendor_id device_id location_id domain drm_render_minor hive_id num_sdma_engines
    num_sdma_xgmi_engines num_sdma_queues_per_engine num_cp_queues unique_id"""
_LINK = "version_major version_minor min_latency max_latency min_bandwidth max_bandwidth"


@dataclass(frozen=True)
class EmulatedGpu:
    name: str
    version: int
    device_id: int
    compute_units: int


MODELS = {
    "gfx1151": EmulatedGpu("Emulated Radeon 8060S", 110501, 0x1586, 40),
    "gfx1150": EmulatedGpu("Emulated Radeon 890M", 110500, 0x150E, 16),
}


def first_among(archs: str) -> str:
    """Return the first architecture in `archs` that can be emulated, or else gfx1151."""
    return next((arch for arch in archs.split(",") if arch in MODELS), "gfx1151")


def attach(root: Root, libraries: list[Path], arch: str) -> Root:
    """Return `root` with an emulated GPU of that architecture in place of any real one."""
    folder = HOME / "gpu" / f"{arch}-{files.digest(files.sha256(Path(__file__)))}"
    if not folder.exists():
        with making(folder, f"the sysfs of an emulated {arch}") as draft:
            _write(draft, MODELS[arch])
    mounts = {f"{MOUNT}/{path.name}": path for path in libraries}
    mounts[f"{MOUNT}/emulated_torch.py"] = SOURCE / "torch/emulated_torch.py"
    mounts["/etc/ld.so.preload"] = folder / "ld.so.preload"
    mounts |= {f"/sys/{name}": folder / "sys" / name for name in ("class", "module")}
    mounts["/sys/devices/virtual"] = folder / "sys/devices/virtual"
    mounts["/usr/share/libdrm/amdgpu.ids"] = folder / "amdgpu.ids"
    words = [word for to, path in mounts.items() for word in ("--ro-bind", str(path), to)]
    for device in ("/dev/kfd", "/dev/dri/renderD128"):
        words += ["--dev-bind", "/dev/zero", device]
    return replace(root, extra=(*root.extra, *words))


def _write(folder: Path, model: EmulatedGpu) -> None:
    topology, device = "sys/devices/virtual/kfd/kfd/topology", f"sys/devices/virtual/pci/{_PCI}"
    contents: dict[str, object] = {
        "ld.so.preload": f"{MOUNT}/libpreload.so",
        "amdgpu.ids": f"1.0.0\n{model.device_id:X},\t00,\t{model.name}",
        "sys/module/amdgpu/initstate": "live",
        **{f"{topology}/{name}": value for name, value in _topology(model).items()},
        **{f"{device}/{name}": value for name, value in _device(model).items()},
    }
    for name, value in contents.items():
        lines = [f"{k} {v}" for k, v in value.items()] if isinstance(value, dict) else [str(value)]
        files.write(folder / name, "\n".join(lines) + "\n")
    for name in ("net", "scsi_host"):  # amdsmi complains unless it can list these.
        (folder / "sys/class" / name).mkdir(parents=True)
    files.point(folder / "sys/class/kfd/kfd", (folder / topology).parent)
    for name in ("card0", "renderD128"):
        files.point(folder / device / "drm" / name / "device", folder / device)
        files.point(folder / "sys/class/drm" / name, folder / device / "drm" / name)


def _device(model: EmulatedGpu) -> dict[str, object]:
    """Return the files of the GPU's PCI device. An APU shares most of its memory with the CPU."""
    return {
        "vendor": f"{_AMD:#06x}",
        "device": f"{model.device_id:#06x}",
        "subsystem_vendor": f"{_AMD:#06x}",
        "subsystem_device": "0x0000",
        "revision": "0x00",
        "uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME={_PCI}",
        "mem_info_vram_total": 512 << 20,
        "mem_info_vram_used": 0,
        "mem_info_gtt_total": _MEMORY,
        "mem_info_gtt_used": 0,
    }


def _topology(model: EmulatedGpu) -> dict[str, object]:
    """Return the files of KFD's topology: node 0 is the CPU, and node 1 the GPU."""
    nodes = [
        {"cpu_cores_count": 2},
        {
            "simd_count": 2 * model.compute_units,
            "gfx_target_version": model.version,
            "drm_render_minor": 128,
            "simd_id_base": 0x80001000,
            "max_waves_per_simd": 16,
            "lds_size_in_kb": 64,
            "wave_front_size": 32,
            "array_count": 4,
            "simd_arrays_per_engine": 2,
            "cu_per_simd_array": model.compute_units // 4,
            "simd_per_cu": 2,
            "max_slots_scratch_cu": 32,
            "vendor_id": _AMD,
            "device_id": model.device_id,
            "location_id": 0xC500,
            "num_cp_queues": 8,
            "max_engine_clk_fcompute": 2900,
            "fw_version": 31,
            "capability": 0x2280,
            "num_xcc": 1,
        },
    ]
    contents: dict[str, object] = {
        "generation_id": 1,
        "system_properties": {"platform_oem": 0, "platform_id": 0, "platform_rev": 0},
        "nodes/1/caches/0/properties": {
            "processor_id_low": 0x80001000,
            "level": 2,
            "size": 2048,
            "cache_line_size": 128,
            "type": 9,
            "sibling_map": "1,1",
        },
    }
    for n, properties in enumerate(nodes):
        counts = {"mem_banks_count": 1, "caches_count": n, "io_links_count": 1}
        bank = {"heap_type": n, "size_in_bytes": _MEMORY, "width": 256, "mem_clk_max": 1000}
        link = {"type": 2, "node_from": n, "node_to": 1 - n, "weight": 20, "flags": 1}
        contents |= {
            f"nodes/{n}/name": "ip discovery" if n else "",
            f"nodes/{n}/gpu_id": model.version if n else 0,
            f"nodes/{n}/properties": dict.fromkeys(_NODE.split(), 0) | properties | counts,
            f"nodes/{n}/mem_banks/0/properties": bank | {"flags": 0},
            f"nodes/{n}/io_links/0/properties": dict.fromkeys(_LINK.split(), 0) | link,
        }
    return contents
