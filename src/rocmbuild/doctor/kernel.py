"""Check the kernel, the firmware and the driver against the versions known to be bad."""

import re
from collections.abc import Sequence

from rocmbuild.checks import Check
from rocmbuild.doctor.advice import Advice, remark
from rocmbuild.doctor.knowledge import known
from rocmbuild.host import driver, system
from rocmbuild.host.gpus import Gpu
from rocmbuild.host.system import numbers
from rocmbuild.host.view import HostView

DKMS_PACKAGE = "amdgpu-dkms"


def kernel(gpus: Sequence[Gpu], view: HostView, advice: Advice) -> Check:
    rule = known().kernel
    release = view.read(system.KERNEL_RELEASE)
    affected = [gpu for gpu in gpus if gpu.arch in rule.archs]
    name = f"Kernel {release}" if release else "The kernel"
    if not affected:
        return Check("kernel", "ok", f"{name}; no minimum is known for this GPU.")
    if all("cwsr_size" in gpu.properties for gpu in affected):
        return Check("kernel", "ok", f"{name} has the fix for GPU queues: KFD lists cwsr_size.")
    version = re.match(r"\d+\.\d+(\.\d+)?", release)
    if not version:
        return Check("kernel", "skip", f"{system.KERNEL_RELEASE} gives no version.")
    if numbers(version[0]) >= numbers(rule.oldest):
        return Check("kernel", "ok", f"{name} is {rule.oldest} or later.")
    # Ubuntu's mainline builds, such as 6.17.0-061700-generic, carry no backports.
    if ubuntu := re.fullmatch(r"(\d+\.\d+\.\d+-[1-9]\d*)-(\w+)", release):
        for backport in rule.backports:
            inside = numbers(backport.oldest) <= numbers(ubuntu[1]) < numbers(backport.before)
            if inside and ubuntu[2] == backport.flavour:
                return Check(
                    "kernel", "ok", f"{name} is {backport.name} {backport.oldest} or later."
                )
    enough = ", ".join([rule.oldest, *(f"{b.name} {b.oldest}" for b in rule.backports)])
    return Check(
        "kernel",
        "fail",
        f"{name} lacks a fix for GPU queues on {affected[0].arch}. The first with it: {enough}.",
        remark(advice.upgrade_kernel(), "then reboot"),
    )


def firmware(gpus: Sequence[Gpu], view: HostView, advice: Advice) -> Check:
    rules = [(gpu, bad) for gpu in gpus for bad in known().bad_firmware if gpu.arch in bad.archs]
    if not rules:
        return Check("firmware", "ok", "No bad firmware is known for this GPU.")
    seen: dict[str, None] = {}
    for gpu, bad in rules:
        device = driver.device_folder(view, gpu, gpus)
        # What is loaded outranks a package's version: distributions patched the bad release.
        if mes := device and driver.mes_version(view, device):
            found = {f"MES firmware {mes:#x}": mes == bad.mes}
        else:
            found = {
                f"{name} {version}": bad.release in version
                for name in known().firmware_packages
                if (version := system.package_version(view, name))
            }
        if culprit := next((name for name, is_bad in found.items() if is_bad), None):
            fix = remark(advice.upgrade_firmware(), f"any release but {bad.release}; then reboot")
            return Check("firmware", "fail", f"{culprit} on {gpu.arch} {bad.reason}.", fix)
        seen |= dict.fromkeys(found)
    if not seen:
        return Check("firmware", "skip", "Neither sysfs nor dpkg or pacman gives its version.")
    return Check("firmware", "ok", f"{', '.join(seen)}: not known to be bad.")


def module(gpus: Sequence[Gpu], view: HostView, advice: Advice) -> Check:
    loaded = driver.dkms_version(view)
    version = loaded or system.package_version(view, DKMS_PACKAGE)
    if not version:
        if view.exists("/sys/module/amdgpu") or view.complete:
            return Check("driver", "ok", "amdgpu is the kernel's own.")
        return Check("driver", "skip", "This tree doesn't show the amdgpu module.")
    name = f"{DKMS_PACKAGE} {version} is {'loaded' if loaded else 'installed'}"
    for bad in known().bad_driver:
        same = numbers(version)[: len(numbers(bad.version))] == numbers(bad.version)
        if same and any(gpu.arch in bad.archs for gpu in gpus):
            fix = remark(advice.remove(DKMS_PACKAGE), "then reboot")
            return Check("driver", "fail" if loaded else "warn", f"{name}. It {bad.reason}.", fix)
    return Check("driver", "ok", f"{name}, and not known to be bad.")
