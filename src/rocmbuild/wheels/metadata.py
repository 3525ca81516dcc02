"""Read what a wheel says of itself: its metadata, its version's label and its compiled modules."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Literal, Self, cast

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocmbuild import stored
from rocmbuild.errors import UsageError

# RuntimeError is zipfile's for a member that is encrypted, or packed in a way that it doesn't know.
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
Flavour = Literal["", "stock", "custom"]
_LOCAL = re.compile(r"\+rocm(\d+\.\d+)((?:\.gfx[0-9a-f]+)+)(?:\.(stock|custom))?\.b([0-9a-f]{10})$")
# A file in the dist-info folder of our vLLM wheels.
LIST_IN_WHEEL = "rocmbuild-modules.json"
# Every vLLM has these kernels, under the first name up to 0.23 and under the second since.
_FAMILIES = (
    ("_C", "_C_stable_libtorch"),
    ("_moe_C", "_moe_C_stable_libtorch"),
    ("_rocm_C", "_rocm_C"),
)


def open_wheel(wheel: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(wheel)
    except (OSError, zipfile.BadZipFile, NotImplementedError) as error:
        raise _unreadable(wheel, error) from None
    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    texts = (size for name, size in sizes.items() if name.endswith(("/METADATA", "/RECORD")))
    total = sum(entry.file_size for entry in archive.infolist())
    for amount, limit, what in (
        (total, 128 << 30, "unpacks to over 128 GiB"),
        (len(sizes), 500_000, "has over 500,000 files"),
        (max(texts, default=0), 64 << 20, "has a METADATA or RECORD of over 64 MiB"),
    ):
        if amount > limit:
            archive.close()
            raise _unreadable(wheel, f"it {what}")
    return archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        return archive.read(name)
    except UNREADABLE as error:
        raise _unreadable(archive.filename, error) from None


def info_folder(archive: zipfile.ZipFile) -> str:
    for name in archive.namelist():
        folder, _, rest = name.partition("/")
        if folder.endswith(".dist-info") and rest == "METADATA":
            return folder
    raise UsageError(f"{archive.filename} has no METADATA.", "Give a wheel, not another zip file.")


def read(wheel: Path) -> Message:
    with open_wheel(wheel) as archive:
        text = read_member(archive, f"{info_folder(archive)}/METADATA")
    about = BytesHeaderParser().parsebytes(text)
    try:
        canonicalize_name(about.get("Name", ""), validate=True)
        Version(about.get("Version", ""))
    except (ValueError, TypeError):
        raise _unreadable(wheel, "its METADATA has no valid name and version") from None
    return about


def extras(wheel: Path) -> set[str]:
    return {canonicalize_name(extra) for extra in read(wheel).get_all("Provides-Extra", [])}


def applies(requirement: Requirement, python: str, extras: Iterable[str] = ()) -> bool:
    here = {"python_version": python, "python_full_version": f"{python}.0"}
    marker = requirement.marker
    return not marker or any(marker.evaluate(here | {"extra": extra}) for extra in ("", *extras))


def requirements(wheel: Path, python: str, extras: Iterable[str] = ()) -> list[Requirement]:
    listed = map(Requirement, read(wheel).get_all("Requires-Dist", []))
    return [requirement for requirement in listed if applies(requirement, python, extras)]


def unpacked_size(wheel: Path) -> int:
    with open_wheel(wheel) as archive:
        return sum(entry.file_size for entry in archive.infolist())


class Label(Struct, frozen=True):
    rocm: str
    archs: tuple[str, ...]
    flavour: Flavour
    """Empty for a release with the built-in patches; custom for a git ref or a folder."""
    digest: str

    def __str__(self) -> str:
        parts = [f"rocm{self.rocm}", *self.archs, self.flavour, f"b{self.digest}"]
        return ".".join(filter(None, parts))

    @classmethod
    def of(cls, version: str) -> Self | None:
        """Return the label in `version`, or None for a wheel that rocmbuild didn't build."""
        if not (match := _LOCAL.search(version)):
            return None
        archs = tuple(match[2].split(".")[1:])
        return cls(match[1], archs, cast(Flavour, match[3] or ""), match[4])


class Modules(Struct, frozen=True):
    hip: tuple[str, ...]
    host: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    """Packages that the user left out, and that the environment may therefore lack."""
    format: int = 1


def is_without_fixes(vllm: str, settings: Mapping[str, object]) -> bool:
    """Return whether the user asked for this vLLM version without the built-in patches."""
    label = Label.of(vllm)
    return not label or label.flavour == "stock" or any(map(settings.get, ("stock", "editable")))


def listed_modules(text: bytes) -> Modules | None:
    """Return the modules that the text of a wheel's list names. RECORD's check finds damage."""
    try:
        return stored.decode(text, Modules, Path(LIST_IN_WHEEL))
    except stored.Unreadable:
        return None


def installed_modules(info: Path) -> Modules | None:
    """Return the modules that an installed wheel lists in its dist-info folder `info`."""
    return stored.recall(info / LIST_IN_WHEEL, Modules)


def of_any_version(present: Collection[str]) -> Modules:
    """Return what to require of a wheel of an unknown version, which has the modules `present`."""
    return Modules(
        tuple(old if old in present and new not in present else new for old, new in _FAMILIES)
    )


def _unreadable(wheel: object, reason: object) -> UsageError:
    return UsageError(
        f"{wheel} can't be read as a wheel: {reason}.", "Check the path, or fetch it again."
    )
