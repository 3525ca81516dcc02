"""Find the packages of an environment whose files differ from their wheel's RECORD.

Hashing an environment takes seconds. So each environment keeps a fingerprint of the sizes and times
of each package that was found whole, and only a package with an unknown fingerprint is read. uv
links the same files into every environment, so one environment's fingerprints serve the next.
"""

import contextlib
import csv
import functools
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct
from packaging.utils import canonicalize_name

from rocmbuild import files, stored
from rocmbuild.errors import UsageError
from rocmbuild.wheels.write import record_hash

FILE = "rocmbuild-files.json"


class _Checked(Struct, frozen=True):
    fingerprints: frozenset[str] = frozenset()


@dataclass
class Damage:
    incomplete: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    """Packages with edited files. uv links files from its cache, so the cache is damaged too."""

    @property
    def names(self) -> list[str]:
        return sorted(self.incomplete | self.changed)


@dataclass(frozen=True)
class _Part:
    """Some of a package's files. RECORD's rows have each one's path, hash and size."""

    package: str
    site: Path
    rows: list[list[str]]

    def fingerprint(self) -> str:
        """Raise FileNotFoundError if a file is missing."""
        site = os.open(self.site, os.O_PATH)
        try:
            found = map(functools.partial(os.stat, dir_fd=site), (row[0] for row in self.rows))
            # ctime shows an edit that kept the size and mtime, but it also moves with each link.
            stamps = [(s.st_size, s.st_mtime_ns, s.st_nlink == 1 and s.st_ctime_ns) for s in found]
        finally:
            os.close(site)
        return hashlib.sha256(files.to_json([self.rows, stamps])).hexdigest()[:16]

    def present(self) -> "_Part":
        rows = [row for row in self.rows if (self.site / row[0]).is_file()]
        return _Part(self.package, self.site, rows)

    def differing(self) -> set[tuple[str, str]]:
        """Return the path and the actual hash of each file that doesn't have its row's hash."""
        found = set()
        for path, listed, _ in self.rows:
            if listed.startswith("sha256="):
                now = record_hash(bytes.fromhex(files.sha256(self.site / path)))
                found |= {(path, now)} if now != listed.rstrip("=") else set()
        return found


def damage_of(
    venv: Path, packages: Collection[tuple[str, str]] | None = None, known: Iterable[Path] = ()
) -> Damage:
    """Return what is damaged of `packages`, by name and version, or else of all that are installed.

    The fingerprints of the environments `known` count too.
    """
    records = _records(venv)
    damage = Damage({name for name, _ in set(packages or ()) - records.keys()})
    wanted = {key: file for key, file in records.items() if packages is None or key in packages}
    before = _checked(venv)
    whole = before.union(*map(_checked, known))
    parts = dict(_fingerprinted(wanted, damage))
    unknown = {key: part for key, part in parts.items() if key not in whole}
    if unknown:
        from concurrent.futures import ThreadPoolExecutor  # Imported late: most runs hash nothing.

        # Two packages may ship the same path, and then either one's contents are right.
        shipped = {(row[0], row[1]) for part in parts.values() for row in part.rows}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for key, wrong in zip(
                unknown, pool.map(_Part.differing, unknown.values()), strict=True
            ):
                if wrong - shipped:
                    damage.changed.add(parts.pop(key).package)
    if not parts.keys() <= before:
        with contextlib.suppress(OSError):  # The environment may be another user's.
            stored.write(venv / FILE, _Checked(before.union(parts)))
    return damage


def trust(venv: Path, names: Collection[str]) -> None:
    """Record packages as whole, since they were just unpacked from wheels with the right hashes."""
    records = {key: file for key, file in _records(venv).items() if key[0] in names}
    found = (fingerprint for fingerprint, _ in _fingerprinted(records, Damage()))
    stored.write(venv / FILE, _Checked(_checked(venv).union(found)))


def _checked(venv: Path) -> frozenset[str]:
    return (stored.recall(venv / FILE, _Checked) or _Checked()).fingerprints


def _records(venv: Path) -> dict[tuple[str, str], Path]:
    """Return each RECORD file by its package's name and version."""
    records = venv.glob("lib/*/site-packages/*.dist-info/RECORD")
    split = ((record.parent.stem.partition("-"), record) for record in records)
    return {(canonicalize_name(name), version): record for (name, _, version), record in split}


def _fingerprinted(
    records: dict[tuple[str, str], Path], damage: Damage
) -> Iterator[tuple[str, _Part]]:
    """Yield the packages' parts with their fingerprints, and add missing files to `damage`."""
    for (package, _), record in records.items():
        try:
            listed = list(csv.reader(files.read_text(record, "file", files.MOST_DATA).split("\n")))
        except (UsageError, csv.Error):
            listed = []
        site, info = record.parent.parent, f"{record.parent.name}/"
        rows = [row for row in listed if len(row) == 3 and row[1] and row[0][-4:] != ".pyc"]
        linked = [row for row in rows if not row[0].startswith((info, "../"))]
        # uv writes some of these anew for each environment.
        others = [row for row in rows if row[0].startswith((info, "../"))]
        # A script names the environment's folder, and is rewritten when that is moved.
        scripts = [row for row in others if "/../bin/" in row[0]]
        if not (rows and all((site / row[0]).exists() for row in scripts)):
            damage.incomplete.add(package)
        for chosen in (linked, [row for row in others if row not in scripts]):
            part = _Part(package, site, chosen)
            try:
                yield part.fingerprint(), part
            except (FileNotFoundError, NotADirectoryError):
                damage.incomplete.add(package)
                part = part.present()
                yield part.fingerprint(), part
