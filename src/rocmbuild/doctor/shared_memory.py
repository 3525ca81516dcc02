"""Check how much of the machine's memory an APU may use: the BIOS carve-out, and GTT."""

from collections.abc import Iterator, Sequence

from rocmbuild.checks import Check
from rocmbuild.doctor.advice import Advice, gib, remark
from rocmbuild.host import driver, resources
from rocmbuild.host.gpus import Gpu
from rocmbuild.host.resources import GIB
from rocmbuild.host.view import HostView

_ADVISED_CARVE_OUT = GIB // 2
_HARMLESS_CARVE_OUT = 4 * GIB


def checks(apu: Gpu, gpus: Sequence[Gpu], view: HostView, advice: Advice) -> Iterator[Check]:
    device = driver.device_folder(view, apu, gpus)
    carve_out = driver.number(view, device / "mem_info_vram_total") if device else None
    gtt = driver.shared_memory(view, device)
    yield _carve_out(carve_out)
    too_large = carve_out and carve_out > _HARMLESS_CARVE_OUT
    yield _gtt(gtt, carve_out - _ADVISED_CARVE_OUT if carve_out and too_large else 0, view, advice)


def _carve_out(size: int | None) -> Check:
    if size is None:
        return Check("carve-out", "skip", "sysfs gives no mem_info_vram_total.")
    detail = f"The BIOS sets {gib(size)} aside for the GPU"
    if size <= _HARMLESS_CARVE_OUT:
        return Check("carve-out", "ok", f"{detail}.")
    return Check(
        "carve-out",
        "warn",
        f"{detail}, which neither the compiler nor the system can use. AMD advises GTT instead.",
        "In the BIOS, set the UMA frame buffer size (dedicated graphics memory) to 512 MB.",
    )


def _gtt(size: int, regained: int, view: HostView, advice: Advice) -> Check:
    """Check the size of GTT. `regained` is the memory that the advised carve-out would free."""
    module, pages = driver.ttm_module(view), driver.ttm_pages(view)
    ram = resources.meminfo(view, "MemTotal")
    if not (size and ram):
        return Check("gtt", "skip", "The size of GTT, or of memory, is not given.")
    advised = resources.spare_memory(ram + regained) // GIB * GIB
    limit = f" ({module}.pages_limit={pages})" if pages else ""
    detail = f"GTT lets the GPU use {gib(size)} of {gib(ram)}{limit}"
    # A size near the advised one is deliberate. The default, half of memory, is below this range.
    if advised * 3 // 4 <= size <= ram:
        return Check("gtt", "ok", f"{detail}.")
    steps = ["shrink the carve-out too"] if regained else []
    if fixed := driver.gttsize(view):
        steps.append(f"remove amdgpu.gttsize={fixed}, which overrides this")
    when = " with the small carve-out" if regained else ""
    option, then = f"pages_limit={advised // driver.PAGE}", "; ".join([*steps, "then reboot"])
    if argument := driver.kernel_argument(view, f"{module}.pages_limit"):
        fix = (
            f"In your boot loader's settings, change the kernel argument {argument} to"
            f" {module}.{option}, since that argument overrides /etc/modprobe.d; {then}."
        )
    else:
        write = f"echo 'options {module} {option}' | sudo tee /etc/modprobe.d/ttm.conf"
        fix = remark(advice.and_initramfs(write), then)
    if size > ram:
        detail += ". That is more than there is, so a server can run the whole system out of memory"
    return Check("gtt", "warn", f"{detail}; it could have {gib(advised)}{when}.", fix)
