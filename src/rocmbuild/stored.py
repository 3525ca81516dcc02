"""The one reader of stored JSON and TOML, with limits on size and nesting.

A stored file has a format number, and a file without one has format 1. A later format than this
rocmbuild knows is always an error, so that the file is never taken for damaged and replaced. An
earlier format is read by the type's defaults, and by its `migration` from migrations.py.
"""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rocmbuild import files
from rocmbuild.errors import UsageError

T = TypeVar("T")

MOST_DEPTH = 100
_RESTORE = "Restore it from a copy."


class Unreadable(UsageError):
    """A stored file is missing or damaged. `reason` says how."""

    def __init__(self, file: Path, reason: object, fix: str) -> None:
        super().__init__(f"{file} is damaged: {reason}.", fix)
        self.reason = str(reason)


def read(file: Path, kind: type[T], format: int | None = 1, *, fix: str = _RESTORE) -> T:
    """Return a JSON file as `kind`, or raise Unreadable.

    `format` is None for a file that another program writes, or that is part of another record.
    """
    try:
        text = files.read_text(file, "file", files.MOST_DATA)
    except UsageError as error:
        unreadable = Unreadable(file, error.message.rstrip("."), error.fix)
        unreadable.message = error.message
        raise unreadable from None
    return decode(text, kind, file, format, fix=fix)


def recall(file: Path, kind: type[T], format: int | None = 1) -> T | None:
    """Return a JSON file that can be made again as `kind`, or None if it is missing or damaged."""
    try:
        return read(file, kind, format)
    except Unreadable:
        return None


def write(file: Path, value: object, format: int = 1) -> None:
    """Write a record whose type has no field for the format number."""
    files.write_json(file, msgspec.json.decode(files.to_json(value)) | {"format": format})


def decode(
    text: str | bytes, kind: type[T], file: Path, format: int | None = 1, *, fix: str = _RESTORE
) -> T:
    """Return the JSON `text`, which came from `file`, as `read` does."""
    try:
        table = parse(msgspec.json.decode, text)
    except ValueError as error:
        raise Unreadable(file, error, fix) from None
    return convert(table, kind, file, format, fix=fix)


def convert(
    table: object, kind: type[T], file: Path, format: int | None = 1, *, fix: str = _RESTORE
) -> T:
    """Return a parsed `table`, which came from `file`, as `read` does."""
    if format and isinstance(table, dict):
        found = table.get("format", 1)
        if not isinstance(found, int) or found < 1:
            raise Unreadable(file, f"{found!r} is no format number", fix)
        if found > format:
            raise UsageError(f"{file} has format {found}, not {format}.", "Upgrade rocmbuild.")
        if "format" not in getattr(kind, "__struct_fields__", ()):
            table = {key: value for key, value in table.items() if key != "format"}
    try:
        value = msgspec.convert(table, kind, str_keys=True, dec_hook=files.decode_path)
        if migration := getattr(kind, "migration", None):
            return msgspec.convert(
                migration(table), kind, str_keys=True, dec_hook=files.decode_path
            )
    except msgspec.ValidationError as error:
        raise Unreadable(file, error, fix) from None
    return value


def read_toml(file: Path, what: str) -> dict[str, Any]:
    try:
        table: dict[str, Any] = parse(tomllib.loads, files.read_text(file, what))
    except ValueError as error:
        raise UsageError(
            f"The {what} {file} is not valid TOML: {error}.", "Correct that line."
        ) from None
    return table


def parse(loads: Callable[[Any], object], text: str | bytes) -> Any:
    """Return `loads(text)`. Raise ValueError if the text is invalid or nested too deeply."""
    too_deep = ValueError(f"it is nested more than {MOST_DEPTH} levels deep")
    try:
        value = loads(text)
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:  # Not a ValueError in every version of msgspec.
        raise ValueError(error) from None
    # What a parser just manages would still overflow the stack of the code that prints it.
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nested = [one for one in level if isinstance(one, (dict, list))]
        if not nested:
            return value
        level = [x for one in nested for x in (one.values() if isinstance(one, dict) else one)]
    raise too_deep
