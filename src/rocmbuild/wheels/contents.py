"""Check a wheel's or an installed package's RECORD and read its libraries, in one pass."""

import csv
import hashlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from msgspec import Struct
from packaging.utils import canonicalize_name

from rocmbuild import files
from rocmbuild.wheels import libraries, metadata, modules
from rocmbuild.wheels.libraries import Library
from rocmbuild.wheels.modules import Modules
from rocmbuild.wheels.write import record_hash


class Contents(Struct, frozen=True):
    name: str
    version: str
    libraries: tuple[Library, ...]
    faults: tuple[str, ...]
    """Each way in which the files differ from RECORD."""
    unhashed: int = 0
    """How many files RECORD lists without a hash."""
    modules: Modules | None = None
    """The modules that the wheel itself lists."""


def of_wheel(wheel: Path) -> Contents:
    about = metadata.read(wheel)
    with metadata.open_wheel(wheel) as archive:
        record = f"{metadata.info_folder(archive)}/RECORD"
        names = [name for name in archive.namelist() if not name.endswith("/")]
        listed = metadata.read_member(archive, record) if record in names else b""
        hashes = _hashes(listed.decode(errors="replace"))
        found, faults = _scan(names, hashes, archive.open)
        own = f"{metadata.info_folder(archive)}/{modules.LIST_IN_WHEEL}"
        required = modules.listed(metadata.read_member(archive, own)) if own in names else None
    unlisted = [name for name in names if name not in hashes and not name.startswith(record)]
    faults += [f"{name} is not in RECORD" for name in unlisted]
    unhashed = sum(not value and not name.startswith(record) for name, value in hashes.items())
    name = canonicalize_name(about["Name"])
    return Contents(name, about["Version"], found, tuple(faults), unhashed, required)


def of_installed(name: str, version: str, info: Path, package: Path) -> Contents:
    """Return the contents of an installed package, whose dist-info folder is `info`.

    `package` is the folder that Python imports, which an editable install keeps elsewhere.
    """
    record = info / "RECORD"
    listed = _hashes(files.read_text(record, "file", files.MOST_DATA) if record.exists() else "")
    # Installers list the .pyc files that they make without a hash, and those may come and go.
    hashes = {p: value for p, value in listed.items() if value and p.startswith(f"{package.name}/")}
    site = package.parent
    names = {path for path in hashes if (site / path).is_file()}
    names |= {str(path.relative_to(site)) for path in package.rglob("*.so")}
    found, faults = _scan(sorted(names), hashes, lambda path: (site / path).open("rb"))
    return Contents(name, version, found, tuple(faults), modules=modules.installed(info))


def _hashes(record: str) -> dict[str, str]:
    return {row[0]: row[1] for row in csv.reader(record.splitlines()) if len(row) > 1}


def _scan(
    names: Iterable[str], hashes: dict[str, str], open_member: Callable[[str], IO[bytes]]
) -> tuple[tuple[Library, ...], list[str]]:
    found = []
    present = list(names)
    faults = [f"{name} is missing" for name in sorted(hashes.keys() - set(present))]
    for name in present:
        algorithm, _, expected = hashes.get(name, "").partition("=")
        digest = hashlib.new(algorithm if algorithm in ("sha384", "sha512") else "sha256")
        try:
            with open_member(name) as member:
                block = member.read(1 << 20)
                if block.startswith(libraries.ELF_MAGIC) or name.endswith(".so"):
                    # A zip member can't seek cheaply, so a library goes through a file on disk.
                    with tempfile.TemporaryFile() as copy:
                        while block:
                            digest.update(block)
                            copy.write(block)
                            block = member.read(1 << 20)
                        found.append(libraries.read(name, copy))
                while block:
                    digest.update(block)
                    block = member.read(1 << 20)
        except metadata.UNREADABLE as error:
            faults.append(f"{name} can't be read ({error})")
            continue
        if expected and record_hash(digest.digest()).partition("=")[2] != expected.rstrip("="):
            faults.append(f"{name} differs from RECORD")
    return tuple(found), faults
