"""The stored results of an environment's checks.

They are in the build's record. If the environment has no record or is read-only, they are in the
user's state folder, and count only until the environment's packages change.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import platformdirs
from msgspec import Struct
from msgspec.structs import replace

from rocmbuild import files, stored
from rocmbuild.builds import environment
from rocmbuild.checks import Check
from rocmbuild.wheelhouse import history

FORMAT = 1


class _InRecord(Struct, frozen=True):
    """The part of a build's record that the checks need."""

    vllm: str
    settings: dict[str, object] = {}
    checks: tuple[Check, ...] = ()

    def migrated(self) -> Self:
        without_fixes = environment.is_without_fixes(self.vllm, self.settings)
        return replace(self, checks=history.migrated(self.checks, without_fixes=without_fixes))


class _Outside(Struct, frozen=True):
    format: int
    venv: str
    packages: str
    checks: tuple[Check, ...]


def checks_of(venv: Path) -> tuple[Check, ...]:
    if outside := read_outside(venv):
        return outside
    record = stored.recall(venv / environment.RECORD, _InRecord, FORMAT)
    return record.checks if record else ()


def read_outside(venv: Path) -> tuple[Check, ...]:
    outside = stored.recall(_file(venv), _Outside, FORMAT)
    return outside.checks if outside and outside.packages == _packages(venv) else ()


def write_outside(venv: Path, checks: Sequence[Check]) -> None:
    files.write_json(_file(venv), _Outside(FORMAT, str(venv), _packages(venv), tuple(checks)))


def _file(venv: Path) -> Path:
    return platformdirs.user_state_path("rocmbuild") / f"checks/{files.digest(venv.resolve())}.json"


def _packages(venv: Path) -> str:
    listed = sorted(venv.glob("lib/*/site-packages/*.dist-info/RECORD"))
    watched = (*listed, venv / environment.RECORD)
    return files.digest(
        [(file.parent.name, files.stamp(file)) for file in watched if file.exists()]
    )
