"""Read a wheel's metadata."""

import zipfile
import zlib
from collections.abc import Iterable
from email.message import Message
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocmbuild.errors import UsageError

# RuntimeError is zipfile's for a member that is encrypted, or packed in a way that it doesn't know.
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def open_wheel(wheel: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(wheel)
    except (OSError, zipfile.BadZipFile, NotImplementedError) as error:
        raise _unreadable(wheel, error) from None
    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    texts = (size for name, size in sizes.items() if name.endswith(("/METADATA", "/RECORD")))
    for amount, limit, what in (
        (
            sum(entry.file_size for entry in archive.infolist()),
            128 << 30,
            "unpacks to over 128 GiB",
        ),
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


def _unreadable(wheel: object, reason: object) -> UsageError:
    return UsageError(
        f"{wheel} can't be read as a wheel: {reason}.", "Check the path, or fetch it again."
    )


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
