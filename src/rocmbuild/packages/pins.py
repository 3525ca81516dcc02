"""Packages pinned to one file each, and their standard form, pylock.toml."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote, urlsplit

import tomli_w
from msgspec import Struct
from msgspec.structs import force_setattr
from packaging import tags
from packaging.utils import parse_wheel_filename

from rocmbuild import files, stored
from rocmbuild.credentials import storable
from rocmbuild.errors import FetchError, UsageError

if TYPE_CHECKING:  # A run with nothing to do needn't load this module.
    from packaging.pylock import Pylock


class Pin(Struct, frozen=True, omit_defaults=True):
    name: str
    version: str
    sha256: str
    url: str = ""
    """The address with no login and no query, since pins are stored and published."""
    path: Path | None = None
    """A file on this machine, which is used in preference to the address."""
    vendor: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "url", storable(self.url))

    @classmethod
    def of_wheel(cls, wheel: Path) -> Self:
        name, version, _, _ = parse_wheel_filename(wheel.name)
        return cls(name, str(version), files.sha256(wheel), path=wheel)

    @property
    def filename(self) -> str:
        return self.path.name if self.path else filename_of(self.url)

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")

    @property
    def identity(self) -> str:
        """The version and hash, for a stage's cache key. The file's origin doesn't change them."""
        return f"{self.version} ({self.sha256[:12]})"


def filename_of(url: str) -> str:
    return PurePosixPath(unquote(urlsplit(url).path)).name


def identities(pins: Iterable[Pin]) -> dict[str, str]:
    return {pin.name: pin.identity for pin in pins}


def best_wheel(filenames: Iterable[str], python: str) -> str | None:
    """Return the wheel that suits this machine best under CPython `python`, such as 3.12."""
    version = tuple(map(int, python.split(".")[:2]))
    abi = "cp{}{}".format(*version)
    suited = [*tags.cpython_tags(version, [abi]), *tags.compatible_tags(version, abi)]
    by_tag = {tag: name for name in sorted(filenames) for tag in parse_wheel_filename(name)[3]}
    return next((by_tag[tag] for tag in suited if tag in by_tag), None)


def to_pylock(pins: Iterable[Pin], python: str, tool: Mapping[str, object] | None = None) -> str:
    packages = []
    for pin in sorted(pins, key=lambda pin: pin.name):
        place = {"path": str(pin.path)} if pin.path else {"url": pin.url}
        file = {"name": pin.filename, **place, "hashes": {"sha256": pin.sha256}}
        entry = {"wheels": [file]} if pin.is_wheel else {"sdist": file}
        packages.append({"name": pin.name, "version": pin.version, **entry})
    document = {
        "lock-version": "1.0",
        "created-by": "rocmbuild",
        "requires-python": f"=={python}.*",
        "packages": packages,
    }
    return tomli_w.dumps(document | ({"tool": {"rocmbuild": tool}} if tool else {}))


def read_pylock(file: Path) -> "Pylock":
    from packaging.pylock import Pylock, PylockValidationError

    try:
        return Pylock.from_dict(stored.parse(tomllib.loads, files.read_text(file, "lock")))
    except (ValueError, PylockValidationError) as error:
        raise UsageError(
            f"{file} is not a pylock.toml: {error}.", "Use the one in a wheelhouse, unchanged."
        ) from None


def from_pylock(file: Path, python: str, ignore: Iterable[str] = ()) -> list[Pin]:
    """Return a pin for each package in `file`. A hash that the index didn't give is left empty."""
    pins = []
    for package in read_pylock(file).packages:
        if package.name in ignore:
            continue
        wheels = {wheel.filename: wheel for wheel in package.wheels or ()}
        chosen = wheels.get(best_wheel(wheels, python) or "") or package.sdist or package.archive
        if chosen is None:
            raise FetchError(
                f"{package.name} has no file that can be pinned for Python {python} here.",
                "Name a released version or a wheel; a git address or a folder has no hash.",
            )
        pins.append(
            Pin(
                package.name,
                str(package.version),
                chosen.hashes.get("sha256", ""),
                url=chosen.url or "",
                path=file.parent / chosen.path if chosen.path else None,
            )
        )
    return pins
