"""The list of the files that rocmbuild put into an environment. All other files are the user's.

A new environment is made in a staging folder inside the old one, which works until the new one is
swapped in by a few renames. The user's files never move.
"""

import contextlib
import filecmp
import os
import shutil
import uuid
from collections.abc import Iterator, Set
from pathlib import Path

from msgspec import Struct

from rocmbuild import files, owned, stored

FORMAT = 1
LOCK = "environment.lock"
_LIST, _NEXT_LIST, _READY = "environment.json", "next-environment.json", "ready"


class _Inventory(Struct, frozen=True):
    files: list[str]


class Split(Struct, frozen=True):
    ours: list[Path]
    """Files, and folders that hold nothing of the user's."""
    users: list[Path]


def exists(venv: Path) -> bool:
    return (venv / owned.FOLDER / _LIST).exists()


def read(venv: Path) -> set[str]:
    """Return the relative paths of rocmbuild's files, without those that a swap has yet to move."""
    home = venv / owned.FOLDER
    names = set(stored.read(home / _LIST, _Inventory, FORMAT).files) if exists(venv) else set()
    return names if (home / _NEXT_LIST).exists() else names - names_in(home / _READY)


def write(venv: Path, names: Set[str], file: str = _LIST) -> None:
    stored.write(venv / owned.FOLDER / file, _Inventory(sorted(names)), FORMAT)


def names_in(folder: Path) -> set[str]:
    """Return the relative path of every file, link and empty folder."""
    found: set[str] = set()
    for parent, folders, names in os.walk(folder):
        prefix = f"{parent}/".removeprefix(f"{folder}/")
        links = (name for name in folders if Path(parent, name).is_symlink())
        found.update(prefix + name for name in (*names, *links))
        if prefix and not (folders or names):
            found.add(prefix[:-1])
    return found


def split(venv: Path, names: Set[str]) -> Split:
    """Divide the folder's contents by whether `names` has them, or has their source file."""

    def inside(prefix: str) -> tuple[list[str], list[str]]:
        ours: list[str] = []
        users: list[str] = []
        for entry in list(os.scandir(f"{venv}/{prefix}")):
            if (name := prefix + entry.name) == owned.FOLDER:
                continue
            if not entry.is_dir(follow_symlinks=False):
                source = f"{prefix.removesuffix('__pycache__/')}{entry.name.partition('.')[0]}.py"
                is_compiled = prefix.endswith("__pycache__/") and source in names
                (ours if name in names or is_compiled else users).append(name)
                continue
            own, others = inside(f"{name}/")
            if others:
                ours += own
                users += others
            else:
                (ours if own or name in names or name.startswith("lib/") else users).append(name)
        return ours, users

    found = inside("") if venv.is_dir() else ([], [])
    return Split(*([venv / name for name in sorted(part)] for part in found))


@contextlib.contextmanager
def staging(venv: Path, names: Set[str]) -> Iterator[Path]:
    """Yield a path for a new environment. `names` are rocmbuild's files in the present one."""
    _drop_leftovers(venv)
    write(venv, names)
    try:
        # The name is new each time, since a killed run's uv may still be writing.
        yield venv / owned.FOLDER / f"new-{uuid.uuid4().hex[:8]}"
    finally:
        finish_swap(venv)
        _drop_leftovers(venv)


def swap(venv: Path, new: Path, old_names: Set[str], new_names: Set[str]) -> None:
    """Replace the files `old_names` with the contents of `new`, or change nothing and raise."""
    names = set(old_names)
    for ours, theirs in _clashes(new, venv, set(split(venv, names).ours)):
        is_plain = all(file.is_file() and not file.is_symlink() for file in (ours, theirs))
        if not (is_plain and filecmp.cmp(ours, theirs, shallow=False)):
            raise owned.in_the_way(theirs)
        names.add(str(theirs.relative_to(venv)))
    write(venv, names)
    write(venv, new_names, _NEXT_LIST)
    new.rename(venv / owned.FOLDER / _READY)  # From here on, the next run completes the swap.
    finish_swap(venv)


def finish_swap(venv: Path) -> None:
    """Complete a swap that has begun. Without one, do nothing."""
    home = venv / owned.FOLDER
    if not (ready := home / _READY).exists():
        return
    if (home / _NEXT_LIST).exists():
        (old := home / f"old-{uuid.uuid4().hex[:8]}").mkdir()
        for number, path in enumerate(sorted(split(venv, read(venv)).ours, key=_markers_first)):
            shutil.move(path, old / str(number))  # overlayfs can't rename an image's folders.
        (home / _NEXT_LIST).replace(home / _LIST)
    _move(ready, venv)


def delete(venv: Path, names: Set[str]) -> list[Path]:
    """Delete the files `names`, and the folder if it is then empty. Return the user's files."""
    with contextlib.suppress(OSError):  # On a full disk, `clean` still has to work.
        write(venv, names)
    found = split(venv, names)
    for path in sorted(found.ours, key=_markers_first):
        files.remove(path)
    _drop_leftovers(venv)
    for name in (_READY, _NEXT_LIST, _LIST, LOCK):
        files.remove(venv / owned.FOLDER / name)
    with contextlib.suppress(OSError):
        (venv / owned.FOLDER).rmdir()
    with contextlib.suppress(OSError):
        venv.rmdir()
    return found.users


def _markers_first(path: Path) -> bool:
    """An environment counts as whole while it has its marker and its record."""
    return not path.name.startswith("rocmbuild") or path.suffix != ".json"


def _are_folders(*paths: Path) -> bool:
    return all(path.is_dir() and not path.is_symlink() for path in paths)


def _clashes(new: Path, old: Path, leaving: Set[Path]) -> Iterator[tuple[Path, Path]]:
    for entry in sorted(new.iterdir()):
        if (there := old / entry.name) not in leaving and os.path.lexists(there):
            is_merged = _are_folders(entry, there)
            yield from _clashes(entry, there, leaving) if is_merged else [(entry, there)]


def _move(new: Path, old: Path) -> None:
    for entry in sorted(new.iterdir(), key=_markers_first, reverse=True):
        if not os.path.lexists(there := old / entry.name):
            entry.rename(there)
        elif _are_folders(entry, there):
            _move(entry, there)
        else:  # The user made it after a swap was killed.
            raise owned.in_the_way(there)
    new.rmdir()


def _drop_leftovers(venv: Path) -> None:
    for folder in (venv / owned.FOLDER).glob("???-????????"):
        shutil.rmtree(folder, ignore_errors=True)
