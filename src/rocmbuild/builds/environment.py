"""Create run-time environments from pinned packages."""

import contextlib
import csv
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from packaging.utils import canonicalize_name

from rocmbuild import files, migrations, owned, stored
from rocmbuild.builds import inventory
from rocmbuild.engine.workspace import HOLD_ENVIRONMENT, Workspace, leads_to_a_build
from rocmbuild.errors import BusyError, UsageError
from rocmbuild.packages import integrity, pins
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.wheels.metadata import Label

FORMAT = 1
MARKER = "rocmbuild.json"
RECORD = "rocmbuild-build.json"
LOGS = "rocmbuild-logs"
# A link to the vLLM wheel in the wheelhouse, by which `verify` finds that file.
WHEEL_LINK = "rocmbuild-wheel"
ACTIVATE = {"bash": "activate", "zsh": "activate", "sh": "activate", "fish": "activate.fish"}
_ADDED_LATER = {MARKER, RECORD, WHEEL_LINK, integrity.FILE}
_ADDED_LATER |= {f"{LOGS}/{stage}.log" for stage in owned.STAGES}


class Marker(Struct, frozen=True):
    format: int
    packages: dict[str, str]
    recorded: bool = False
    """Whether the rocmbuild that made the environment keeps records of builds and their links."""


def id_of(python: str, packages: Sequence[Pin]) -> str:
    """Return the id of the build that has these packages. It is the same on every machine."""
    return files.digest([python, pins.identities(packages)])


def place(workspace: Workspace, build_id: str) -> Path:
    """Return a folder for a new environment: one that isn't needed and has no user's files."""

    def is_free(venv: Path) -> bool:
        if not workspace.ledger.is_free(venv):
            return False
        return not (venv.exists() and (workspace.is_needed(venv) or users_files(venv)))

    names = (f"run-{build_id}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    return workspace.ledger.claim(next(filter(is_free, (workspace.envs / n for n in names))))


@contextlib.contextmanager
def staged(
    fetcher: Fetcher, python: Python, venv: Path, packages: Sequence[Pin], *, again: bool = False
) -> Iterator[Path]:
    """Yield a new environment, which replaces the one in `venv` unless the body raises."""
    wanted = fetcher.installable(packages, python)
    inventory.finish_swap(venv)
    with inventory.staging(venv, _own_names(venv)) as new:
        fetcher.uv.make_venv(python, new)
        # Each rebuild gives another vLLM wheel, and uv's cache would keep every one of them.
        own = [pin for pin in wanted if pin.name == "vllm" and pin.path and Label.of(pin.version)]
        fetcher.uv.sync(python, new, [pin for pin in wanted if pin not in own], again=again)
        if own:
            fetcher.uv.add_uncached(python, new, own)
        site = next(new.glob("lib/*/site-packages"))
        files.write(site / "rocmbuild_in_use.pth", f"{HOLD_ENVIRONMENT}\n")
        files.write_json(new / MARKER, Marker(FORMAT, pins.identities(packages), recorded=True))
        yield new
        detour = b"/" + bytes(new.relative_to(venv))
        _edit_scripts(list(new.glob("bin/*")), lambda text: text.replace(detour, b""))
        if (link := new / WHEEL_LINK).is_symlink():
            wheel = link.resolve()
            link.unlink()
            link.symlink_to(os.path.relpath(wheel, venv.resolve()))
        inventory.swap(venv, new, _own_names(venv), inventory.names_in(new) | _ADDED_LATER)


def remove(workspace: Workspace, venv: Path) -> list[Path]:
    """Delete rocmbuild's files of an environment in the work folder. Return the user's."""
    kept = inventory.delete(venv, _own_names(venv))
    workspace.ledger.forget(workspace.envs / venv.name)
    return kept


def activation(venv: Path, shell: str | None) -> str:
    """Return the line that activates `venv` in `shell`, or else in $SHELL."""
    shell = shell or Path(os.environ.get("SHELL", "sh")).name
    script = venv / "bin" / ACTIVATE.get(shell, "activate")
    if not script.exists():
        raise UsageError(f"{script} doesn't exist.", "Point --venv at a virtual environment.")
    if shell == "fish":  # Unlike other shells, fish has escapes inside single quotes.
        return "source '{}'".format(str(script).replace("\\", "\\\\").replace("'", "\\'"))
    return f". {shlex.quote(str(script))}"


def users_files(venv: Path) -> list[Path]:
    return inventory.split(venv, _own_names(venv)).users


def damaged_packages(venv: Path) -> list[str]:
    """Return the build's packages that are missing, or have a file that is missing or edited."""
    marker = marker_of(venv)
    if not (marker and (venv / "bin/python").exists() and (venv / "bin/activate").exists()):
        return ["python"]
    wanted = {(name, identity.partition(" ")[0]) for name, identity in marker.packages.items()}
    return integrity.damage_of(venv, wanted).names


def share_bytecode(other: Path, venv: Path) -> None:
    """Link the bytecode of the environment `other` into `venv`, for the modules that both have.

    Compiling modules is most of the first import of torch and vLLM. A module counts only if uv
    linked the very same file into both environments.
    """
    for folder, _, names in os.walk(other / "lib"):
        if (theirs := Path(folder)).name != "__pycache__":
            continue
        ours = venv / theirs.relative_to(other)
        for name in names:
            module = name.partition(".")[0] + ".py"
            with contextlib.suppress(OSError):
                if (theirs.parent / module).samefile(ours.parent / module):
                    ours.mkdir(exist_ok=True)
                    os.link(theirs / name, ours / name)


def marker_of(venv: Path) -> Marker | None:
    return stored.recall(venv / MARKER, Marker, FORMAT)


@contextlib.contextmanager
def holding(venv: Path) -> Iterator[None]:
    """Lock an environment against other work folders' installs, and complete a killed one."""
    busy = BusyError(f"Another rocmbuild is installing into {venv}.", "Wait for it.")
    with files.locked(venv / owned.FOLDER / inventory.LOCK, busy=busy):
        inventory.finish_swap(venv)
        if marker_of(before := venv / migrations.SET_ASIDE):
            inventory.swap(venv, before, _own_names(venv), _own_names(before))
        yield


def require_ours(venv: Path) -> None:
    """Raise an error if `venv` isn't empty, unless rocmbuild made an environment there."""
    owned.require_outside(venv)
    if not os.path.lexists(venv):
        return
    is_empty = venv.is_dir() and all(path.name == owned.FOLDER for path in venv.iterdir())
    is_marked = marker_of(venv) or marker_of(venv / migrations.SET_ASIDE)
    if not (is_empty or inventory.exists(venv) or is_marked or migrations.is_unfinished(venv)):
        raise UsageError(
            f"{venv} isn't empty.", "Name a new folder with --venv, or delete that one."
        )


def follow_move(venv: Path) -> None:
    """Rewrite the scripts of a moved or copied environment to use its new path."""
    script = venv / "bin/activate"
    text = os.fsdecode(script.read_bytes()) if script.is_file() else ""
    found = re.search(r"""(?m)^VIRTUAL_ENV=('/(?:[^']|'"'"')+')$""", text)
    if not found or (old := Path(shlex.split(found[1])[0])) == venv:
        return
    names, link = _own_names(venv), venv / WHEEL_LINK
    if WHEEL_LINK in names and link.is_symlink() and not link.exists():
        files.point(link, Path(os.path.normpath(old / link.readlink())))
    # `activate` is rewritten last, so that the next run completes the work of a killed one.
    scripts = sorted(venv.glob("bin/*"), key=lambda file: file == script)
    _edit_scripts(
        [file for file in scripts if f"bin/{file.name}" in names],
        lambda text: _moved(text, bytes(old), bytes(venv)),
    )


def require_free_for_link(link: Path) -> None:
    if os.path.lexists(link) and not leads_to_a_build(link):
        raise UsageError(
            f"{link} exists, and is no link that rocmbuild made. With all, --venv names a link to"
            " make to the new environment.",
            "Name a path that is free, or leave out --venv.",
        )


def _own_names(venv: Path) -> set[str]:
    """Return the relative paths of rocmbuild's files.

    They include any other version of the build's packages, as pip may have installed one.
    """
    names, marker = inventory.read(venv), marker_of(venv)
    if not (marker or migrations.is_unfinished(venv)):
        return names
    for record in venv.glob("lib/*/site-packages/*.dist-info/RECORD"):
        if not marker or canonicalize_name(record.parent.name.partition("-")[0]) in marker.packages:
            site = record.parent.parent.relative_to(venv)
            with record.open(newline="", errors="replace") as rows:
                names.update(os.path.normpath(f"{site}/{r[0]}") for r in csv.reader(rows) if r)
    if not inventory.exists(venv):
        names |= _ADDED_LATER | migrations.unlisted_in(venv)
    return names


def _moved(script: bytes, old: bytes, new: bytes) -> bytes:
    """Return `script` with the path `new` in place of `old`, quoted as uv quotes it."""

    def opened(path: bytes) -> bytes:
        return b"'" + path.replace(b"'", b"'\"'\"'")

    first, _, rest = script.partition(b"\n")
    if first.startswith(b"#!" + old + b"/") and re.search(rb"\s", new):  # A #! line has no quotes.
        script = b"#!/bin/sh\n'''exec' " + opened(first[2:]) + b"' \"$0\" \"$@\"\n' '''\n" + rest
    forms = {opened(old): opened(new), old: new}
    pattern = b"(" + b"|".join(map(re.escape, forms)) + b")(?=[/'\"])"
    return re.sub(pattern, lambda found: forms[found[1]], script)


def _edit_scripts(scripts: Sequence[Path], edit: Callable[[bytes], bytes]) -> None:
    for file in scripts:
        if file.is_file() and not file.is_symlink() and file.stat().st_size < files.MOST_TEXT:
            text = file.read_bytes()
            if b"\0" not in text and (edited := edit(text)) != text:
                with files.replacing(file) as draft:
                    draft.write_bytes(edited)
                    shutil.copymode(file, draft)
