"""The kinds of vLLM source that come from the package index."""

import shutil
import sys
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import msgspec
from msgspec import Struct

from rocmbuild import files, stored
from rocmbuild.errors import FetchError, UsageError
from rocmbuild.packages import pins
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.uv import NETWORK_FIX, Python, Unresolvable
from rocmbuild.snapshots import Snapshot
from rocmbuild.sources import requirements, trees
from rocmbuild.sources.git import Git, PinnedRefs
from rocmbuild.sources.origins import Fetched, Fetching, Origin
from rocmbuild.stacks.catalogue import OLDEST, Catalogue, Facts, Release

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


@dataclass(frozen=True)
class ListedRelease(Origin):
    entry: Release

    @property
    def release(self) -> Release:
        return self.entry

    @property
    def facts(self) -> Facts:
        return self.entry

    @property
    def place(self) -> str:
        return self.entry.version

    @property
    def key(self) -> Mapping[str, object]:
        entry = self.entry
        return {"release": entry.version, "sdist": entry.sdist_sha256, "wheel": entry.wheel_sha256}

    @property
    def address(self) -> str:
        return self.entry.version

    def fetch(self, context: Fetching, tree: Path) -> Fetched:
        sha256 = self.entry.sdist_sha256
        folder = context.keep(f"sdist-{sha256[:10]}")
        pristine, stamp_file = folder / "vllm", folder / "stamps"
        is_whole = stamp_file.exists() and stamp_file.read_text() == Snapshot.below(pristine).digest
        if context.force or not is_whole:
            trees.unpack(context.published(self.entry, sha256, "sdist"), pristine)
            files.write(stamp_file, Snapshot.below(pristine).digest)
        # git apply replaces the files that it changes, so the links can share the others.
        shutil.copytree(pristine, tree, symlinks=True, copy_function=files.link_or_copy)
        return Fetched(self.entry.version, sha256, pristine=pristine)


@dataclass(frozen=True)
class UnlistedRelease(Origin):
    """A release that has to be looked up on the package index. Pinning makes it `Published`."""

    version: str | None
    """None for the newest release."""
    catalogue: Catalogue

    @property
    def facts(self) -> None:
        return None

    @property
    def moves(self) -> bool:
        return True

    @property
    def place(self) -> str:
        return self.version or "latest"

    @property
    def key(self) -> Mapping[str, object]:
        return {"release": self.place, "sdist": "not fetched yet"}

    @property
    def address(self) -> str:
        return self.place

    def as_pinned(self, pins: PinnedRefs) -> Origin:
        if not (found := stored.recall(self._file(pins), Release)):
            return self if self.version else ListedRelease(self.catalogue.newest)
        return ListedRelease(self.catalogue.matching(found.version) or found)

    def pin(self, client: Git, fetcher: Fetcher, *, newest: bool) -> Origin:
        """Look the release up on the index. `latest` is looked up each time, as it may change."""
        known = self.as_pinned(client.pins)
        if known.release and (self.version or client.offline):
            return known
        if client.offline:
            raise FetchError(
                f"vLLM {self.version} is not in the cache.", "Run once without --offline."
            )
        listing = newest_release(fetcher, f"=={self.version}" if self.version else f">={OLDEST}")
        if listing is None:
            raise UsageError(
                f"Your package index has no vLLM {self.version or f'{OLDEST} or later'}.",
                f"Use latest, or one of {', '.join(self.catalogue.releases)}.",
            )
        if known.release and known.release.version == listing.version:
            return known
        row = self.catalogue.matching(listing.version) or describe(fetcher, listing)
        for name in (self, replace(self, version=row.version)):  # A lock names it by its number.
            stored.write(name._file(client.pins), row)
        return ListedRelease(row)

    def fetch(self, context: Fetching, tree: Path) -> Fetched:
        raise AssertionError("A release is looked up before it is fetched.")

    def _file(self, pins: PinnedRefs) -> Path:
        return pins.folder / f"release-{self.place}.json"
