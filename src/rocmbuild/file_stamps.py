"""Notice that files changed, by their sizes and times, without reading them."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from msgspec import Struct

from rocmbuild import files

_CHANGED_MEANWHILE = "changed while it was read"


def clock(folder: Path) -> int:
    """Return the file system's current time, which lags the system clock."""
    folder.touch()
    return folder.stat().st_ctime_ns


class Snapshot(Struct, frozen=True):
    stamps: Mapping[str, str]
    """Each path's SIZE:MTIME or SIZE:MTIME:CTIME, or "" for a missing path. Records store this."""

    @classmethod
    def of(cls, paths: Iterable[Path | str]) -> Self:
        return cls({str(path): files.stamp(path) for path in paths})

    @classmethod
    def below(cls, folder: Path) -> Self:
        """Return the files below `folder` by relative name, so that the folder can be moved."""
        return cls({name: files.stamp(f"{folder}/{name}") for name in files.below(folder)})

    @classmethod
    def of_inputs(cls, paths: Iterable[str], work: Path, started: int) -> Self:
        """Return the files and folders that were read by work that began at the time `started`.

        ctime shows an edit that kept the size and the mtime. It isn't used in the folder `work`,
        where it also moves each time that uv links the same file into another environment.
        """
        stamps, now = {}, time.time_ns()
        for path in paths:
            is_outside = not path.startswith(f"{work}/")
            stamp = files.stamp(path, ctime=is_outside)
            meanwhile = is_outside and started < int(stamp.rpartition(":")[2] or 0) <= now
            stamps[path] = _CHANGED_MEANWHILE if meanwhile else stamp
        return cls(stamps)

    @property
    def digest(self) -> str:
        return files.digest(ascii(sorted(self.stamps.items())))

    def first_change(self) -> str | None:
        """Return a description of the first path that has changed since the snapshot, or None."""
        for path, before in self.stamps.items():
            now = files.stamp(path, ctime=before.count(":") > 1)
            if now != before:
                return f"{path} {'is gone' if not now else 'was changed' if before else 'is new'}"
        return None

    def differences(self, other: "Snapshot") -> set[str]:
        """Return the paths that were changed, added or deleted between two snapshots."""
        return {name for name, _ in self.stamps.items() ^ other.stamps.items()}
