"""A static simple index (PEP 503) over some files, with relative links."""

import html
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from packaging.utils import canonicalize_name

_TOP = "<!DOCTYPE html>\n<html><body>\n"
_YANKED = ' data-yanked="This file is not of the default build."'


def pages(
    hashes: Mapping[str, str], preferred: Collection[str] = (), withheld: Collection[str] = ()
) -> dict[str, str]:
    """Return the text of each page. All paths are relative to the folder that holds `simple/`.

    Where a project has a file in `preferred`, its other files are marked as yanked (PEP 592), and
    so are the files `withheld`. An installer takes those only when asked for their exact version.
    """
    projects: dict[str, dict[str, str]] = defaultdict(dict)
    for path in sorted(hashes, key=lambda path: path in preferred):
        name = PurePosixPath(path).name
        if name.endswith((".whl", ".tar.gz")):
            projects[canonicalize_name(name.split("-")[0])][name] = path

    def anchors(paths: Mapping[str, str]) -> Iterator[str]:
        has_preferred = any(path in preferred for path in paths.values())
        for name, path in sorted(paths.items()):
            is_yanked = path in withheld or (has_preferred and path not in preferred)
            yanked = _YANKED if is_yanked else ""
            yield _anchor(name, f"../../{quote(path)}#sha256={hashes[path]}", yanked)

    return {
        "simple/index.html": _page(_anchor(name, f"{quote(name)}/") for name in sorted(projects)),
        **{f"simple/{name}/index.html": _page(anchors(paths)) for name, paths in projects.items()},
    }


def is_page(file: Path) -> bool:
    return file.is_file() and file.read_bytes().startswith(f'{_TOP}<a href="'.encode())


def _anchor(text: str, target: str, more: str = "") -> str:
    return f'<a href="{html.escape(target)}"{more}>{html.escape(text)}</a><br>\n'


def _page(anchors: Iterable[str]) -> str:
    return f"{_TOP}{''.join(anchors)}</body></html>\n"
