"""Look up vLLM's releases on the package index."""

import sys
import tarfile
from datetime import date
from pathlib import Path

import msgspec
from msgspec import Struct

from rocmbuild import files
from rocmbuild.errors import FetchError
from rocmbuild.packages import pins
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.uv import NETWORK_FIX, Python, Unresolvable
from rocmbuild.sources import requirements
from rocmbuild.stacks.catalogue import OLDEST, Release

# The answer is the same wherever rocmbuild runs, and whichever Python the build will use.
_ANY_BUILDER = ("--python-version", "3.14", "--python-platform", "x86_64-manylinux_2_39")


class Listing(Struct, frozen=True):
    """The package index's entry for a release."""

    version: str
    sdist_url: str
    sdist_sha256: str
    wheel_sha256: str | None
    uploaded: date | None


def newest_release(fetcher: Fetcher, versions: str = f">={OLDEST}") -> Listing | None:
    """Return the newest release that matches the specifier `versions`, if the index has one."""
    options = ["--no-deps", "--refresh-package", "vllm", *_ANY_BUILDER]
    try:
        lock = fetcher.uv.resolve(
            Python(Path(sys.executable), "3.14"), [f"vllm{versions}"], options
        )
    except FetchError as error:
        if isinstance(error, Unresolvable) and error.lacks_version:
            return None
        error.message = "Can't ask your package index for vLLM's releases."
        error.fix = NETWORK_FIX
        raise
    package = pins.read_pylock(lock).packages[0]
    if not (sdist := package.sdist):
        raise FetchError(
            f"Your package index has no source of vLLM {package.version}.",
            "Use a full mirror, or pass --vllm with a git address and the release's tag.",
        )
    wheels = [wheel.hashes.get("sha256") for wheel in package.wheels or ()]
    return Listing(
        version=str(package.version),
        sdist_url=sdist.url or (lock.parent / (sdist.path or "")).resolve().as_uri(),
        sdist_sha256=sdist.hashes.get("sha256", ""),
        wheel_sha256=wheels[-1] if wheels else None,
        uploaded=sdist.upload_time and sdist.upload_time.date(),
    )


def describe(fetcher: Fetcher, listing: Listing) -> Release:
    """Download the release's sdist, and return its catalogue row."""
    sdist = fetcher.downloads.fetch(listing.sdist_url, listing.sdist_sha256)
    try:
        with tarfile.open(sdist) as tar:
            members = {member.name.partition("/")[2]: member for member in tar if member.isfile()}

            def text_of(name: str) -> str:
                content = name in members and tar.extractfile(members[name])
                return content.read(files.MOST_TEXT).decode(errors="replace") if content else ""

            found = requirements.read_facts(text_of, listing.version, listing.uploaded)
    except (tarfile.TarError, EOFError) as error:
        raise FetchError(f"{sdist.name} can't be read: {error}.", "Check its source.") from None
    hashes = {"sdist-sha256": sdist.parent.name, "wheel-sha256": listing.wheel_sha256}
    return msgspec.convert(msgspec.to_builtins(found) | hashes, Release)
