"""Detect changes to the files and folders that a stage read, without reading them again."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

Stamps = Mapping[str, str]
_CHANGED_MEANWHILE = "changed while it was read"


def clock(folder: Path) -> int:
    """Return the file system's current time, which lags the system clock."""
    folder.touch()
    return folder.stat().st_ctime_ns


def take(paths: Iterable[str], work: Path, started: int) -> Stamps:
    """Return a change stamp for each of `paths`, read by work that began at `started`."""
    stamps, now = {}, time.time_ns()
    for path in paths:
        stamp = _stamp(path, f"{work}/")
        changed = int(stamp.rpartition(":")[2] or 0)
        meanwhile = started < changed <= now and not path.startswith(f"{work}/")
        stamps[path] = _CHANGED_MEANWHILE if meanwhile else stamp
    return stamps


def first_change(stamps: Stamps, work: Path) -> str | None:
    """Return a description of the first path that differs from its stamp, or None."""
    inside = f"{work}/"
    for path, before in stamps.items():
        if (now := _stamp(path, inside)) != before:
            return f"{path} {'is gone' if not now else 'was changed' if before else 'is new'}"
    return None


def _stamp(path: str, work: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ""
    # ctime shows an edit that kept the size and the time. In the work folder it would also show
    # each time that uv links the same file into another environment.
    changed = status.st_mtime_ns if path.startswith(work) else status.st_ctime_ns
    return f"{status.st_size}:{status.st_mtime_ns}:{changed}"
