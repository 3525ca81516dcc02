"""What an object was compiled from, by content. A record of that lies beside each object.

A compiler lists the files that it read, but not the places in which it found nothing. A header
that appears in such a place changes the code too, so the record covers those places as well.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypedDict

from command import Command, Settings

SUFFIX = ".inputs"
# The digest of a compile during which one of its files was saved.
UNKNOWN = "unknown"
_INCLUDED = re.compile(rb'include(?:_next)?[ \t]*(?:"([^"\n]+)|<([^>\n]+))')
_ASKED = re.compile(rb'__has_include(?:_next)?[ \t]*\([ \t]*[<"]([^>"\n]+)')
# The compiler doesn't list a file that only the assembler reads.
_EMBEDDED = re.compile(rb'\.incbin[ \t]*\\?"([^"\\\n]+)')


class Inputs(TypedDict):
    digest: str
    """Covers the contents of all the files, and which of the places had a file."""
    files: list[str]
    folders: list[str]
    """The folders in which a new file could change the result."""


class Record(Inputs):
    command: str
    object: str
    own: dict[str, str]
    """The hashes of the project's own files."""


class _Scan(NamedTuple):
    sha256: str
    beside: list[str]
    """The headers that the file looks for in its own folder first."""
    elsewhere: list[str]
    embedded: list[str]


def describe(command: Command, read: Iterable[str]) -> Inputs:
    """Describe a compile that listed the files `read`."""
    # A flag such as @flags or -specs=FILE names a file that isn't listed.
    named = (word.rpartition("=")[2].lstrip("@") for word in command.words[1:] if word[0] in "@-")
    files, search = {*read, *filter(_is_file, named)}, command.search_folders
    embedded = {name for file in files for name in _scan(file).embedded}
    files.update(filter(_is_file, (os.path.join(t, n) for t in (".", *search) for n in embedded)))
    # These names cover an #include of a macro, which the scan can't read.
    names = {file[len(top) + 1 :] for top in search for file in files if file.startswith(f"{top}/")}
    places: set[str] = set()
    for file in files:
        scan = _scan(file)
        names.update(scan.beside, scan.elsewhere)
        places.update(os.path.join(os.path.dirname(file) or ".", name) for name in scan.beside)
    places.update(os.path.join(top, name) for top in search for name in names)
    found = sorted(filter(_is_file, places))
    # A search folder that doesn't exist is watched itself. The folder above it may be a busy one.
    there = tuple(
        f"{top}/" for top in (*search, *set(map(os.path.dirname, files))) if _is_folder(top)
    )
    parents = {f"{os.path.dirname(place)}/" for place in places}
    nearest = {_nearest_folder(parent[:-1]) for parent in parents if parent.startswith(there)}
    return {
        "digest": _digest([[(name, _scan(name).sha256) for name in sorted(files)], found]),
        "files": sorted(files),
        "folders": sorted({*search, *nearest}),
    }


def is_current(command: Command, settings: Settings) -> bool:
    """Whether compiling again would give the object that is there."""
    try:
        record: Record = json.loads(_file(command).read_bytes())
        same = (record["command"], record["object"]) == _identities(command, settings)
        if not same or record["digest"] == UNKNOWN:
            return False
        if any(_hash(name) != before for name, before in record["own"].items()):
            return False
        if not settings["only_edits"]:
            now = describe(command, record["files"])
            if now["digest"] != record["digest"]:
                return False
            save(command, settings, now)  # The folders to watch may be others by now.
        return True
    except (OSError, ValueError, KeyError):
        return False


def save(command: Command, settings: Settings, inputs: Inputs) -> None:
    roots = tuple(f"{root}/" for root in settings["project"])
    own = {n: _scan(n).sha256 for n in inputs["files"] if os.path.abspath(n).startswith(roots)}
    words, made = _identities(command, settings)
    record: Record = {**inputs, "command": words, "object": made, "own": own}
    _file(command).write_text(json.dumps(record))


def is_saved(command: Command) -> bool:
    return _file(command).exists()


def forget(command: Command) -> None:
    _file(command).unlink(missing_ok=True)


def changed_between(names: Iterable[str], start: int, end: int) -> bool:
    """Whether a file was saved while the compiler ran. The object may then be of the old text."""
    # ctime also moves when uv links a file into another environment.
    times = (s.st_ctime_ns if s.st_nlink == 1 else s.st_mtime_ns for s in map(os.stat, names))
    return any(start <= time <= end for time in times)


def _file(command: Command) -> Path:
    return Path(f"{command.output}{SUFFIX}")


def _identities(command: Command, settings: Settings) -> tuple[str, str]:
    return _digest([settings["identity"], command.words]), _hash(str(command.output))


@functools.cache
def _scan(name: str) -> _Scan:
    text = Path(name).read_bytes()
    included = _INCLUDED.findall(text)
    beside = [*(quoted for quoted, _ in included if quoted), *_ASKED.findall(text)]
    lists = (beside, [angled for _, angled in included if angled], _EMBEDDED.findall(text))
    return _Scan(hashlib.sha256(text).hexdigest(), *(list(map(os.fsdecode, one)) for one in lists))


@functools.cache
def _nearest_folder(path: str) -> str:
    return path if os.path.isdir(path) else _nearest_folder(os.path.dirname(path) or ".")


def _is_folder(path: str) -> bool:
    return _nearest_folder(path) == path


def _is_file(path: str) -> bool:
    return _is_folder(os.path.dirname(path) or ".") and os.path.isfile(path)


def _hash(name: str) -> str:
    return hashlib.sha256(Path(name).read_bytes()).hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
