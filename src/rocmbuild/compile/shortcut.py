"""After an edit to a kernel, give Ninja only the objects that the edit affects.

Ninja would ask the launcher about every object, and starting a hundred launchers takes as long as
compiling one object. This module runs the launcher's up-to-date test once for all objects.
"""

import functools
import re
from pathlib import Path

from rocmbuild import files
from rocmbuild.compile import trace

_STATEMENT = re.compile(r"(?m)^build ((?:\$.|[^:$\n])+):.*\n(?:  .*\n)*")
_BEFORE_OBJECTS = re.compile(r"(?m)^build (cmake_object_order_depends_target_[^:\s]+):")
_LINK_LISTING = re.compile(r"--dependency-file=(\S+\.linked)")


def steps_before_objects(objects: Path) -> list[str]:
    """Return Ninja's targets for what has to run before any compile, such as hipify."""
    return _BEFORE_OBJECTS.findall((objects / "build.ninja").read_text())


def write_remaining_steps(objects: Path) -> Path:
    """Write a Ninja file without the steps that have just run, or whose results are current."""
    log = objects / ".ninja_log"
    entries = log.read_text().splitlines()[1:] if log.exists() else []
    current = _current_objects(objects)
    done = {entry.split("\t")[3] for entry in entries} | current

    def shorten(statement: re.Match[str]) -> str:
        outputs, listing = statement[1], _LINK_LISTING.search(statement[0])
        is_done = outputs.split()[0] in done or (
            listing and _links_only(current, objects / listing[1])
        )
        return f"build {outputs}: phony\n" if is_done else statement[0]

    file = objects / "remaining.ninja"
    file.write_text(_STATEMENT.sub(shorten, (objects / "build.ninja").read_text()))
    return file


def _links_only(current: set[str], listing: Path) -> bool:
    """Return whether the last link read only objects in `current` from the compile tree."""
    read = trace.linked_files(listing) if listing.exists() else []
    home = f"{listing.parent.parent}/"
    own = {name for name in read if name.startswith(home) or not name.startswith("/")}
    return bool(own) and own <= current


def _current_objects(objects: Path) -> set[str]:
    """Return the objects whose recorded source files are unchanged.

    The caller must know that no command, object or toolchain file has changed.
    """

    @functools.cache
    def sha256(name: str) -> str | None:
        return files.sha256(objects / name) if (objects / name).is_file() else None

    records = trace.compiled_in(objects).items()
    return {name for name, record in records if record.is_current(sha256)}
