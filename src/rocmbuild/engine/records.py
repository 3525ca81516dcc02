"""Store each stage's inputs and outcome as readable JSON."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rocmbuild import files, stored
from rocmbuild.engine.stage import How, Outcome, R
from rocmbuild.file_stamps import Snapshot

FORMAT = 1
_DIGEST = re.compile("[0-9a-f]{10,}")


class StageRecord(Struct, frozen=True):
    format: int
    inputs: dict[str, object]
    outcome: dict[str, object]
    stamps: dict[str, str]
    seconds: float
    watched: dict[str, str] = {}

    def outcome_as(self, kind: type[R]) -> R | None:
        try:
            return msgspec.convert(self.outcome, kind, dec_hook=files.decode_path)
        except msgspec.ValidationError:
            return None

    def damage(self) -> str | None:
        return Snapshot(self.stamps).first_change() or Snapshot(self.watched).first_change()


def plain(value: object) -> Any:
    """Return `value` after a round trip through JSON."""
    return msgspec.json.decode(files.to_json(value))


def file_for(folder: Path, key: object) -> Path:
    return folder / f"{files.digest(key)}.json"


def save(file: Path, key: object, outcome: Outcome, seconds: float, watched: Snapshot) -> None:
    made, read = dict(Snapshot.of(outcome.files).stamps), dict(watched.stamps)
    record = StageRecord(FORMAT, plain(key), plain(outcome), made, round(seconds, 2), read)
    files.write_json(file, record)
    mark_latest(file)


def mark_latest(file: Path) -> None:
    if (link := file.with_name("latest")).resolve() != file.resolve():
        files.point(link, file)


def latest(folder: Path) -> StageRecord | None:
    return read(folder / "latest")


def every(folder: Path) -> list[StageRecord]:
    return [record for file in folder.glob("*.json") if (record := read(file))]


def read(file: Path) -> StageRecord | None:
    """Return the record in `file`, or None if it is missing or damaged. Its stage then reruns."""
    return stored.recall(file, StageRecord, FORMAT)


class InputChange(Struct, frozen=True):
    """One field in which two sets of inputs differ."""

    field: tuple[str, ...]
    how: How
    text: str


def changes(old: Any, new: Any, field: tuple[str, ...] = ()) -> Iterator[InputChange]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            if key in old and key in new:
                yield from changes(old[key], new[key], (*field, key))
            else:
                how: How = "added" if key in new else "removed"
                yield InputChange((*field, key), how, f"{'.'.join((*field, key))} was {how}")
    elif old != new:
        before, after = (_shown(value) for value in (old, new))
        short = len(before) + len(after) < 100 and not _DIGEST.fullmatch(before or after)
        values = f" ({before or 'none'} -> {after or 'none'})" if short else ""
        yield InputChange(field, "changed", f"{'.'.join(field)} changed{values}")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)
