"""The servers that the user's settings for uv name, and the logins that uv would send to them."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from rocmbuild import network, stored
from rocmbuild.errors import UsageError
from rocmbuild.process import inherited

_VARIABLES = ("UV_*INDEX", "UV_*INDEX_URL", "UV_FIND_LINKS", "UV_*_MIRROR")
_KEYS = re.compile(r"index|(extra-)?index-url|find-links|.*-mirror")


def addresses(folder: Path) -> list[str]:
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


def _named_addresses(folder: Path) -> Iterator[tuple[str, str]]:
    for text in inherited(*_VARIABLES).values():
        yield from re.findall(r"(?:([\w.-]+)=)?(\w+://[^\s,]+)", text)
    for table in _tables(folder):
        for key, value in table.items():
            for one in (value if isinstance(value, list) else [value]) * bool(_KEYS.fullmatch(key)):
                entry = one if isinstance(one, dict) else {"url": one}
                yield str(entry.get("name", "")), str(entry.get("url", ""))


def _tables(folder: Path) -> Iterator[dict[str, object]]:
    """Yield the tables of uv's settings files. uv itself reports a file that is damaged."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        paths = [folder / named]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return
    else:
        shared = (platformdirs.user_config_path("uv"), platformdirs.site_config_path("uv"))
        paths = [one / "uv.toml" for one in (folder, *folder.parents, *shared, Path("/etc/uv"))]
        paths += [one / "pyproject.toml" for one in folder.parents]
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(UsageError, AttributeError):
            table = stored.read_toml(path, "settings file")
            table = table.get("tool", {}).get("uv", {}) if path.stem == "pyproject" else table
            yield from (dict(one.items()) for one in (table, table.get("pip", {})))
