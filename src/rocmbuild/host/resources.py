"""The cores, memory and disk that this process may use, and the disk that a build needs."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rocmbuild import shipped
from rocmbuild.errors import UsageError
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings

GIB = 1 << 30
BYTES_PER_JOB = int(2.5 * GIB)
_Gib = Annotated[float, Meta(ge=0, le=1_000_000)]


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def job_count(view: HostView, largest_gib: float = 0) -> int:
    """Return how many compile jobs the cores and the available memory allow."""
    return max(1, min(cores(view), jobs_that_fit(available_memory(view), largest_gib)))


def jobs_that_fit(memory: int, largest_gib: float) -> int:
    """Return how many compile jobs fit in `memory` bytes.

    `largest_gib` is the memory of the largest single compile, if it needs more than a usual job.
    """
    return max(0, 1 + (memory - largest_job(largest_gib)) // BYTES_PER_JOB)


def largest_job(largest_gib: float) -> int:
    return max(BYTES_PER_JOB, int(largest_gib * GIB))


def cores(view: HostView) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups(view, "cpu"):
        quota = view.read(group / "cpu.max").split() or [
            view.read(group / "cpu.cfs_quota_us"),
            view.read(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and all(map(str.isdecimal, quota)):
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def available_memory(view: HostView) -> int:
    """Return the bytes of memory available now. This already excludes an APU's carve-out."""
    listed = "MemAvailable:" in view.read("/proc/meminfo")
    limits = [meminfo(view, "MemAvailable" if listed else "MemTotal")]
    for group, limit in _memory_limits(view):
        used = view.read(group / "memory.current") or view.read(group / "memory.usage_in_bytes")
        stat = view.read(group / "memory.stat")
        # In version 1, only the total_ figures count the groups below, as the usage does.
        file_cache = sum(
            _number(stat, f"total_{key}") or _number(stat, key)
            for key in ("inactive_file", "active_file")
        )
        limits.append(limit - max(0, _number(used, "") - file_cache))
    return max(0, min(limits))


def total_memory(view: HostView) -> int:
    """Return the bytes of memory available if nothing else ran, or 0 if unknown."""
    return min([meminfo(view, "MemTotal"), *(limit for _, limit in _memory_limits(view))])


def spare_memory(total: int) -> int:
    """Return how many of `total` bytes a GPU may have, when the desktop keeps its part."""
    return total - min(total // 2, max(8 * GIB, total // 8))


def unused_memory(view: HostView, held_by_gpu: int) -> int:
    """Return the bytes of the machine's memory that no program is using.

    MemAvailable would leave out what is given back on demand: ZFS's cache, and the pages that the
    GPU's driver keeps after a server has ended.
    """
    total, programs = meminfo(view, "MemTotal"), meminfo(view, "AnonPages")
    if "AnonPages:" not in view.read("/proc/meminfo"):
        return meminfo(view, "MemAvailable") or total
    kernel = sum(meminfo(view, key) for key in ("Shmem", "SUnreclaim", "PageTables", "Hugetlb"))
    return max(0, total - programs - kernel - held_by_gpu)


def meminfo(view: HostView, key: str) -> int:
    """Return one value from /proc/meminfo in bytes, or 0 if it is absent."""
    return _number(view.read("/proc/meminfo"), f"{key}:") * 1024


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def own_cgroups(view: HostView) -> list[tuple[str, Path]]:
    """Return each cgroup hierarchy's controllers (none in v2) and this process's path in it."""
    lines = re.findall(r"^\d+:([^:\n]*):/*(.*)$", view.read("/proc/self/cgroup"), re.MULTILINE)
    return [(controllers, Path(name)) for controllers, name in lines]


class DiskNeeds(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    """The sizes of build/catalogue/disk.toml, in bytes."""

    source: int
    resolve: int
    unpack_sdk: int
    build_triton: int
    compile: int
    compile_with_debug: int
    install: int
    wheelhouse: int
    bundled_wheelhouse: int


def disk_needs(settings: Settings) -> DiskNeeds:
    """Return the catalogue's sizes, with those of the user's [disk-gib] table in their place."""
    built_in = shipped.catalogue("disk")
    try:
        sizes = msgspec.convert({**built_in, **settings.disk_gib}, dict[str, _Gib])
        return msgspec.convert({step: int(size * GIB) for step, size in sizes.items()}, DiskNeeds)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"The [disk-gib] table in the settings file is wrong: {error}.",
            f"Give a number of GiB for any of these: {', '.join(built_in)}.",
        ) from None


def _memory_limits(view: HostView) -> Iterator[tuple[Path, int]]:
    for group in _cgroups(view, "memory"):
        limit = view.read(group / "memory.max") or view.read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            yield group, int(limit)


def _cgroups(view: HostView, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, since a limit on any of them applies."""
    for controllers, own in own_cgroups(view):
        if not controllers or controller in controllers.split(","):
            for group in (own, *own.parents):
                yield Path("/sys/fs/cgroup", controllers, group)


def _number(text: str, key: str) -> int:
    match = re.search(rf"^{key}\s*(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0
