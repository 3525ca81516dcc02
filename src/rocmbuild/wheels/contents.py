"""Check a wheel's or an installed package's RECORD and read its libraries, in one pass."""

import csv
import hashlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from elftools.common.exceptions import ELFError
from msgspec import Struct
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocmbuild import files
from rocmbuild.wheels import bundles, metadata
from rocmbuild.wheels.metadata import Modules
from rocmbuild.wheels.write import record_hash


class Library(Struct, frozen=True):
    path: str
    archs: tuple[str, ...] = ()
    kernels: int = 0
    """The number of kernels for the target that has the most."""
    kernels_by_arch: dict[str, int] = {}
    needed: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    glibc: str | None = None
    cuda: bool = False
    external_code: bool = False
    """Whether the library's GPU code is stored beside it, in AMD's .kpack files."""
    damage: str | None = None

    def runs_on(self, arch: str) -> bool:
        return any(bundles.covers(target, arch) for target in self.archs)


def read_library(path: str, file: IO[bytes]) -> Library:
    try:
        return _read(path, file)
    except (ELFError, ValueError, OverflowError, OSError) as error:
        return Library(path, damage=f"it is not a whole ELF file ({error})")
    except bundles.DamagedBundle as error:
        return Library(path, damage=f"its GPU code is damaged: {error}")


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
        own = f"{metadata.info_folder(archive)}/{metadata.LIST_IN_WHEEL}"
        required = (
            metadata.listed_modules(metadata.read_member(archive, own)) if own in names else None
        )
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
    return Contents(name, version, found, tuple(faults), modules=metadata.installed_modules(info))


def _read(path: str, file: IO[bytes]) -> Library:
    # Here, since a run with nothing to do reads no library.
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile
    from elftools.elf.gnuversions import GNUVerNeedSection

    needed: list[str] = []
    runpath: list[str] = []
    versions: list[str] = []
    kernels: Counter[str] = Counter()
    sections = list(ELFFile(file).iter_sections())
    names = {section.name for section in sections}
    external = ".rocm_kpack_ref" in names
    for section in sections:
        if isinstance(section, DynamicSection):
            for tag in section.iter_tags():
                needed += [tag.needed] if hasattr(tag, "needed") else []
                runpath += (getattr(tag, "runpath", "") or getattr(tag, "rpath", "")).split(":")
        elif isinstance(section, GNUVerNeedSection):
            versions += [aux.name for _, wanted in section.iter_versions() for aux in wanted]
        elif section.name == ".hip_fatbin" and not external:
            kernels = bundles.count_kernels(file, section["sh_offset"], section["sh_size"])
    glibcs = [name.removeprefix("GLIBC_") for name in versions if name.startswith("GLIBC_2.")]
    return Library(
        path,
        archs=tuple(sorted(kernels)),
        kernels=max(kernels.values(), default=0),
        kernels_by_arch=dict(kernels),
        needed=tuple(needed),
        runpath=tuple(filter(None, runpath)),
        glibc=max(glibcs, key=Version, default=None),
        cuda=".nv_fatbin" in names,
        external_code=external,
    )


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
                if block.startswith(b"\x7fELF") or name.endswith(".so"):
                    # A zip member can't seek cheaply, so a library goes through a file on disk.
                    with tempfile.TemporaryFile() as copy:
                        while block:
                            digest.update(block)
                            copy.write(block)
                            block = member.read(1 << 20)
                        found.append(read_library(name, copy))
                while block:
                    digest.update(block)
                    block = member.read(1 << 20)
        except metadata.UNREADABLE as error:
            faults.append(f"{name} can't be read ({error})")
            continue
        if expected and record_hash(digest.digest()).partition("=")[2] != expected.rstrip("="):
            faults.append(f"{name} differs from RECORD")
    return tuple(found), faults
