"""The kinds of vLLM source. Each knows what identifies it, and how to fetch itself."""

import functools
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from rocmbuild import files
from rocmbuild.errors import FetchError, UsageError
from rocmbuild.packages.supply import Supply
from rocmbuild.process import Task
from rocmbuild.sources import facts, git, project, published, trees
from rocmbuild.sources.git import Commit, Git, GitRef, Pins
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.stacks.releases import OLDEST, Facts, Release


@dataclass(frozen=True)
class Fetching:
    """The means with which a source is fetched."""

    supply: Supply
    git: Git
    python: str
    """uv needs an interpreter to ask an index, but any interpreter finds the same files."""
    keep: Path
    """The folder in which unpacked sdists are kept, so that trying a patch is quick."""
    force: bool
    upgrade: bool

    def published(self, release: Release, sha256: str, kind: str) -> Path:
        if cached := self.supply.downloads.cached(sha256):
            return cached
        python = self.supply.uv.find_python(self.python)
        return self.supply.published(python, "vllm", release.version, sha256, kind)


@dataclass(frozen=True)
class Fetched:
    version: str
    identity: str
    """The sdist's hash, the commit, or the fingerprint of a folder's files."""
    commit: str | None = None
    pristine: Path | None = None
    """A lasting copy of the same files, if there is one."""


class Origin(ABC):
    @property
    def release(self) -> Release | None:
        """The catalogue's entry, for a source that is a published release."""
        return None

    @property
    @abstractmethod
    def facts(self) -> Facts | None:
        """What the source needs. None until `pin` has fetched it."""

    @property
    def moves(self) -> bool:
        """Whether the name can stand for another source later, so that it has to be pinned."""
        return False

    @property
    def in_place(self) -> Path | None:
        """The user's own folder, for a source that is built where it lies."""
        return None

    @property
    def pinned_commit(self) -> str | None:
        return None

    @property
    @abstractmethod
    def place(self) -> str:
        """Where the source comes from. Sources from one place differ in few files."""

    @property
    @abstractmethod
    def key(self) -> Mapping[str, object]:
        """All that decides the source's files, as JSON."""

    @property
    @abstractmethod
    def address(self) -> str | None:
        """The value of --vllm that gives the same source on another machine, if there is one."""

    @abstractmethod
    def fetch(self, means: Fetching, tree: Path) -> Fetched:
        """Put the source in the new folder `tree`, unless it is built in place."""

    def as_pinned(self, pins: Pins) -> "Origin":
        """Return this source at the commit that the work folder has pinned. Uses no network."""
        return self

    def pin(self, client: Git, supply: Supply, *, newest: bool) -> "Origin":
        """Return this source at one commit, which is fetched if none is pinned yet."""
        return self

    def gave(self, identity: str) -> bool:
        """Whether a fetch that reported `identity` copied the files that `key` describes."""
        return True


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
        folder = means.keep / f"sdist-{sha256[:10]}"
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
        try:
            found = msgspec.json.decode(self._file(pins).read_bytes(), type=Release)
        except (OSError, msgspec.MsgspecError):
            return self if self.version else Published(self.catalogue.newest)
        return Published(self.catalogue.matching(found.version) or found)

    def pin(self, client: Git, supply: Supply, *, newest: bool) -> Origin:
        """`latest` is looked up each time, since an old answer would be a wrong one."""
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
            files.write_json(name._file(client.pins), row)
        return Published(row)

    def fetch(self, means: Fetching, tree: Path) -> Fetched:
        raise AssertionError("A release is looked up before it is fetched.")

    def _file(self, pins: Pins) -> Path:
        return pins.folder / f"release-{self.place}.json"


@dataclass(frozen=True)
class Repository(Origin):
    ref: GitRef
    commit: Commit | None = None

    @property
    def facts(self) -> Facts | None:
        return self.commit.facts if self.commit else None

    @property
    def moves(self) -> bool:
        return True

    @property
    def pinned_commit(self) -> str | None:
        return self.commit.hash if self.commit else None

    @property
    def place(self) -> str:
        return str(GitRef(self.ref.url, ""))

    @property
    def key(self) -> Mapping[str, object]:
        commit = self.commit or Commit("not fetched yet", None)
        return {"git": self.place.rstrip("@"), "commit": commit.hash, "version": commit.version}

    @property
    def address(self) -> str:
        return str(GitRef(self.ref.url, self.pinned_commit or self.ref.ref))

    def as_pinned(self, pins: Pins) -> "Repository":
        return replace(self, commit=pins.get(self.ref))

    def pin(self, client: Git, supply: Supply, *, newest: bool) -> "Repository":
        commit = client.commit(self.ref, newest=newest)
        if not commit.facts:
            with client.reading(self.ref.url, commit.hash) as (text_of, changed):
                version = project.version(text_of, commit.version)
                found = facts.read(text_of, version, changed)
            client.pins.set(self.ref, commit := Commit(commit.hash, commit.version, found))
        return replace(self, commit=commit)

    def fetch(self, means: Fetching, tree: Path) -> Fetched:
        assert self.commit
        means.git.export(self.ref.url, self.commit.hash, tree)
        version = project.version(facts.in_folder(tree), self.commit.version)
        return Fetched(version, self.commit.hash, self.commit.hash)


@dataclass(frozen=True)
class Folder(Origin):
    path: Path
    skip: tuple[Path, ...]
    """rocmbuild's own files and folders, which may lie inside this one."""
    editable: bool

    @functools.cached_property
    def facts(self) -> Facts:
        changed = git.requirements_date(Task(), self.path)
        return facts.read(facts.in_folder(self.path), self._version, changed)

    @property
    def in_place(self) -> Path | None:
        return self.path if self.editable else None

    @property
    def place(self) -> str:
        return str(self.path)

    @property
    def key(self) -> Mapping[str, object]:
        return {"folder": self.place, "contents": self._contents, "version": self._version}

    @property
    def address(self) -> None:
        return None

    def gave(self, identity: str) -> bool:
        return identity == self._contents

    def fetch(self, means: Fetching, tree: Path) -> Fetched:
        if self.editable:
            git.require_trusted(means.git.task, self.path)
            return Fetched(self._version, self._contents)
        trees.copy(self.path, tree, trees.sources_in(self.path, self.skip))
        # The copy is hashed, because the user may save a file at any moment.
        return Fetched(self._version, trees.fingerprint(tree))

    @functools.cached_property
    def _contents(self) -> str:
        names = trees.sources_in(self.path, self.skip)
        if self.editable:  # Python runs those files where they are.
            names = [name for name in names if not name.startswith(("vllm/", "tests/", "docs/"))]
        return trees.fingerprint(trees.hashes(self.path, names))

    @functools.cached_property
    def _version(self) -> str:
        return project.version(
            facts.in_folder(self.path), git.version_of_checkout(Task(), self.path)
        )
