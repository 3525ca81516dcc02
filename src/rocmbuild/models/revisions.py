"""Keep each model of the hub at the commit that was first downloaded."""

import contextlib
import re
from pathlib import Path

import platformdirs
from msgspec import Struct

from rocmbuild import files, stored
from rocmbuild.errors import FetchError
from rocmbuild.models.hub import cached_commit, cached_folder, newest_commit

FORMAT = 1


class _StoredRevisions(Struct, frozen=True):
    format: int = FORMAT
    commits: dict[str, str] = {}
    """The commit of each MODEL@BRANCH, with the model's id in lower case."""


class Revisions:
    """The pinned commits. Nothing is stored until `save` is called."""

    def __init__(self, *, online: bool = False, update: bool = False) -> None:
        self._online, self._update = online, update
        self._stored = _read_revisions()
        self._found: dict[str, str | None] = {}
        self._named: list[tuple[str, str, str]] = []

    def commit(self, model: str, revision: str = "main", token: str | None = None) -> str | None:
        """Return the commit to use for a branch or a tag, or None if none is known yet."""
        if re.fullmatch(r"[0-9a-f]{40}", revision):
            return revision
        if (key := f"{model.lower()}@{revision}") not in self._found:
            known = self._stored.get(key) or cached_commit(model, revision)
            try:
                is_asked = self._update or (self._online and not known)
                self._found[key] = newest_commit(model, revision, token) if is_asked else known
            except FetchError:
                if self._update:
                    raise
                # If vLLM does get the model, the next start pins the commit that is in the cache.
                self._found[key] = None
            if commit := self._found[key]:
                self._named.append((model, revision, commit))
        return self._found[key]

    def save(self) -> list[str]:
        """Pin the commits that were looked up, and return a sentence for each pin that is new."""
        found = {key: commit for key, commit in self._found.items() if commit}
        changed = {key: commit for key, commit in found.items() if self._stored.get(key) != commit}
        if not changed:
            return [f"{key} is still at {found[key]}." for key in found if self._update]
        with files.locked(_revisions_file().with_suffix(".lock")):
            files.write_json(
                _revisions_file(), _StoredRevisions(commits=_read_revisions() | changed)
            )
        for model, revision, commit in self._named:
            _name_in_cache(model, revision, commit)
        earlier, self._stored = self._stored, self._stored | changed
        return [
            f"{key} moves from {earlier[key]} to {commit}."
            if key in earlier
            else f"{key} stays at {commit} until you pass serve --update."
            for key, commit in changed.items()
        ]


def pinned_folder(model: str) -> Path | None:
    """Return the cache's folder for the commit at which `model` is served, with its tokenizer."""
    commit = _read_revisions().get(f"{model.lower()}@main")
    return cached_folder(model, commit, "tokenizer_config.json") if commit else None


def _name_in_cache(model: str, revision: str, commit: str) -> None:
    """A download by commit leaves the cache with no branch, which offline programs ask for."""
    if (folder := cached_folder(model, commit)) and not cached_commit(model, revision):
        with contextlib.suppress(OSError):  # The cache may be read-only.
            files.write(folder.parents[1] / "refs" / revision, commit)


def _revisions_file() -> Path:
    return platformdirs.user_state_path("rocmbuild") / "revisions.json"


def _read_revisions() -> dict[str, str]:
    if not _revisions_file().exists():
        return {}
    fix = "Restore it. If you delete it, each model is pinned anew at its next start."
    return stored.read(_revisions_file(), _StoredRevisions, FORMAT, fix=fix).commits
