"""The catalogue of hosts, and the commands to suggest for the machine's own package manager."""

import functools
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from rocmbuild.errors import ShellCommand
from rocmbuild.host import system
from rocmbuild.host.view import HostView
from rocmbuild.shipped import catalogue
from rocmbuild.stacks.catalogue import CatalogueEntry
from rocmbuild.stacks.layouts import Rocm


class Backport(CatalogueEntry, frozen=True):
    name: str
    flavour: str
    oldest: str
    before: str


class Kernel(CatalogueEntry, frozen=True):
    archs: tuple[str, ...]
    oldest: str
    backports: tuple[Backport, ...]


class BadFirmware(CatalogueEntry, frozen=True):
    archs: tuple[str, ...]
    mes: int
    release: str
    reason: str


class BadDriver(CatalogueEntry, frozen=True):
    archs: tuple[str, ...]
    version: str
    reason: str


class Manager(CatalogueEntry, frozen=True):
    name: str
    distributions: tuple[str, ...]
    install: str
    remove: str
    upgrade_firmware: str
    upgrade_kernel: dict[str, str]
    firmware: tuple[str, ...]
    initramfs: str
    packages: dict[str, str]
    rocm: dict[Literal["amd", "distribution"], dict[str, str]]


class HostCatalogue(CatalogueEntry, frozen=True):
    oldest_gxx: int
    pci_ids: dict[str, str]
    kernel: Kernel
    bad_firmware: tuple[BadFirmware, ...]
    bad_driver: tuple[BadDriver, ...]
    manager: tuple[Manager, ...]

    @property
    def firmware_packages(self) -> list[str]:
        return list(dict.fromkeys(name for manager in self.manager for name in manager.firmware))


@functools.cache
def known() -> HostCatalogue:
    return msgspec.convert(catalogue("hosts"), HostCatalogue)


class Advice:
    def __init__(self, view: HostView) -> None:
        self._view = view

    @functools.cached_property
    def _own(self) -> Manager | None:
        names = system.distributions(self._view)
        return next((m for n in names for m in known().manager if n in m.distributions), None)

    @property
    def _manager(self) -> Manager:
        return self._own or known().manager[0]

    def install(self, *needs: str, version: str = "") -> str:
        names = self._manager.packages
        return self._install(names.get(need, need).format(version=version) for need in needs)

    def install_rocm(self) -> str:
        return self._install([self._manager.rocm["amd"]["all"]])

    def complete_rocm(self, rocm: Rocm) -> str:
        """Return the command that installs everything that `rocm` lacks."""
        tables = self._manager.rocm
        # Not rocm.layout, which goes by the very files that may be missing.
        in_usr = rocm.root == Path("/usr") and "distribution" in tables
        names = tables["distribution" if in_usr else "amd"]
        return self._install(names.get(p, names["other"]).format(name=p) for p in rocm.lacks)

    def upgrade_kernel(self) -> str:
        commands = self._own.upgrade_kernel if self._own else {}
        release = system.os_release(self._view).get("VERSION_ID", "")
        keys = (k for name in system.distributions(self._view) for k in (f"{name} {release}", name))
        return next(
            (ShellCommand(commands[key]) for key in keys if key in commands), "Upgrade the kernel."
        )

    def upgrade_firmware(self) -> str:
        if not self._own:
            return "Upgrade linux-firmware, and rebuild the initramfs."
        names = [n for n in self._own.firmware if system.package_version(self._view, n)]
        command = shlex.join(names or self._own.firmware[:1])
        return self.and_initramfs(f"{self._own.upgrade_firmware} {command}")

    def remove(self, package: str) -> str:
        if not self._own:
            return f"Remove {package}, and rebuild the initramfs."
        return self.and_initramfs(f"{self._own.remove} {shlex.quote(package)}")

    def and_initramfs(self, command: str) -> str:
        """Return `command` followed by a rebuild of the initramfs, if the distribution is known.

        amdgpu loads from the initramfs, which keeps its own copy of firmware and options.
        """
        return ShellCommand(f"{command} && {self._own.initramfs}" if self._own else command)

    def _install(self, names: Iterable[str]) -> str:
        packages = shlex.join(dict.fromkeys(word for name in names for word in name.split()))
        if self._own:
            return ShellCommand(f"{self._own.install} {packages}")
        return f"Install your distribution's packages for: {packages}"


def remark(command: str, text: str) -> str:
    """Return `command` with `text` as a comment, so that the line can be pasted into a shell."""
    return type(command)(f"{command}  # {text}")


def shown(path: Path) -> str:
    """Return `path` with ~ for the home folder, since people paste these lines in public."""
    home = Path.home()
    inside = home != home.parent and path.is_relative_to(home)
    return str("~" / path.relative_to(home) if inside else path)
