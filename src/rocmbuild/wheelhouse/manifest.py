"""A wheelhouse's build manifests, and the checksums of all its files."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from rocmbuild import files, migrations, stored
from rocmbuild.checks import Check, passed, updated_checks
from rocmbuild.errors import CheckError, RocmbuildError, UsageError, suggest
from rocmbuild.network import BadStatus
from rocmbuild.packages.download import NotCached
from rocmbuild.wheelhouse.lock import LockedSettings

T = TypeVar("T")
FORMAT = 1
DEPENDENCIES = "deps"
TOOL = "rocmbuild-tool"
"""The folder for rocmbuild's own wheels, in a bundle."""
SETUP_SCRIPT = "rocmbuild-setup.py"


class BuildInputs(LockedSettings, total=False):
    """A build's settings, and where its two sources came from."""

    source: str
    triton_kernels: str


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str = ""
    id: str = ""
    contents: str = ""
    """A digest of all that was written. One build can be written twice, e.g. with other checks."""
    sealed: str = ""
    vllm: str
    archs: tuple[str, ...]
    python: str
    glibc: str = ""
    bundled: bool
    inputs: BuildInputs
    patches: dict[str, str]
    omitted_kernels: tuple[str, ...] = ()
    toolchain: dict[str, str]
    checks: tuple[Check, ...]
    commit: str | None = None

    migration = staticmethod(migrations.manifest)


class Choices(Struct):
    """The order, names and default of a wheelhouse's builds, which are given by full name."""

    format: int = FORMAT
    order: list[str] = []
    """The builds in the order in which they were last written."""
    names: dict[str, str] = {}
    aside: list[str] = []
    """The builds that were only made with --name, and so aren't installed by default."""
    marked: str | None = None
    forced: str | None = None
    """The build that was made the default with --force, although it failed a check."""
    rechecked: dict[str, tuple[Check, ...]] = {}
    """By build id, the results that replace a manifest's, because a later run changed them."""


class ListedBuild(Struct, frozen=True):
    """One build of a wheelhouse. A damaged or withheld one has a fault and no manifest."""

    name: str
    manifest: Manifest | None
    fault: RocmbuildError | None
    names: list[str]
    checks: tuple[Check, ...] = ()
    """The results of all the times that this build was written, combined."""

    @property
    def failed(self) -> bool:
        return not passed(self.checks)

    @property
    def id(self) -> str:
        return self.manifest.id if self.manifest else re.sub(r"-\d{1,3}$", "", self.name)[-10:]


class Wheelhouse(Struct, frozen=True):
    """A folder of wheels, with a lock, an SBOM and a manifest for each build.

    The documents with no build in their file name are copies of the default build's.
    """

    root: Path
    fetch: Callable[[str, str], None] | None = None
    """For a wheelhouse on a server: downloads a file, by its name and hash, into `root`."""

    def pylock(self, build: str = "") -> Path:
        return self._document("pylock", build, "toml")

    def manifest(self, build: str = "") -> Path:
        return self._document("manifest", build, "json")

    def sbom(self, build: str = "") -> Path:
        return self._document("sbom", build, "cdx.json")

    @property
    def sums_file(self) -> Path:
        return self.root / "SHA256SUMS"

    @property
    def choices_file(self) -> Path:
        return self.root / "rocmbuild-builds.json"

    def spare_choices_file(self, sums: Mapping[str, str]) -> Path:
        """Return where the choices that `sums` lists are kept while new ones are published."""
        return self.choices_file.with_suffix(f".{sums.get(self.choices_file.name, '')[:12]}.json")

    def listed_choices_file(self, sums: Mapping[str, str]) -> Path:
        spare = self.spare_choices_file(sums)
        return spare if spare.exists() else self.choices_file

    def require_listed_choices(self, sums: Mapping[str, str]) -> None:
        """Raise an error unless the choices that `sums` lists, if any, are here unchanged."""
        if sha256 := sums.get(name := self.choices_file.name):
            try:
                self.require_unchanged(name, sums)
            except CheckError as error:
                spare = self.spare_choices_file(sums).name
                try:
                    self.require_unchanged(spare, {spare: sha256})
                except RocmbuildError:
                    raise error from None

    def choices(self) -> Choices:
        """Return the owner's choices, or defaults if their file is unreadable, so builds still
        work."""
        table = stored.recall(self.listed_choices_file(self.sums()), dict[str, object], FORMAT)
        return stored.convert(table or {}, Choices, self.choices_file, FORMAT)

    def sums(self) -> dict[str, str]:
        """Return the hash of each file in SHA256SUMS, keyed by relative path."""
        if not self.sums_file.exists():
            return {}
        lines = files.read_text(self.sums_file, "checksum list").splitlines()
        return {line[66:]: line[:64] for line in lines if line}

    def default(self, sums: Mapping[str, str]) -> str | None:
        """Return the default build's name: the build of which manifest.json is a copy."""
        plain = sums.get(self.manifest().name)
        return next((n for n in _names(sums) if sums[self.manifest(n).name] == plain), None)

    def entries(self) -> list[ListedBuild]:
        """Return the builds: the default, then the others from the newest to the oldest.

        A build that isn't in SHA256SUMS never finished.
        """
        if not (found := self.entries_in(self.sums(), self.choices())):
            raise UsageError(
                f"{self.root} is not a wheelhouse: its SHA256SUMS is missing or lists no build.",
                "Name the folder that rocmbuild all wrote.",
            )
        return found

    def entries_in(self, sums: Mapping[str, str], choices: Choices) -> list[ListedBuild]:
        """Return the builds as `entries` does, by checksums that may not be written yet."""
        default, places = self.default(sums), {name: n for n, name in enumerate(choices.order)}

        def entry(name: str) -> ListedBuild:
            names = [given for given, full in choices.names.items() if full == name]
            try:
                file = self.require_unchanged(self.manifest(name).name, sums)
                manifest = stored.read(file, Manifest, FORMAT)
                self.require_unchanged(self.pylock(name).name, sums)
            except (CheckError, UsageError, BadStatus, NotCached) as fault:
                return ListedBuild(name, None, fault, names)
            return ListedBuild(name, manifest, None, names)

        def age(one: ListedBuild) -> tuple[int, str]:
            return places.get(one.name, -1), one.manifest.sealed if one.manifest else ""

        found, checks = sorted(map(entry, _names(sums)), key=age), dict[str, tuple[Check, ...]]()
        for one in found:
            own = one.manifest.checks if one.manifest else ()
            checks[one.id] = updated_checks(checks.get(one.id, ()), own)
        checks |= choices.rechecked
        judged = [replace(one, checks=checks[one.id]) for one in reversed(found)]
        return sorted(judged, key=lambda one: one.name != default)

    def named(self, word: str) -> list[ListedBuild]:
        """Return the entries of the build with that id, given name or full name."""
        every = self.entries()
        found = [one for one in every if word in (one.id, one.name, *one.names)]
        if found := matching_one_id(word, found, every, lambda one: one.id):
            return found
        known = dict.fromkeys(name for one in every for name in (*one.names, one.id))
        raise UsageError(f"{self.root} has no build {word}.", suggest(word, known))

    def files_of(self, name: str) -> set[str]:
        """Return the packages that a build keeps here, by their relative paths."""
        packages = stored.read_toml(self.pylock(name), "lock")["packages"]
        listed = (file for one in packages for file in one.get("wheels") or [one["sdist"]])
        return {file["path"] for file in listed if "path" in file}

    def size_of(self, names: Iterable[str]) -> int:
        return sum(file.stat().st_size for name in names if (file := self.root / name).is_file())

    def documents(self, name: str = "") -> tuple[Path, Path, Path]:
        return self.pylock(name), self.sbom(name), self.manifest(name)

    def require_unchanged(self, name: str, sums: Mapping[str, str]) -> Path:
        file = self.root / name
        if not file.resolve().is_relative_to(self.root.resolve()):
            raise CheckError(f"{name} lies outside the wheelhouse {self.root}.", "Don't use it.")
        if self.fetch and name in sums:
            self.fetch(name, sums[name])
        elif not file.is_file() or files.sha256(file) != sums.get(name):
            state = "has changed since it was written" if file.exists() else "is missing"
            raise CheckError(f"{file} {state}.", "Copy the wheelhouse again, or build it again.")
        return file

    def _document(self, stem: str, build: str, suffix: str) -> Path:
        return self.root / ".".join(filter(None, (stem, build, suffix)))


def matching_one_id(
    word: str, by_name: list[T], every: list[T], id_of: Callable[[T], str]
) -> list[T]:
    """Return the builds `by_name`, or else the builds whose id starts with `word`.

    Raise an error if the matches have more than one id.
    """
    found = by_name or [
        one for one in every if len(word) >= 4 and id_of(one).startswith(word.lower())
    ]
    if len(ids := set(map(id_of, found))) > 1:
        raise UsageError(f"{word} could be {' or '.join(sorted(ids))}.", "Give the whole id.")
    return found


def _names(sums: Mapping[str, str]) -> list[str]:
    return [match[1] for name in sums if (match := re.fullmatch(r"manifest\.(.+)\.json", name))]
