"""Create run-time environments from pinned packages, each directly in its final folder."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from rocmbuild import files, stored
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.packages import pins
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.supply import Supply
from rocmbuild.packages.uv import Python
from rocmbuild.wheels.label import Label

FORMAT = 1
MARKER = "rocmbuild.json"
RECORD = "rocmbuild-build.json"
_UNFINISHED = "rocmbuild-unfinished"
# A link to the vLLM wheel in the wheelhouse, by which `verify` finds that file.
WHEEL_LINK = "rocmbuild-wheel"
_BEFORE = ".rocmbuild-before"
_PART = re.compile(r"bin|lib|lib64|include|share|etc|pyvenv\.cfg|CACHEDIR\.TAG|rocmbuild[.-].*")


class Marker(Struct, frozen=True):
    format: int
    packages: dict[str, str]
    recorded: bool = False
    """Whether the rocmbuild that made the environment keeps records of builds and their links."""


def id_of(python: str, packages: Sequence[Pin]) -> str:
    """Return the id of the build that has these packages. It is the same on every machine."""
    return files.digest([python, pins.identities(packages)])


def is_without_fixes(vllm: str, settings: Mapping[str, object]) -> bool:
    """Return whether the user asked for this vLLM version without the built-in patches."""
    label = Label.of(vllm)
    return not label or label.flavour == "stock" or any(map(settings.get, ("stock", "editable")))


def place(workspace: Workspace, build_id: str) -> Path:
    """Return a folder for a new environment that no link leads to and no process runs from."""
    names = (f"run-{build_id}" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    folders = (workspace.envs / name for name in names)
    return next(f for f in folders if not (f.exists() and workspace.is_needed(f)))


def make(
    supply: Supply, python: Python, venv: Path, packages: Sequence[Pin], *, again: bool = False
) -> Path:
    """Make a new environment, and return its marker, which is written last."""
    wanted = supply.installable(packages, python)
    for leftover in _parts(venv):  # The folder itself may be a mount point.
        files.remove(leftover)
    files.write(venv / _UNFINISHED, "")
    supply.uv.make_venv(python, venv)
    # Each rebuild gives another vLLM wheel, and uv's cache would keep every one of them.
    own = [pin for pin in wanted if pin.name == "vllm" and pin.path and Label.of(pin.version)]
    supply.uv.sync(python, venv, [pin for pin in wanted if pin not in own], again=again)
    if own:
        supply.uv.add_uncached(python, venv, own)
    files.write_json(venv / MARKER, Marker(FORMAT, pins.identities(packages), recorded=True))
    (venv / _UNFINISHED).unlink()
    return venv / MARKER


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


def require_ours(venv: Path) -> None:
    """Raise an error if `venv` isn't empty, unless rocmbuild made an environment there."""
    free = not venv.exists() or (venv.is_dir() and not any(venv.iterdir()))
    if not (free or any((venv / name).exists() for name in (MARKER, _UNFINISHED, _BEFORE))):
        raise UsageError(
            f"{venv} isn't empty.", "Name a new folder with --venv, or delete that one."
        )


@contextlib.contextmanager
def set_aside(venv: Path) -> Iterator[None]:
    """Move an environment out of the way of a new one, and put it back if the body fails."""
    before = venv / _BEFORE
    whole = before / MARKER
    if not whole.exists():  # If it exists, a killed run already moved every part, the marker last.
        before.mkdir(parents=True, exist_ok=True)
        for part in sorted(_parts(venv), key=lambda part: part.name == MARKER):
            files.remove(before / part.name)
            part.rename(before / part.name)
    try:
        yield
    except BaseException:
        if whole.exists():
            for part in _parts(venv):
                files.remove(part)
            for part in _parts(before):
                part.rename(venv / part.name)
        files.remove(before)
        raise
    drop_set_aside(venv)


def is_set_aside(venv: Path) -> bool:
    return (venv / _BEFORE / MARKER).exists()


def set_aside_in(venv: Path) -> Path:
    """Return the folder to which `set_aside` moves the earlier environment."""
    return venv / _BEFORE


def drop_set_aside(venv: Path) -> None:
    """Delete the environment that `set_aside` moved.

    Its marker is deleted first, so that a partial environment is never restored.
    """
    (venv / _BEFORE / MARKER).unlink(missing_ok=True)
    files.remove(venv / _BEFORE)


def _parts(venv: Path) -> list[Path]:
    """Return the paths that make up an environment. Other files in its folder are the user's."""
    return [path for path in venv.glob("*") if _PART.fullmatch(path.name)]


def follow_move(venv: Path) -> None:
    """Rewrite the scripts of a moved or copied environment to use its new path."""
    script = venv / "bin/activate"
    found = re.search(r"(?m)^VIRTUAL_ENV='(/.+)'$", script.read_text() if script.exists() else "")
    if not found or (old := Path(found[1])) == venv:
        return
    link = venv / WHEEL_LINK
    if link.is_symlink() and not link.exists():
        files.point(link, Path(os.path.normpath(old / link.readlink())))
    for file in sorted(venv.glob("bin/*"), key=lambda file: file == script):
        if file.is_file() and not file.is_symlink() and file.stat().st_size < files.MOST_TEXT:
            text = file.read_bytes()
            if bytes(old) in text and b"\0" not in text:
                with files.replacing(file) as draft:
                    draft.write_bytes(text.replace(bytes(old), bytes(venv)))
                    shutil.copymode(file, draft)


def require_free_for_link(link: Path) -> None:
    if link.exists() and not link.is_symlink():
        raise UsageError(
            f"{link} exists. With all, --venv names a link to make to the new environment.",
            "Name a path that is free, or leave out --venv.",
        )
