"""Downloads: resumed when cut, checked by hash, and kept under that hash."""

import functools
import itertools
import re
import shutil
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from rocmbuild import files, network, owned
from rocmbuild.credentials import link_for, without_credentials
from rocmbuild.errors import FetchError, HostError
from rocmbuild.events import Progress
from rocmbuild.host.resources import GIB, gib, nearest_existing
from rocmbuild.network import BadStatus, HttpRequest, RequestFailed, TooLarge
from rocmbuild.packages import uv_settings
from rocmbuild.packages.pins import Pin, filename_of
from rocmbuild.process import Task

if TYPE_CHECKING:
    import requests

    from rocmbuild.network.session import Session

TAR = re.compile(r"(?i)\.(tar(\.(gz|xz|bz2))?|tgz)$")
MOST_BYTES = 128 * GIB
_SECONDS = 120
# A download ends after this many cuts in a row that leave it no further, or after so many in all.
_TRIES = 5
_MOST_CUTS = 1000
_PAUSE_SECONDS = 0.25
_DISK_STEP = 64 << 20


class WrongHash(FetchError):
    """The server has another file than the one that was pinned."""


class NotCached(FetchError):
    """A file is needed that --offline can't get."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not in the cache.", "Run once without --offline.")


class WrongContent(FetchError):
    """The server answered with something else than the file, such as a login page."""

    def __init__(self, url: str, expected: str) -> None:
        super().__init__(
            f"The answer from {url} is not {expected}. It may be a login page.",
            "Check the address. If the network or the server wants a login, log in and run again.",
        )


class Downloads:
    """Downloads files into the cache. The `kept` folders are searched before the network.

    `indexes` are addresses that the user gave, and may hold logins.
    """

    def __init__(
        self,
        task: Task,
        cache: Path,
        *,
        offline: bool = False,
        indexes: Sequence[str] = (),
        kept: Sequence[Path] = (),
    ) -> None:
        self.task, self.offline, self._kept = task, offline, kept
        self._folder, self._indexes = cache / "downloads", indexes

    @functools.cached_property
    def _own_servers(self) -> list[str]:
        return [*uv_settings.uv_addresses(self._folder), *self._indexes]

    @functools.cached_property
    def session(self) -> "Session":
        from rocmbuild.network.session import Session

        for url in self._indexes:
            network.refuse_login_in_clear(url)
        return Session(self._own_servers, log=self.task.log)

    def cached(self, sha256: str) -> Path | None:
        """Return the cached file with that hash, if it is intact."""
        for target in (self._folder / sha256).glob("[!.]*") if sha256 else ():
            checked = target.with_name(".checked")
            if checked.exists() and checked.read_text() == files.stamp(target):
                return target
            if files.sha256(target) == sha256:
                files.write(checked, files.stamp(target))
                return target
            self._claim(sha256)
            self.task.note(f"The cached {target.name} was damaged.", warning=True)
            target.unlink()
        return None

    def _claim(self, sha256: str) -> Path:
        return owned.in_cache(self._folder.parent, f"downloads/{sha256}")

    def has_copy(self, pin: Pin) -> bool:
        return any((folder / pin.filename).is_file() for folder in self._kept)

    def fetch(self, url: str, sha256: str = "", most: int = MOST_BYTES) -> Path:
        """Return the file at `url`, from the cache or the network, in a folder named by its hash.

        If no hash is given, the hash of the first download is enforced from then on.
        """
        name = filename_of(url)
        slot = self._folder / "by-address" / files.digest(without_credentials(url))
        slot.parent.mkdir(parents=True, exist_ok=True)
        learnt, part = slot.with_suffix(".sha256"), slot.with_suffix(".part")
        with files.locked(slot.with_suffix(".lock")):
            expected = sha256 or (learnt.read_text() if learnt.exists() else "")
            if found := self.cached(expected):
                if sha256 or is_what_its_name_says(found, name):
                    return found
                expected = ""  # The cache holds something else, such as a login page.
            was_begun = part.exists()
            self._obtain(url, expected, part, most)
            actual = files.sha256(part)
            if was_begun and expected not in ("", actual):  # The earlier part may be the fault.
                part.unlink()
                self._obtain(url, expected, part, most)
                actual = files.sha256(part)
            is_plausible = expected or is_what_its_name_says(part, name)
            if actual != expected and (_is_web_page(part) or not is_plausible):
                part.unlink()
                raise WrongContent(url, name)
            if expected and actual != expected:
                part.unlink()
                raise WrongHash(
                    f"{url} has the hash {actual}, not {expected}.",
                    "Try again. If it stays so, the file was changed on the server: don't use it"
                    + ("." if sha256 else f" until you know why, and then delete {learnt}."),
                )
            target = self._claim(actual) / name
            with files.replacing(target) as draft:
                part.replace(draft)
            files.write(target.with_name(".checked"), files.stamp(target))
            files.write(learnt, actual)
            return target

    def refresh(
        self,
        url: str,
        target: Path,
        most: int,
        check: Callable[[Path], None],
        *,
        has_hash: bool = False,
    ) -> None:
        """Make `target` a copy of a file that may change on its server.

        `check` raises an error for a download that mustn't replace `target`. `has_hash` says that
        `check` compares a hash, so that the file may come over plain http.
        """
        mark = target.with_name(f".{target.name}.version")
        if self.offline:
            if not target.exists():
                raise NotCached(filename_of(url))
            return
        if target.exists() and mark.exists():
            with self.session.open(_request(url, {}, has_hash)) as head:
                if head.headers.get("ETag") == mark.read_text():
                    return
        with files.replacing(target) as draft:
            transfer = _Transfer(self, url, draft, most, may_be_in_clear=has_hash)
            transfer.run()
            check(draft)
            mark.unlink(missing_ok=True)
        if transfer.version.startswith('"'):  # A date is too coarse to show that nothing changed.
            files.write(mark, transfer.version)

    def _obtain(self, url: str, sha256: str, part: Path, most: int) -> None:
        name = filename_of(url)
        copies = [folder / name for folder in self._kept if (folder / name).is_file()]
        local = next((copy for copy in copies if files.sha256(copy) == sha256), None)
        if not local and url.startswith("file:"):
            local = Path(unquote(urlsplit(url).path))
        if local:
            if not local.is_file():
                raise FetchError(f"{local} is gone.", "Pass --upgrade to resolve again.")
            shutil.copyfile(local, part)
            return
        if self.offline:
            raise NotCached(name)
        # The user chose to trust an index on plain http, whose own hashes would prove no more.
        is_own = network.origin_of(url) in map(network.origin_of, self._own_servers)
        in_clear = bool(sha256) or (is_own and network.is_in_clear(url))
        transfer = _Transfer(self, url, part, most, in_clear, has_hash=bool(sha256))
        try:
            transfer.run(mark=part.with_suffix(".version"))
        except BadStatus as error:
            if error.status in (403, 404, 410) and name.endswith(".whl"):
                error.fix += (
                    " If the file is a nightly, it may have been deleted: pass --upgrade to pin"
                    " another, or --lock with a wheelhouse that kept it."
                )
            raise


class _Transfer(Struct):
    """Downloads one version of the file at `url` into `part`, which may hold its start."""

    downloads: Downloads
    url: str
    part: Path
    most: int
    may_be_in_clear: bool
    has_hash: bool = False
    """Whether a hash will show if the parts were of different versions."""
    version: str = ""
    """The ETag or the date that the server gave for the bytes in `part`."""
    _is_resumed: bool = False

    def run(self, mark: Path | None = None) -> None:
        """Finish the download. The file `mark` keeps `version` for a later run."""
        self.downloads.task.log(f"# downloading {self.url}")
        self.version = mark.read_text() if mark and mark.exists() else ""
        failures, furthest = 0, self._size
        for cuts in itertools.count(1):
            if not (failure := self._attempt(mark)):
                break
            # A server that starts again each time may get further by chance, which is no progress.
            failures = 0 if self._is_resumed and self._size > furthest else failures + 1
            furthest = max(furthest, self._size)
            if failures == _TRIES or cuts == _MOST_CUTS:
                failure.fix = "Check the network and run again."
                raise failure
            time.sleep(_PAUSE_SECONDS * 2**failures)
        if mark:
            mark.unlink(missing_ok=True)

    @property
    def _size(self) -> int:
        return self.part.stat().st_size if self.part.exists() else 0

    def _attempt(self, mark: Path | None) -> RequestFailed | None:
        """Ask for the rest of the file. Return the failure, if asking again may cure it."""
        offset = self._size if self.version or self.has_hash else 0
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        headers |= {"If-Range": self.version} if offset and self.version else {}
        request = _request(self.url, headers, self.may_be_in_clear)
        try:
            response = self.downloads.session.open(request)
        except BadStatus as error:
            if error.status != 416:
                raise
            self.part.unlink(missing_ok=True)
            return error
        with response:
            version, total = _version_of(response), response.raw.length_remaining
            self._is_resumed = response.status_code == 206
            if not (self._is_resumed and offset):
                self.part.write_bytes(b"")
                self.version = version
                if mark:
                    files.write(mark, version)
            if self._is_resumed:
                said = response.headers.get("Content-Range", f"bytes {offset}-0/*")
                span = re.fullmatch(r"bytes (\d{1,20})-\d+/(\d{1,20}|\*)", said)
                # Some servers ignore If-Range.
                is_other = self.version and version and version != self.version
                if is_other or not span or int(span[1]) != self._size:
                    self.part.unlink(missing_ok=True)
                    return RequestFailed(self.url, "it sent the wrong part of the file")
                total = None if span[2] == "*" else int(span[2])
            try:
                self._append(self.downloads.session.blocks(request, response), total)
            except TooLarge:
                self.part.unlink(missing_ok=True)
                raise
            except RequestFailed as error:
                return error
        is_encoded = "Content-Encoding" in response.headers
        if total not in (None, self._size) and not is_encoded:
            return RequestFailed(self.url, "it sent only a part of the file")
        return None

    def _append(self, blocks: Iterable[bytes], total: int | None) -> None:
        name, done = filename_of(self.url), self._size
        if (total or 0) > self.most:
            raise TooLarge(self.url, self.most)
        allowed = total or done
        require_disk(self.part.parent, allowed - done, name)
        with self.part.open("ab") as sink:
            for block in blocks:
                if (done := done + len(block)) > self.most:
                    raise TooLarge(self.url, self.most)
                if done > allowed:  # The server gave no length.
                    require_disk(self.part.parent, _DISK_STEP, name)
                    allowed += _DISK_STEP
                sink.write(block)
                self.downloads.task.emit(Progress(name, done, total, "bytes"))


def is_what_its_name_says(file: Path, name: str) -> bool:
    """Return False if `name` is that of a wheel or another archive, and `file` is none."""
    if name.lower().endswith((".whl", ".zip")):
        return zipfile.is_zipfile(file)
    try:
        return not TAR.search(name) or tarfile.is_tarfile(file)
    except EOFError:
        return False


def require_disk(folder: Path, needed: int, purpose: str) -> None:
    if (free := shutil.disk_usage(nearest_existing(folder)).free) < needed:
        raise HostError(
            f"{folder} has {gib(free)} free, and {purpose} needs {gib(needed)}.",
            "Free some space (rocmbuild clean), or move --work-dir, --cache-dir or --out.",
        )


def _request(url: str, headers: dict[str, str], may_be_in_clear: bool) -> HttpRequest:
    headers = {"Accept-Encoding": "identity"} | headers
    return HttpRequest(link_for(url), _SECONDS, headers, None, may_be_in_clear)


def _version_of(response: "requests.Response") -> str:
    """Return what If-Range may name: a strong ETag, or a date that isn't the present second."""
    tag, date = (response.headers.get(name, "") for name in ("ETag", "Last-Modified"))
    if "Content-Encoding" in response.headers:  # A range would count the encoded bytes.
        return ""
    return tag if tag.startswith('"') else "" if date == response.headers.get("Date") else date


def _is_web_page(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]", stream.read(1024)))
