"""Open a wheelhouse, choose the build that suits this machine, and verify its packages."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace
from packaging.version import Version

from rocmbuild import files, network, owned
from rocmbuild.checks import failures
from rocmbuild.credentials import with_encoded_login, without_credentials
from rocmbuild.errors import CheckError, FetchError, HostError, RocmbuildError, UsageError
from rocmbuild.file_stamps import Snapshot
from rocmbuild.network import BadStatus
from rocmbuild.packages import download, pins, torch
from rocmbuild.packages.download import TAR, Downloads, WrongContent, WrongHash
from rocmbuild.packages.pins import Pin, filename_of
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import trees
from rocmbuild.wheelhouse.manifest import ListedBuild, Manifest, Wheelhouse

_FOLDERS_HASH = "On the machine that has the folder, rocmbuild wheelhouse FOLDER prints the hash."
_CHANGED = (
    "A wheelhouse gets a new hash whenever a build is added or removed. Get the hash again from the"
    " machine that has the wheelhouse, and not from this message."
)
_TARS_HASH = "On the machine that has the file, sha256sum FILE prints the hash."


def open_wheelhouse(location: str, task: Task, settings: Settings) -> Wheelhouse:
    def copy_of(source: object) -> Path:
        return owned.in_cache(settings.cache_dir, f"downloads/wheelhouses/{files.digest(source)}")

    location, sha256 = location.strip(), ""
    if is_url := re.match(r"(?i)(https?|file)://", location):
        if not (network.origin_of(location)[1] or is_url[1].lower() == "file"):
            raise UsageError(f"{location} is not a valid address.", "Check its host and port.")
        location = with_encoded_login(location)
        is_tar = TAR.search(name := filename_of(location))
        sha256 = network.hash_in(location, _TARS_HASH if is_tar else _FOLDERS_HASH)
        location = location.partition("#")[0]
    if not is_url or is_url[1].lower() == "file":
        path = files.expand(unquote(urlsplit(location).path) if is_url else location).resolve()
        hashed = path if path.is_file() else Wheelhouse(path).sums_file
        if sha256 and not (hashed.exists() and files.sha256(hashed) == sha256):
            raise CheckError(f"{hashed} doesn't have the hash {sha256}.", _CHANGED)
        return _unpacked(path, copy_of(path)) if path.is_file() else Wheelhouse(path)
    downloads = Downloads(task, settings.cache_dir, offline=settings.offline, indexes=[location])
    plain = without_credentials(location).partition("?")[0].rstrip("/")
    if not is_tar:
        return _on_server(
            location, sha256, copy_of([plain, sha256] if sha256 else plain), downloads
        )
    copy = copy_of(plain)
    if sha256:
        return _unpacked(_pinned(downloads, location, sha256, download.MOST_BYTES), copy)

    def check(draft: Path) -> None:
        if not download.is_what_its_name_says(draft, name):
            raise WrongContent(location, "a tar file")

    downloads.refresh(location, copy / name, download.MOST_BYTES, check)
    return _unpacked(copy / name, copy)


class Machine(Struct, frozen=True):
    gpus: Sequence[str]
    python: str | None
    """None if any Python version is acceptable."""
    glibc: str = platform.libc_ver()[1]

    def objection(self, build: Manifest) -> str | None:
        if self.gpus and not set(self.gpus) & set(build.archs):
            return f"is for the GPU {', '.join(build.archs)}, not {', '.join(self.gpus)}"
        if self.python not in (None, build.python):
            return f"is for Python {build.python}, not {self.python}"
        if not self.glibc or Version(self.glibc) < Version(build.glibc):
            return f"needs glibc {build.glibc}, and this machine has {self.glibc or 'none'}"
        return None


def build_for(
    house: Wheelhouse,
    machine: Machine,
    wanted: str | None = None,
    task: Task | None = None,
    *,
    force: bool = False,
) -> tuple[Manifest, list[Pin]]:
    """Return the best intact build that suits `machine`, and its packages.

    A failed build is taken only if it is `wanted`, was forced to be the default, or `force` is set.
    """
    task, choices = task or Task(), house.choices()

    def is_barred(one: ListedBuild) -> bool:
        return one.failed and one.name != choices.forced

    def preference(one: ListedBuild) -> tuple[bool, bool, bool]:
        return is_barred(one), one.name != choices.marked, one.name in choices.aside

    entries = house.named(wanted) if wanted else house.entries()
    faults: dict[str, RocmbuildError] = {}
    objections = []
    for entry in sorted(entries, key=preference):
        # What a server withholds isn't known to be damaged, so no lesser build takes its place.
        # Another manifest with the same id may also record a failure.
        for one in entries:
            if one.id == entry.id and isinstance(one.fault, FetchError):
                one.fault.fix += f" To take another build than {one.id}, name it with --build."
                raise one.fault
        if not (build := entry.manifest):
            faults[entry.id] = entry.fault or CheckError("")
        elif objection := machine.objection(build):
            objections.append(f"The build {entry.id} {objection}.")
        elif is_barred(entry) and not (wanted or force):
            faults[entry.id] = CheckError(
                f"The build {entry.id} failed these checks where it was made:"
                f" {failures(entry.checks)}. No other build suits this machine.",
                f"To check it on this machine, pass --build {entry.id}.",
            )
        else:
            try:
                packages = _packages_of(house, build)
            except CheckError as fault:
                faults[entry.id] = fault
                continue
            for other, error in faults.items():
                task.note(f"The build {other} is skipped: {error.message}", warning=True)
            for text in _doubts(
                entry, entries, machine, not wanted and entry.name in choices.aside
            ):
                task.note(text, warning=True)
            return replace(build, checks=entry.checks), packages
    for error in faults.values():
        raise error
    raise HostError(
        " ".join(objections),
        "Build for this machine with rocmbuild all. For glibc, build on the oldest system that"
        " you serve on.",
    )


def _pinned(downloads: Downloads, address: str, sha256: str, most: int) -> Path:
    try:
        return downloads.fetch(address, sha256, most)
    except WrongHash as error:
        raise CheckError(error.message, _CHANGED) from None


def _unpacked(archive: Path, copy: Path) -> Wheelhouse:
    house, stamp_file = Wheelhouse(copy / "unpacked"), copy / "stamps"

    def stamps() -> str:
        unpacked = Snapshot.below(house.root).digest
        return f"{files.stamp(archive)} {archive.stat().st_ctime_ns} {unpacked}"

    if not (stamp_file.exists() and stamp_file.read_text() == stamps()):
        trees.unpack(archive, house.root)
        files.write(stamp_file, stamps())
    if not house.sums_file.exists():
        raise UsageError(
            f"{archive.name} holds no wheelhouse: it has no SHA256SUMS at its top.",
            "Pack the folder that rocmbuild all wrote, as in: tar -cf wheelhouse.tar wheelhouse",
        )
    return house


def _on_server(location: str, pinned: str, copy: Path, downloads: Downloads) -> Wheelhouse:
    """Return a wheelhouse that downloads each file when it is first needed.

    `pinned` is the hash that its SHA256SUMS has to have, if the user gave one.
    """
    folder, mark, query = location.partition("?")

    def address(name: str) -> str:
        return f"{folder.rstrip('/')}/{quote(name)}{mark}{query}"

    def fetch(name: str, sha256: str) -> None:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise CheckError(f"{address(name)} has no valid hash.", "Check the address.")
        most = files.MOST_TEXT if name.endswith((".json", ".toml")) else download.MOST_BYTES
        try:
            file = downloads.fetch(address(name), sha256, most)
        except (WrongHash, BadStatus) as error:
            if isinstance(error, BadStatus) and error.status not in (404, 410):
                raise
            # A changed or missing file means a damaged wheelhouse, not a network failure.
            raise CheckError(error.message, "Copy the wheelhouse to its server again.") from None
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).unlink(missing_ok=True)
        files.link_or_copy(file, copy / name)

    house = Wheelhouse(copy, fetch)
    try:
        _fetch_choices(house, address(house.sums_file.name), pinned, downloads)
    except CheckError:  # A publish may have ended between two requests.
        _fetch_choices(house, address(house.sums_file.name), pinned, downloads)
    return house


def _fetch_choices(house: Wheelhouse, sums_address: str, pinned: str, downloads: Downloads) -> None:
    """Download SHA256SUMS, and the choices that it lists."""

    def check(draft: Path) -> None:
        if not re.match(rb"(\xef\xbb\xbf)?\s*[0-9a-f]{64} ", draft.read_bytes()):
            raise WrongContent(sums_address, "a list of checksums")

    try:
        if pinned:
            files.copy(_pinned(downloads, sums_address, pinned, files.MOST_TEXT), house.sums_file)
        else:
            downloads.refresh(sums_address, house.sums_file, files.MOST_TEXT, check)
    except BadStatus as error:
        if error.status in (403, 404):
            error.fix += " Give the address of a wheelhouse's folder, or of its .tar file."
        raise
    files.remove(house.choices_file)
    house.require_listed_choices(house.sums())


def _doubts(
    taken: ListedBuild, every: list[ListedBuild], machine: Machine, aside: bool
) -> Iterator[str]:
    for entry in every[: every.index(taken) + 1]:
        failed = failures(entry.checks)
        if failed and entry is taken:
            yield f"The build {entry.id} failed these checks where it was made: {failed}."
        elif failed and entry.manifest and not machine.objection(entry.manifest):
            yield f"The newer build {entry.id} is skipped, because it failed: {failed}."
    if aside:
        yield f"The build {taken.id} was made with --name, but no other suits this machine."


def _packages_of(house: Wheelhouse, build: Manifest) -> list[Pin]:
    packages = pins.from_pylock(house.pylock(build.name), build.python)
    for pin in packages:
        if pin.path:
            name = os.path.relpath(pin.path, house.root)
            house.require_unchanged(name, {name: pin.sha256})
    return [replace(pin, vendor=torch.is_vendors(pin.name)) for pin in packages]
