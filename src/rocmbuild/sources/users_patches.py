"""Read the patches that --patch names: files, and URLs whose text the work folder keeps."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urldefrag

from rocmbuild import files, network
from rocmbuild.credentials import redact, without_credentials
from rocmbuild.errors import PatchError, UsageError
from rocmbuild.packages.download import Downloads, WrongHash
from rocmbuild.packages.pins import filename_of
from rocmbuild.sources import patches
from rocmbuild.sources.patches import Patch

_HOW = "Run sha256sum on a copy of the patch that you trust."


def is_address(named: str) -> bool:
    return named.startswith(("http://", "https://"))


def read(named: Sequence[str], kept: Path) -> tuple[Patch, ...]:
    """Return the patches in order. A patch not yet fetched into `kept` has no text.

    Build records identify a patch by its name, so a duplicate name gets a number.
    """
    taken = {patch.name for patch in patches.built_in("*")} if named else set()
    found = []
    for place, one in enumerate(named, 1):
        file = _copy_of(one, kept) if is_address(one) else Path(one)
        name = (filename_of(_of_diff(one)) or "download") if is_address(one) else file.name
        while name in taken:
            name = f"{place}-{name}"
        taken.add(name)
        is_missing = is_address(one) and not file.exists()
        found.append(Patch(name, "" if is_missing else patches.read(file).text))
    return tuple(found)


def fetch(named: Sequence[str], kept: Path, downloads: Downloads, *, newest: bool) -> None:
    """Download each address that has no copy in `kept` yet, or with `newest` every one."""
    for address in filter(is_address, named):
        copy, shown = _copy_of(address, kept), redact(without_credentials(address))
        if copy.exists() and not newest:
            continue
        wanted = network.hash_in(address, _HOW)
        check = functools.partial(_check, shown, wanted)
        downloads.refresh(_of_diff(address), copy, files.MOST_TEXT, check, has_hash=bool(wanted))
        downloads.task.note(f"The patch {shown} has the hash {patches.read(copy).sha256}.")


def _check(shown: str, wanted: str, draft: Path) -> None:
    try:
        sha256 = patches.read(draft).sha256
    except (PatchError, UsageError):
        raise PatchError(
            f"{shown} is not a patch.", "Give the address of the raw diff, not of a web page."
        ) from None
    if wanted and wanted not in (sha256, files.sha256(draft)):
        raise WrongHash(f"{shown} has the hash {sha256}.", "Check the patch and the hash.")


def _copy_of(address: str, kept: Path) -> Path:
    return kept / f"{files.digest(without_credentials(address))}.patch"


def _of_diff(address: str) -> str:
    """Return the address to download. GitHub serves a pull request or a commit as a diff too."""
    plain = urldefrag(address).url
    page = re.fullmatch(r"(.+/(?:pull/\d+|commit/[0-9a-f]{7,40}))(?:/(?:files|changes)?)?", plain)
    return f"{page[1]}.diff" if page else plain
