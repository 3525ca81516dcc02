"""Choose the build in a wheelhouse that suits this machine, and verify its packages."""

import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from packaging.version import Version

from rocmbuild.checks import failures
from rocmbuild.errors import CheckError, FetchError, HostError, RocmbuildError
from rocmbuild.packages import pins, vendor
from rocmbuild.packages.pins import Pin
from rocmbuild.process import Task
from rocmbuild.wheelhouse.manifest import Entry, Manifest, Wheelhouse


@dataclass(frozen=True)
class Machine:
    gpus: Sequence[str]
    python: str | None
    """None if any Python version is acceptable."""
    glibc: str = platform.libc_ver()[1]

    def objection(self, build: Manifest) -> str | None:
        if self.gpus and not set(self.gpus) & set(build.archs):
            return f"is for the GPU {', '.join(build.archs)}, not {', '.join(self.gpus)}"
        if self.python not in (None, build.python):
            return f"is for Python {build.python}, not {self.python}"
        if not self.glibc or Version(self.glibc) < Version(build.glibc):
            return f"needs glibc {build.glibc}, and this machine has {self.glibc or 'none'}"
        return None


def build_for(
    house: Wheelhouse,
    machine: Machine,
    wanted: str | None = None,
    task: Task | None = None,
    *,
    force: bool = False,
) -> tuple[Manifest, list[Pin]]:
    """Return the best intact build that suits `machine`, and its packages.

    A failed build is taken only if it is `wanted`, was forced to be the default, or `force` is set.
    """
    task, choices = task or Task(), house.choices()

    def is_barred(one: Entry) -> bool:
        return one.failed and one.name != choices.forced

    def preference(one: Entry) -> tuple[bool, bool, bool]:
        return is_barred(one), one.name != choices.marked, one.name in choices.aside

    entries = house.named(wanted) if wanted else house.entries()
    faults: dict[str, RocmbuildError] = {}
    objections = []
    for entry in sorted(entries, key=preference):
        # What a server withholds isn't known to be damaged, so no lesser build takes its place.
        # Another manifest with the same id may also record a failure.
        for one in entries:
            if one.id == entry.id and isinstance(one.fault, FetchError):
                one.fault.fix += f" To take another build than {one.id}, name it with --build."
                raise one.fault
        if not (build := entry.manifest):
            faults[entry.id] = entry.fault or CheckError("")
        elif objection := machine.objection(build):
            objections.append(f"The build {entry.id} {objection}.")
        elif is_barred(entry) and not (wanted or force):
            faults[entry.id] = CheckError(
                f"The build {entry.id} failed these checks where it was made:"
                f" {failures(entry.checks)}. No other build suits this machine.",
                f"To check it on this machine, pass --build {entry.id}.",
            )
        else:
            try:
                packages = _packages_of(house, build)
            except CheckError as fault:
                faults[entry.id] = fault
                continue
            for other, error in faults.items():
                task.note(f"The build {other} is skipped: {error.message}", warning=True)
            for text in _doubts(
                entry, entries, machine, not wanted and entry.name in choices.aside
            ):
                task.note(text, warning=True)
            return replace(build, checks=entry.checks), packages
    for error in faults.values():
        raise error
    raise HostError(
        " ".join(objections),
        "Build for this machine with rocmbuild all. For glibc, build on the oldest system that"
        " you serve on.",
    )


def _doubts(taken: Entry, every: list[Entry], machine: Machine, aside: bool) -> Iterator[str]:
    for entry in every[: every.index(taken) + 1]:
        failed = failures(entry.checks)
        if failed and entry is taken:
            yield f"The build {entry.id} failed these checks where it was made: {failed}."
        elif failed and entry.manifest and not machine.objection(entry.manifest):
            yield f"The newer build {entry.id} is skipped, because it failed: {failed}."
    if aside:
        yield f"The build {taken.id} was made with --name, but no other suits this machine."


def _packages_of(house: Wheelhouse, build: Manifest) -> list[Pin]:
    packages = pins.from_pylock(house.pylock(build.name), build.python)
    for pin in packages:
        if pin.path:
            name = os.path.relpath(pin.path, house.root)
            house.require_unchanged(name, {name: pin.sha256})
    return [replace(pin, vendor=vendor.is_vendors(pin.name)) for pin in packages]
