"""The work folder: its layout, its lock, and which environment is current."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from rocmbuild import files, process
from rocmbuild.errors import BusyError, UsageError

FORMAT = 1
# All that rocmbuild makes in a work folder, and so all that `clean` may delete.
FOLDERS = ("builds", "envs", "logs", "out", "records", "scratch", "trees")


class Workspace(Struct, frozen=True):
    root: Path

    @property
    def marker(self) -> Path:
        return self.root / "rocmbuild-work.json"

    @property
    def envs(self) -> Path:
        return self.root / "envs"

    @property
    def trees(self) -> Path:
        return self.root / "trees"

    @property
    def current_link(self) -> Path:
        return self.root / "current"

    @property
    def previous_link(self) -> Path:
        return self.root / "builds/previous"

    @property
    def names(self) -> Path:
        """Return the folder that has a link to each named build's environment."""
        return self.root / "builds/names"

    @property
    def links(self) -> Path:
        """Return the folder that has a link to each link that `all --venv` made."""
        return self.root / "builds/links"

    @property
    def git_pins(self) -> Path:
        return self.root / "records/git"

    def log(self, stage: str) -> Path:
        return self.root / "logs" / f"{stage}.log"

    def records(self, stage: str) -> Path:
        return self.root / "records" / stage

    def out(self, stage: str, digest: str) -> Path:
        return self.root / "out" / f"{stage}-{digest}"

    def links_to(self, venv: Path) -> list[Path]:
        """Return the links that `all --venv` made and that still lead to `venv`."""
        made = (entry.readlink() for entry in sorted(self.links.glob("*")))
        return [link for link in made if link.resolve() == venv]

    def is_pointed_at(self, venv: Path) -> bool:
        """Return whether `venv` is the current, previous or a named build, or has a --venv link."""
        ours = (self.current_link, self.previous_link, *self.names.glob("*"))
        return any(link.resolve() == venv for link in ours) or bool(self.links_to(venv))

    def is_needed(self, venv: Path) -> bool:
        return self.is_pointed_at(venv) or bool(users_of(venv))

    def require_plain_path(self) -> None:
        if odd := re.search(r"[^\w./+~-]", str(self.root.resolve()), re.ASCII):
            raise UsageError(
                f"The work folder {self.root.resolve()} has {odd[0]!r} in its path. torch's and"
                " vLLM's CMake files split paths at spaces and punctuation.",
                "Pass a --work-dir made of ASCII letters, digits and . _ - + only.",
            )

    def claim(self) -> None:
        """Write the marker file, with the work folder's path as its records spell it."""
        files.write_json(self.marker, {"format": FORMAT, "path": self.root})

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """Lock the work folder, kill any processes left by a killed run, and yield their number."""
        if not self.marker.exists():
            if taken := [name for name in (*FOLDERS, "current") if (self.root / name).exists()]:
                raise UsageError(
                    f"{self.root} already has a {taken[0]} that rocmbuild didn't make.",
                    "Pass a new or empty --work-dir.",
                )
            self.claim()
        lock, holder = contextlib.ExitStack(), self.root / ".holder"
        try:
            lock.enter_context(files.locked(self.root / ".lock", wait=False))
        except BlockingIOError:
            who = f" (process {holder.read_text().partition(' ')[0]})" if holder.exists() else ""
            raise BusyError(
                f"Another rocmbuild{who} is working in {self.root}.",
                "Wait for it, or pass another --work-dir.",
            ) from None
        try:
            left = process.end_marked(holder.read_text()) if holder.exists() else 0
            mark = f"{os.getpid()} {uuid.uuid4()}"
            with contextlib.suppress(OSError):  # On a full disk, `clean` still has to work.
                holder.write_text(mark)
            with process.marking(mark):
                yield left
        finally:
            holder.unlink(missing_ok=True)
            lock.close()

    @contextlib.contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        folder = files.fresh(self.root / "scratch" / name)
        try:
            yield folder
        finally:
            files.remove(folder)


def users_of(venv: Path) -> list[int]:
    """Return the ids of processes started from `venv`, or with one of its libraries loaded."""
    import psutil  # Imported late, for a quick start.

    prefix = f"{venv.resolve()}/"
    found = []
    for one in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            programs = (str(Path(word).parent.resolve()) for word in one.cmdline()[:2])
            maps = Path(f"/proc/{one.pid}/maps").read_text(errors="replace")
            if prefix in maps or any(folder.startswith(prefix) for folder in programs):
                found.append(one.pid)
    return found
