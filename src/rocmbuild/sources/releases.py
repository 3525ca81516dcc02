"""The kinds of vLLM source that come from the package index."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rocmbuild import files, stored
from rocmbuild.errors import FetchError, UsageError
from rocmbuild.packages.fetcher import Supply
from rocmbuild.sources import published, trees
from rocmbuild.sources.git import Git, Pins
from rocmbuild.sources.origins import Fetched, Fetching, Origin
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.stacks.releases import OLDEST, Facts, Release


@dataclass(frozen=True)
class Published(Origin):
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

    def fetch(self, means: Fetching, tree: Path) -> Fetched:
        sha256 = self.entry.sdist_sha256
        folder = means.keep(f"sdist-{sha256[:10]}")
        pristine, seal = folder / "vllm", folder / "stamps"
        if means.force or not (seal.exists() and seal.read_text() == trees.stamps(pristine)):
            trees.unpack(means.published(self.entry, sha256, "sdist"), pristine)
            files.write(seal, trees.stamps(pristine))
        # git apply replaces the files that it changes, so the links can share the others.
        shutil.copytree(pristine, tree, symlinks=True, copy_function=files.link_or_copy)
        return Fetched(self.entry.version, sha256, pristine=pristine)


@dataclass(frozen=True)
class Unlisted(Origin):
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

    def as_pinned(self, pins: Pins) -> Origin:
        if not (found := stored.recall(self._file(pins), Release)):
            return self if self.version else Published(self.catalogue.newest)
        return Published(self.catalogue.matching(found.version) or found)

    def pin(self, client: Git, supply: Supply, *, newest: bool) -> Origin:
        """Look the release up on the index. `latest` is looked up each time, as it may change."""
        known = self.as_pinned(client.pins)
        if known.release and (self.version or client.offline):
            return known
        if client.offline:
            raise FetchError(
                f"vLLM {self.version} is not in the cache.", "Run once without --offline."
            )
        listing = published.newest(supply, f"=={self.version}" if self.version else f">={OLDEST}")
        if listing is None:
            raise UsageError(
                f"Your package index has no vLLM {self.version or f'{OLDEST} or later'}.",
                f"Use latest, or one of {', '.join(self.catalogue.releases)}.",
            )
        if known.release and known.release.version == listing.version:
            return known
        row = self.catalogue.matching(listing.version) or published.describe(supply, listing)
        for name in (self, replace(self, version=row.version)):  # A lock names it by its number.
            stored.write(name._file(client.pins), row)
        return Published(row)

    def fetch(self, means: Fetching, tree: Path) -> Fetched:
        raise AssertionError("A release is looked up before it is fetched.")

    def _file(self, pins: Pins) -> Path:
        return pins.folder / f"release-{self.place}.json"
