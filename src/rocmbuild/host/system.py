"""The distribution, its kernel, and what its package manager has installed."""

import re
from pathlib import Path

from rocmbuild.host.view import HostView

DPKG_STATUS = Path("/var/lib/dpkg/status")
KERNEL_RELEASE = Path("/proc/sys/kernel/osrelease")


def os_release(view: HostView) -> dict[str, str]:
    text = view.read("/etc/os-release") or view.read("/usr/lib/os-release")
    pairs = re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE)
    return {key: value.strip().strip("\"'") for key, value in pairs}


def distributions(view: HostView) -> list[str]:
    """Return the distribution's ID, followed by the names in its ID_LIKE."""
    release = os_release(view)
    return f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".lower().split()


def wsl_sign(view: HostView) -> str:
    """Return the evidence that this is WSL2, or an empty string."""
    if view.exists("/dev/dxg"):
        return "/dev/dxg"
    kernel = view.read(KERNEL_RELEASE)
    return f"kernel {kernel}" if "microsoft" in kernel.lower() else ""


def package_version(view: HostView, name: str) -> str:
    """Return a package's version from dpkg or pacman without its epoch, or an empty string."""
    version = dpkg_version(view.read(DPKG_STATUS), name)
    for entry in view.glob("/var/lib/pacman/local", f"{name}-[0-9]*"):
        version = entry.name.removeprefix(f"{name}-")
    return version.rpartition(":")[2]


def dpkg_version(status: str, name: str) -> str:
    stanza = re.search(rf"^Package: {re.escape(name)}\n(?:.+\n?)*", status, re.MULTILINE)
    fields = dict(re.findall(r"^(\w+): (.*)$", stanza[0] if stanza else "", re.MULTILINE))
    # A removed package stays listed for as long as its settings files do.
    return fields.get("Version", "") if fields.get("Status", "").endswith(" installed") else ""


def has_library(view: HostView, name: str) -> bool:
    folders = ("lib/x86_64-linux-gnu", "lib64", "lib")
    tops = ("/usr", "/", "/usr/local")
    return any(view.exists(Path(top, folder, name)) for top in tops for folder in folders)


def numbers(version: str) -> tuple[int, ...]:
    """Return the numbers in `version`, as a key for comparing versions."""
    return tuple(map(int, re.findall(r"\d+", version)))
