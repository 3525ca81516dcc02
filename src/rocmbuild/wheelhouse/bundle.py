"""Wheels of rocmbuild itself and of all that it needs, for a bundle."""

import functools
import re
from importlib import metadata
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rocmbuild import files, owned
from rocmbuild.packages import pins
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.resolver import hashed
from rocmbuild.packages.uv import Python
from rocmbuild.shipped import shipped
from rocmbuild.sources import trees
from rocmbuild.wheels import write

# What an installer adds to a package, and a wheel doesn't have.
_INSTALLERS = re.compile(r".*\.pyc|.*-info/(INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)")


def identity() -> str:
    contents = trees.hashes(Path("/"), map(str, _own_files().values()))
    return files.digest([metadata.version("rocmbuild"), list(contents.values())])


def wheels(fetcher: Fetcher, python: Python, cache: Path) -> list[Path]:
    """Return wheels for `python` of rocmbuild and its dependencies, at the running versions.

    They are packed from the installed files. Only what was compiled for another Python is fetched.
    """
    own = metadata.distribution("rocmbuild")
    info = {name: path for name, path in _members(own).items() if "-info/" in name}
    folder = owned.in_cache(cache, f"built/rocmbuild-{identity()}")
    found = [_packed(own, info | _own_files(), folder)]
    to_fetch = []
    for name, one in sorted(_needed_by(own, python.version).items()):
        if one and one.files and pins.best_wheel([_filename(one)], python.version):
            folder = owned.in_cache(cache, f"built/{files.digest(one.read_text('RECORD'))}")
            found.append(_packed(one, _members(one), folder))
        else:
            to_fetch.append(f"{name}=={one.version}" if one else name)
    if to_fetch:
        lock = fetcher.uv.resolve(python, to_fetch, ["--no-deps"])
        fetched = pins.from_pylock(lock, python.version)
        found += [fetcher.wheel(hashed(pin, fetcher), python) for pin in fetched]
    return found


@functools.cache
def _own_files() -> dict[str, Path]:
    """Return the package's files by their names in a wheel. An editable install splits them up."""
    package = Path(__file__).parent.parent
    folders = {"": package, "build/": shipped("build"), "patches/": shipped("patches")}
    found: dict[str, Path] = {}
    for name, folder in folders.items():
        found |= write.members_of(folder, f"rocmbuild/{name}")
    return found


def _needed_by(top: Distribution, python: str) -> dict[str, Distribution | None]:
    """Return each package that `top` needs under that Python, or None if it isn't installed."""
    found: dict[str, Distribution | None] = {}
    target = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    waiting = [top]
    while waiting:
        for need in map(Requirement, waiting.pop().requires or ()):
            name = canonicalize_name(need.name)
            if name not in found and (not need.marker or need.marker.evaluate(target)):
                found[name] = next(iter(metadata.distributions(name=name)), None)
                waiting += filter(None, [found[name]])
    return found


def _members(one: Distribution) -> dict[str, Path]:
    """Return an installed package's files, except the scripts that an installer generates."""
    members, scripts = {}, {entry.name for entry in one.entry_points}
    for file in one.files or ():
        path = Path(str(file.locate()))
        if file.parts[0] != ".." and not _INSTALLERS.fullmatch(str(file)):
            members[str(file)] = path
        elif file.parent.name == "bin" and file.name not in scripts:
            members[f"{_stem(one)}.data/scripts/{file.name}"] = path
    return members


def _stem(one: Distribution) -> str:
    return f"{canonicalize_name(one.name).replace('-', '_')}-{one.version}"


def _filename(one: Distribution) -> str:
    return f"{_stem(one)}-{write.tag_of(one.read_text('WHEEL') or 'Tag: none-none-none')}.whl"


def _packed(one: Distribution, members: dict[str, Path], folder: Path) -> Path:
    wheel = folder / _filename(one)
    return wheel if wheel.exists() else write.pack(wheel, members)
