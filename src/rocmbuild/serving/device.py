"""The GPUs that a server will run on."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rocmbuild.errors import UsageError
from rocmbuild.host import driver, gpus, resources
from rocmbuild.host.gpus import Gpu
from rocmbuild.host.view import HostView


class Device(Struct, frozen=True):
    arch: str | None
    is_apu: bool = False
    count: int = 0
    """The number of GPUs of this kind on the machine, which may be 0."""
    memory: int = 0
    """The bytes that vLLM sees in each GPU, to which it applies its share; 0 if unknown."""
    select: str = ""
    """The indices of these GPUs, if GPUs of another kind have to be hidden."""
    usable: int = 0
    """The bytes that each GPU can really have. An APU's driver may report far more."""
    unused: int = 0
    """What other programs now leave of `usable`."""
    shares_ram: bool = False
    """Whether the GPU takes its memory from the system's, and not from VRAM or a carve-out."""
    spare_ram: int = 0
    """The bytes of the system's memory that a server may ever take; 0 if unknown."""
    unused_ram: int = 0


def choose(wanted: Sequence[str], targets: Sequence[str], view: HostView) -> Device:
    """Return the kind of GPU with the most memory, among the kinds that `wanted` allows."""
    every = gpus.find_gpus(view)
    visible = gpus.visible(every)
    usable = [gpu for gpu in visible if gpu.arch in (wanted or targets)]
    if not usable:
        if len(wanted) > 1:
            raise UsageError(
                f"This machine has none of {', '.join(wanted)}.", "Name one GPU with --arch."
            )
        arch = wanted[0] if wanted else None
        return Device(arch, arch is not None and Gpu(arch, view.root, {}).is_apu)
    devices = [_device(gpu, every, view) for gpu in usable]
    best = max(devices, key=lambda one: one.usable)
    same = [one for one in devices if one.arch == best.arch]
    mixed = len(same) < len(visible) and not gpus.selections()
    return replace(
        min(same, key=lambda one: one.usable),
        count=len(same),
        unused=same[0].unused,  # vLLM always takes the first, and the others only if it is told to.
        select=",".join(str(n) for n, gpu in enumerate(every) if mixed and gpu.arch == best.arch),
    )


def _device(gpu: Gpu, every: Sequence[Gpu], view: HostView) -> Device:
    """Describe one GPU.

    The driver gives an APU either its BIOS carve-out or, if that is larger, GTT. For GTT it reports
    ttm's limit, even where that is more than GTT or than the machine has.
    """
    folder, ram = driver.device_folder(view, gpu, every), resources.meminfo(view, "MemTotal")

    def amount(name: str) -> int:
        return (driver.number(view, folder / f"mem_info_{name}") or 0) if folder else 0

    own, shared = amount("vram_total"), driver.shared_memory(view, folder)
    takes_gtt = gpu.is_apu and (amount("gtt_total") or shared) > own
    expected = (driver.ttm_pages(view) or 0) * driver.PAGE or shared if takes_gtt else own
    seen = gpus.reported_memory(gpu, view) or expected
    shares_ram = takes_gtt or (gpu.is_apu and seen > own)
    usable = min(filter(None, (seen, shared, ram))) if shares_ram else seen
    return Device(
        gpu.arch,
        gpu.is_apu,
        memory=seen,
        usable=usable,
        unused=max(0, usable - amount("gtt_used" if shares_ram else "vram_used")),
        shares_ram=shares_ram,
        spare_ram=resources.spare_memory(ram),
        unused_ram=resources.unused_memory(view, amount("gtt_used")),
    )
