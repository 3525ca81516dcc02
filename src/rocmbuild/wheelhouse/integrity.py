"""Find the packages of an environment whose files are missing or were changed."""

import csv
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from rocmbuild import files
from rocmbuild.packages.uv import Uv
from rocmbuild.wheelhouse import environment
from rocmbuild.wheels.write import record_hash


@dataclass
class Damage:
    incomplete: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    """Packages with edited files. uv links files from its cache, so the cache is damaged too."""

    @property
    def names(self) -> list[str]:
        return sorted(self.incomplete | self.changed)


def damage_of(venv: Path) -> Damage:
    """Return the packages that differ from their RECORD.

    Only files that are newer than the install are read.
    """
    marker = environment.marker_of(venv)
    if not (marker and (venv / "bin/python").exists() and (venv / "bin/activate").exists()):
        return Damage({"python"})
    wanted = {(name, identity.partition(" ")[0]) for name, identity in marker.packages.items()}
    there = {key: record for key, record in _records(venv).items() if key in wanted}
    found = _compare(there, (venv / environment.MARKER).stat().st_mtime_ns)
    found.incomplete.update(name for name, _ in wanted - there.keys())
    return found


def forget_edited(uv: Uv, venv: Path) -> None:
    """Drop from uv's cache each package that was edited in `venv`. This reads every file."""
    if edited := sorted(_compare(_records(venv), 0).changed):
        uv.run("cache", "clean", *edited)


def _records(venv: Path) -> dict[tuple[str, str], Path]:
    """Return each RECORD file by its package's name and version."""
    records = venv.glob("lib/*/site-packages/*.dist-info/RECORD")
    split = ((record.parent.stem.partition("-"), record) for record in records)
    return {(canonicalize_name(name), version): record for (name, _, version), record in split}


def _compare(records: dict[tuple[str, str], Path], installed: int) -> Damage:
    found = Damage()
    # Two packages may ship the same path, and then either one's contents are right.
    listed: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
    for (package, _), record in records.items():
        with record.open(newline="") as rows:
            for path, digest, size in (row for row in csv.reader(rows) if len(row) == 3):
                if digest and not path.endswith(".pyc"):
                    listed[f"{record.parent.parent}/{path}"].append((package, digest, size))
    for path, owners in listed.items():
        packages, digests, sizes = zip(*owners, strict=True)
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            found.incomplete.update(packages)
            continue
        # A script names the environment's folder, and is rewritten when that is moved.
        if "/../bin/" not in path and (
            (any(sizes) and str(status.st_size) not in sizes)
            or (status.st_mtime_ns > installed and _hash(path) not in digests)
        ):
            found.changed.update(packages)
    return found


def _hash(path: str) -> str:
    return record_hash(bytes.fromhex(files.sha256(Path(path))))
