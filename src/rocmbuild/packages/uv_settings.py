"""The user's settings for uv: the servers and logins in them, and the part that uv gets."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import platformdirs

from rocmbuild import network, stored
from rocmbuild.errors import UsageError
from rocmbuild.process import inherited

_VARIABLES = ("UV_*INDEX", "UV_*INDEX_URL", "UV_FIND_LINKS", "UV_*_MIRROR")
_KEYS = re.compile(r"index|(extra-)?index-url|find-links|.*-mirror")
_PLACES = ("index", "index-url", "extra-index-url", "find-links", "cache-dir")
_OTHERS = re.compile(
    r"no-index|index-strategy|keyring-provider|allow-insecure-host|native-tls|system-certs"
    r"|\w+-proxy|offline|no-cache|link-mode|concurrent-\w+"
    r"|python-(preference|downloads.*|install-mirror)"
)


def uv_addresses(folder: Path) -> list[str]:
    """Return the URL of each index and mirror that uv is set to use when it runs in `folder`."""
    return [url for _, url in _named_addresses(folder)]


def refuse_logins_in_clear(folder: Path, links: Iterable[str]) -> None:
    """Raise an error if uv would send a login in clear, to an index or to one of the `links`."""
    for name, url in (*_named_addresses(folder), *(("", link) for link in links)):
        if not network.is_in_clear(url):
            continue
        from requests.utils import get_netrc_auth

        network.refuse_login_in_clear(url)
        stem = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
        sources = [*inherited(f"{stem}_USERNAME", f"{stem}_PASSWORD")]
        # uv takes a netrc login by the host alone, whatever the scheme.
        sources += [os.environ.get("NETRC", "~/.netrc")] * bool(get_netrc_auth(url))
        if sources:
            raise UsageError(
                f"uv would send the login in {sources[0]} to {url} unencrypted.",
                "Use https, or an ssh tunnel to a loopback address. If the server needs no login,"
                " remove that login, or set NETRC=/dev/null.",
            )


@contextlib.contextmanager
def limited_settings(folder: Path) -> Iterator[dict[str, str]]:
    """Yield the variables with which a uv that runs in `folder` learns only where packages are.

    Other settings, such as `resolution` or `override-dependencies`, would change the packages.
    """
    found = dict(first for level in _levels(folder) for first in islice(_read(level), 1))
    if all(_allowed(table) == table for table in found.values()):
        yield {}
        return
    import tomli_w

    merged: dict[str, Any] = {}
    for file, table in found.items():
        _merge(merged, _allowed(table), file.parent)
    # The file is in memory, because an index's address may hold a login.
    with os.fdopen(os.memfd_create("uv.toml"), "wb", buffering=0) as stream:
        stream.write(tomli_w.dumps(merged).encode())
        yield {"UV_CONFIG_FILE": f"{Path('/proc/self').resolve()}/fd/{stream.fileno()}"}


def _named_addresses(folder: Path) -> Iterator[tuple[str, str]]:
    for text in inherited(*_VARIABLES).values():
        yield from re.findall(r"(?:([\w.-]+)=)?(\w+://[^\s,]+)", text)
    tables = [table for level in _levels(folder) for _, table in _read(level)]
    for table in (*tables, *(one["pip"] for one in tables if isinstance(one.get("pip"), dict))):
        for key, value in table.items():
            for one in (value if isinstance(value, list) else [value]) * bool(_KEYS.fullmatch(key)):
                entry = one if isinstance(one, dict) else {"url": one}
                yield str(entry.get("name", "")), str(entry.get("url", ""))


def _levels(folder: Path) -> list[list[Path]]:
    """Return the places of a project's, the user's and the system's file. uv reads one of each."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [[folder / named]]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return []
    system = (*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc")
    return [
        [top / name for top in (folder, *folder.parents) for name in ("uv.toml", "pyproject.toml")],
        [platformdirs.user_config_path("uv") / "uv.toml"],
        [Path(top, "uv/uv.toml") for top in system],
    ]


def _read(paths: list[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each file that has settings for uv, with those. uv itself reports a damaged file."""
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(UsageError, KeyError, TypeError, ValueError):
            table = stored.read_toml(path, "settings file")
            yield path, dict(table["tool"]["uv"] if path.stem == "pyproject" else table)


def _allowed(table: dict[str, Any]) -> dict[str, Any]:
    kept = {key: one for key, one in table.items() if key in _PLACES or _OTHERS.fullmatch(key)}
    return kept | ({"pip": _allowed(table["pip"])} if isinstance(table.get("pip"), dict) else {})


def _merge(merged: dict[str, Any], table: dict[str, Any], folder: Path) -> None:
    """Add what `merged` lacks, as uv does. Relative paths start from `folder`."""

    def anchored(place: Any) -> Any:
        if isinstance(place, dict):
            return place | {"url": anchored(place.get("url", ""))}
        if isinstance(place, list):
            return [anchored(one) for one in place]
        return place if "://" in str(place) else str(folder / str(place))

    for key, given in table.items():
        value = anchored(given) if key in _PLACES else given
        if key == "pip":
            _merge(merged.setdefault(key, {}), value, folder)
        elif isinstance(value, list):
            merged[key] = [*merged.get(key, []), *value]
        else:
            merged.setdefault(key, value)
