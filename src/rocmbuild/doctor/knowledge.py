"""The catalogue of hosts: kernels, firmware and drivers to avoid, and the names of packages."""

import functools
from typing import Literal

import msgspec
from msgspec import Struct

from rocmbuild.shipped import catalogue


class _Entry(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    pass


class Backport(_Entry, frozen=True):
    name: str
    flavour: str
    oldest: str
    before: str


class Kernel(_Entry, frozen=True):
    archs: tuple[str, ...]
    oldest: str
    backports: tuple[Backport, ...]


class BadFirmware(_Entry, frozen=True):
    archs: tuple[str, ...]
    mes: int
    release: str
    reason: str


class BadDriver(_Entry, frozen=True):
    archs: tuple[str, ...]
    version: str
    reason: str


class Manager(_Entry, frozen=True):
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


class HostCatalogue(_Entry, frozen=True):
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


# Scripts may still use the former name.
Knowledge = HostCatalogue
