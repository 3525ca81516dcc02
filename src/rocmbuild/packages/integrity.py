"""Find the packages of an environment whose files differ from their wheel's RECORD.

Hashing an environment takes seconds. So each environment keeps a fingerprint of the sizes and times
of each package that was found whole, and only a package with an unknown fingerprint is read. uv
links the same files into every environment, so one environment's fingerprints serve the next.

Even the fingerprints take as long as all the rest of a run with nothing to do, so `check_ahead` has
other cores take them while rocmbuild is still starting.
"""

import contextlib
import csv
import hashlib
import os
import signal
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from msgspec import Struct
from packaging.utils import canonicalize_name

from rocmbuild import files, stored
from rocmbuild.errors import UsageError

FILE = "rocmbuild-files.json"
_MOST_CHILDREN = 4
_FRESH_SECONDS = 5
_ahead: dict[str, tuple[float, TextIO]] = {}
"""By an environment's real path, when `check_ahead` began and the pipe with its findings."""


class _Checked(Struct, frozen=True):
    fingerprints: frozenset[str] = frozenset()


class Damage(Struct):
    incomplete: set[str] = set()
    changed: set[str] = set()
    """Packages with edited files. uv links files from its cache, so the cache is damaged too."""

    @property
    def names(self) -> list[str]:
        return sorted(self.incomplete | self.changed)


class _Part(Struct, frozen=True):
    """Some of a package's files. RECORD's rows have each one's path, hash and size."""

    package: str
    site: Path
    rows: list[list[str]]

    def fingerprint(self) -> str:
        """Raise FileNotFoundError if a file is missing."""
        site = os.open(self.site, os.O_PATH)
        try:
            # ctime shows an edit that kept the size and mtime, but it also moves with each link.
            stamps = [
                (s.st_size, s.st_mtime_ns, s.st_nlink == 1 and s.st_ctime_ns)
                for row in self.rows
                for s in [os.stat(row[0], dir_fd=site)]
            ]
        finally:
            os.close(site)
        return hashlib.sha256(files.to_json([self.rows, stamps])).hexdigest()[:16]

    def present(self) -> "_Part":
        rows = [row for row in self.rows if (self.site / row[0]).is_file()]
        return _Part(self.package, self.site, rows)

    def differing(self) -> set[tuple[str, str]]:
        """Return the path and the actual hash of each file that doesn't have its row's hash."""
        from rocmbuild.wheels.write import record_hash  # Late, to start `check_ahead` soon.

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
    if wanted.keys() <= _found_whole(venv):
        return damage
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


@contextlib.contextmanager
def check_ahead(venv: Path) -> Iterator[None]:
    """Have child processes look at `venv`, for the body's first `damage_of` that environment.

    They only report the packages with known fingerprints. If one is left, or if `damage_of` comes
    late, it does all its work as usual. Call this before any thread is started.
    """
    real, children = os.path.realpath(venv), []
    count = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN) if Path(real).is_dir() else 0
    reader, writer = os.pipe()
    with os.fdopen(reader, encoding="utf-8") as findings:
        _ahead[real] = time.monotonic(), findings
        try:
            # If no process can be started, `damage_of` does the work itself.
            with os.fdopen(writer, "wb"), contextlib.suppress(OSError):
                for number in range(count):
                    if not (pid := os.fork()):
                        try:
                            findings.close()
                            _report_whole(Path(real), slice(number, None, count), writer)
                        finally:
                            os._exit(0)
                    children.append(pid)
            yield
        finally:
            _ahead.pop(real, None)
            for pid in children:
                with contextlib.suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
                    if os.waitpid(pid, os.WNOHANG) == (0, 0):
                        os.kill(pid, signal.SIGKILL)
                        os.waitpid(pid, 0)


def trust(venv: Path, names: Collection[str]) -> None:
    """Record packages as whole, since they were just unpacked from wheels with the right hashes."""
    records = {key: file for key, file in _records(venv).items() if key[0] in names}
    found = (fingerprint for fingerprint, _ in _fingerprinted(records, Damage()))
    stored.write(venv / FILE, _Checked(_checked(venv).union(found)))


def _report_whole(venv: Path, share: slice, pipe: int) -> None:
    # In the order of their sizes, the packages are shared out evenly.
    records = sorted(_records(venv).items(), key=lambda item: (item[1].stat().st_size, item[0]))
    known = _checked(venv)
    for (name, version), record in records[share]:
        damage = Damage()
        parts = dict(_fingerprinted({(name, version): record}, damage))
        if parts.keys() <= known and not damage.names:
            os.write(pipe, f"{name} {version}\n".encode())  # So short a write is never split.


def _found_whole(venv: Path) -> set[tuple[str, ...]]:
    """Return the name and version of each package that `check_ahead` has just found whole."""
    started, findings = _ahead.pop(os.path.realpath(venv), (0, None))
    is_fresh = time.monotonic() - started < _FRESH_SECONDS
    return {tuple(line.split()) for line in findings} if findings and is_fresh else set()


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
        site, anew = record.parent.parent, (f"{record.parent.name}/", "../")
        linked: list[list[str]] = []
        others: list[list[str]] = []  # uv writes some of these anew for each environment.
        for row in listed:
            if len(row) == 3 and row[1] and row[0][-4:] != ".pyc":
                (others if row[0].startswith(anew) else linked).append(row)
        # A script names the environment's folder, and is rewritten when that is moved.
        scripts = [row for row in others if "/../bin/" in row[0]]
        if not ((linked or others) and all((site / row[0]).exists() for row in scripts)):
            damage.incomplete.add(package)
        for chosen in (linked, [row for row in others if row not in scripts]):
            part = _Part(package, site, chosen)
            try:
                yield part.fingerprint(), part
            except (FileNotFoundError, NotADirectoryError):
                damage.incomplete.add(package)
                part = part.present()
                yield part.fingerprint(), part
