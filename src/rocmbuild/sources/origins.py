"""The kinds of vLLM source. Each knows what identifies it, and how to fetch itself.

The published releases are in release_origins.py.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import Struct

from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.process import Task
from rocmbuild.sources import git, requirements, trees
from rocmbuild.sources.git import Commit, Git, GitRef, PinnedRefs
from rocmbuild.stacks.catalogue import Facts, Release


class Fetching(Struct, frozen=True):
    """The clients and options that fetching a source needs."""

    fetcher: Fetcher
    git: Git
    python: str
    """The Python that uv needs to query an index. Any interpreter finds the same files."""
    keep: Callable[[str], Path]
    """Gives the named folder that keeps an unpacked sdist, so that trying a patch is quick."""
    force: bool
    upgrade: bool

    def published(self, release: Release, sha256: str, kind: str) -> Path:
        if cached := self.fetcher.downloads.cached(sha256):
            return cached
        python = self.fetcher.uv.find_python(self.python)
        return self.fetcher.published(python, "vllm", release.version, sha256, kind)


class Fetched(Struct, frozen=True):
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
        """The source's needs. None until `pin` has fetched the source."""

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
        """Everything that determines the source's files, as JSON."""

    @property
    @abstractmethod
    def address(self) -> str | None:
        """The value of --vllm that gives the same source on another machine, if there is one."""

    @abstractmethod
    def fetch(self, context: Fetching, tree: Path) -> Fetched:
        """Put the source in the new folder `tree`, unless it is built in place."""

    def as_pinned(self, pins: PinnedRefs) -> "Origin":
        """Return this source at the commit that the work folder has pinned. Uses no network."""
        return self

    def pin(self, client: Git, fetcher: Fetcher, *, newest: bool) -> "Origin":
        """Return this source at one commit, which is fetched if none is pinned yet."""
        return self

    def gave(self, identity: str) -> bool:
        """Return whether a fetch that reported `identity` copied the files `key` describes."""
        return True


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

    def as_pinned(self, pins: PinnedRefs) -> "Repository":
        return replace(self, commit=pins.get(self.ref))

    def pin(self, client: Git, fetcher: Fetcher, *, newest: bool) -> "Repository":
        commit = client.commit(self.ref, newest=newest)
        if not commit.facts:
            with client.reading(self.ref.url, commit.hash) as (text_of, changed):
                version = requirements.version(text_of, commit.version)
                found = requirements.read_facts(text_of, version, changed)
            client.pins.set(self.ref, commit := Commit(commit.hash, commit.version, found))
        return replace(self, commit=commit)

    def fetch(self, context: Fetching, tree: Path) -> Fetched:
        assert self.commit
        context.git.export(self.ref.url, self.commit.hash, tree)
        version = requirements.version(requirements.in_folder(tree), self.commit.version)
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
        return requirements.read_facts(requirements.in_folder(self.path), self._version, changed)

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

    def fetch(self, context: Fetching, tree: Path) -> Fetched:
        if self.editable:
            git.require_trusted(context.git.task, self.path)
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
        return requirements.version(
            requirements.in_folder(self.path), git.checkout_version(Task(), self.path)
        )
