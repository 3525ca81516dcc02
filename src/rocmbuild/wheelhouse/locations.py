"""Open a wheelhouse that is a folder, a tar file, or either of those on a web server."""

import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from rocmbuild import files, owned
from rocmbuild.credentials import without_credentials
from rocmbuild.errors import CheckError, FetchError, UsageError
from rocmbuild.packages.download import Downloads
from rocmbuild.packages.pins import filename_of
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import trees
from rocmbuild.wheelhouse.manifest import Wheelhouse

_TAR = re.compile(r"(?i)\.(tar(\.(gz|xz|bz2))?|tgz)$")


def open_wheelhouse(location: str, task: Task, settings: Settings) -> Wheelhouse:
    def copy_of(source: object) -> Path:
        return owned.in_cache(settings.cache_dir, f"downloads/wheelhouses/{files.digest(source)}")

    location = location.strip()
    if not re.match(r"(?i)https?://", location):
        is_url = location.startswith("file://")
        path = Path(unquote(urlsplit(location).path) if is_url else location).expanduser().resolve()
        if not path.is_file():
            return Wheelhouse(path)
        return _unpacked(path, copy_of(path))
    downloads = Downloads(task, settings.cache_dir, offline=settings.offline, indexes=[location])
    copy = copy_of(without_credentials(location).partition("?")[0].rstrip("/"))
    if not _TAR.search(name := filename_of(location)):
        return _on_server(location, copy, downloads)
    downloads.refresh(location, copy / name)
    return _unpacked(copy / name, copy)


def _unpacked(archive: Path, copy: Path) -> Wheelhouse:
    house, seal = Wheelhouse(copy / "unpacked"), copy / "stamps"

    def stamps() -> str:
        return f"{files.stamp(archive)} {archive.stat().st_ctime_ns} {trees.stamps(house.root)}"

    if not (seal.exists() and seal.read_text() == stamps()):
        trees.unpack(archive, house.root)
        files.write(seal, stamps())
    if not house.sums_file.exists():
        raise UsageError(
            f"{archive.name} holds no wheelhouse: it has no SHA256SUMS at its top.",
            "Pack the folder that rocmbuild all wrote, as in: tar -cf wheelhouse.tar wheelhouse",
        )
    return house


def _on_server(location: str, copy: Path, downloads: Downloads) -> Wheelhouse:
    """Return a wheelhouse that downloads each file when it is first needed."""
    folder, mark, query = location.partition("?")

    def address(name: str) -> str:
        return f"{folder.rstrip('/')}/{quote(name)}{mark}{query}"

    def fetch(name: str, sha256: str) -> None:
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise CheckError(f"{address(name)} has no valid hash.", "Check the address.")
        try:
            file = downloads.fetch(address(name), sha256)
        except FetchError as error:
            # A changed or missing file means a damaged wheelhouse, not a network failure.
            if " has the hash " in error.message or " answered 404 " in error.message:
                raise CheckError(
                    error.message, "Copy the wheelhouse to its server again."
                ) from None
            raise
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).unlink(missing_ok=True)
        files.link_or_copy(file, copy / name)

    house = Wheelhouse(copy, fetch)
    try:
        _fetch_choices(house, address(house.sums_file.name), downloads)
    except CheckError:  # A publish may have ended between two requests.
        _fetch_choices(house, address(house.sums_file.name), downloads)
    return house


def _fetch_choices(house: Wheelhouse, sums_address: str, downloads: Downloads) -> None:
    """Download SHA256SUMS, and the choices that it lists."""
    try:
        downloads.refresh(sums_address, house.sums_file)
    except FetchError as error:
        error.fix = "Give the address of a wheelhouse's folder, or of its .tar file."
        raise
    files.remove(house.choices_file)
    house.require_listed_choices(house.sums())
