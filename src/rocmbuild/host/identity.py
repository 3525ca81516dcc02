"""What a check on the GPU depends on besides the build: the GPUs, the driver and the firmware."""

from collections.abc import Collection

from rocmbuild import files, process
from rocmbuild.host import driver, system
from rocmbuild.host.gpus import Gpu, find_gpus
from rocmbuild.host.view import HostView


def describe(view: HostView, archs: Collection[str]) -> str:
    """Return a line that changes whenever a check of the targets `archs` could end otherwise."""
    gpus = find_gpus(view)
    tested = sorted({gpu.arch for gpu in gpus if not archs or gpu.arch in archs})
    parts = [
        " and ".join(tested),
        f"Linux {view.read(system.KERNEL_RELEASE) or 'unknown'}",
        *(f"amdgpu {version}" for version in [driver.dkms_version(view)] if version),
        f"devices and firmware {files.digest([_facts(view, gpu, gpus) for gpu in gpus])}",
        *(f"{name}={value}" for name, value in sorted(process.inherited(*process.GPU).items())),
    ]
    return ", ".join(parts)


def _facts(view: HostView, gpu: Gpu, gpus: list[Gpu]) -> list[object]:
    folder = driver.device_folder(view, gpu, gpus)
    loaded = view.glob(folder, "fw_version/*") if folder else []
    return [
        gpu.arch,
        [gpu.properties.get(name) for name in ("device_id", "fw_version", "sdma_fw_version")],
        {file.name: view.read(file) for file in loaded},
        view.read("/sys/module/amdgpu/srcversion"),
    ]
