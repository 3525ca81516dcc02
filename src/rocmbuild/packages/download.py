"""Downloads: resumed when cut, checked by hash, and kept under that hash."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from rocmbuild import files, owned
from rocmbuild.credentials import without_credentials
from rocmbuild.errors import FetchError, HostError
from rocmbuild.events import Progress
from rocmbuild.host.resources import GIB, free_disk
from rocmbuild.packages.pins import Pin, filename_of
from rocmbuild.process import Task, inherited

if TYPE_CHECKING:  # A run with nothing to do would spend a sixth of its time loading it.
    import requests

_TRIES = 5
_TIMEOUT = (10, 120)
PASSING_TROUBLE = (408, 429, 500, 502, 503, 504)


class Downloads:
    """Downloads files into the cache. The `kept` folders are searched before the network.

    `indexes` may hold credentials, which are sent only to their own host.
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
        self._folder = cache / "downloads"
        mirrors = " ".join(inherited("UV_*INDEX", "UV_*INDEX_URL").values()).split()
        addresses = [urlsplit(url[max(0, url.find("http")) :]) for url in (*mirrors, *indexes)]
        self._logins = {
            (url.hostname, url.port): (unquote(url.username), unquote(url.password or ""))
            for url in addresses
            if url.username
        }

    def get(
        self, url: str, timeout: tuple[float, float], headers: dict[str, str]
    ) -> "requests.Response":
        import requests

        address = urlsplit(url)
        return requests.get(
            without_credentials(url),
            auth=self._logins.get((address.hostname, address.port)),
            headers=headers,
            timeout=timeout,
            stream=True,
            verify=os.environ.get("SSL_CERT_FILE") or True,
        )

    def cached(self, sha256: str) -> Path | None:
        """Return the cached file with that hash, if it is intact."""
        for target in (self._folder / sha256).glob("[!.]*") if sha256 else ():
            seal = target.with_name(".checked")
            if seal.exists() and seal.read_text() == files.stamp(target):
                return target
            if files.sha256(target) == sha256:
                files.write(seal, files.stamp(target))
                return target
            self._claim(sha256)
            self.task.note(f"The cached {target.name} was damaged.", warning=True)
            target.unlink()
        return None

    def _claim(self, sha256: str) -> Path:
        return owned.in_cache(self._folder.parent, f"downloads/{sha256}")

    def has_copy(self, pin: Pin) -> bool:
        return any((folder / pin.filename).is_file() for folder in self._kept)

    def fetch(self, url: str, sha256: str = "") -> Path:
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
                return found
            self._obtain(url, name, expected, part)
            actual = files.sha256(part)
            if expected and actual != expected:
                part.unlink()
                raise FetchError(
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

    def refresh(self, url: str, target: Path) -> None:
        """Make `target` a copy of a file that may change on its server, so has no known hash."""
        import requests

        mark, version = target.with_name(f".{target.name}.version"), ""
        if self.offline and target.exists():
            return
        if not self.offline:  # If this fails, the download below reports the trouble.
            with (
                contextlib.suppress(requests.RequestException),
                self.get(url, _TIMEOUT, {}) as head,
            ):
                version = head.headers.get("ETag", "") if head.ok else ""
        if not (version and target.exists() and mark.exists() and mark.read_text() == version):
            mark.unlink(missing_ok=True)
            with files.replacing(target) as draft:
                self._obtain(url, filename_of(url), "", draft)
            files.write(mark, version)

    def _obtain(self, url: str, name: str, sha256: str, part: Path) -> None:
        import requests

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
            raise FetchError(f"{name} is not in the cache.", "Run once without --offline.")
        self.task.log(f"# downloading {url}")
        failures = 0
        while True:
            before = part.stat().st_size if part.exists() else 0
            try:
                self._continue(url, name, part, before)
                return
            except requests.RequestException as error:
                self.task.log(f"# {name}: {error}")
                advanced = part.exists() and part.stat().st_size > before
                failures = 0 if advanced else failures + 1
                if failures == _TRIES:
                    raise FetchError(
                        f"Can't download {url}: {trouble(error)}.",
                        "Check the network and run again; the download goes on where it stopped.",
                    ) from None
                time.sleep(0.25 * 2**failures)

    def _continue(self, url: str, name: str, part: Path, offset: int) -> None:
        headers = {"Accept-Encoding": "identity"} | (
            {"Range": f"bytes={offset}-"} if offset else {}
        )
        with self.get(url, _TIMEOUT, headers) as response:
            if response.status_code == 416:
                part.unlink(missing_ok=True)
            elif not response.ok and response.status_code not in PASSING_TROUBLE:
                raise FetchError(
                    f"{url} answered {response.status_code} {response.reason}.",
                    "Put that host's login in ~/.netrc, where uv and rocmbuild both find it."
                    if response.status_code == 401
                    else "If it is a nightly, it may have been deleted: pass --upgrade to pin"
                    " another, or --lock with a wheelhouse that kept it.",
                )
            response.raise_for_status()
            done = offset if response.status_code == 206 else 0
            coming = int(response.headers.get("Content-Length", 0))
            require_disk(part.parent, coming, name)
            with part.open("ab" if done else "wb") as sink:
                total = done + coming if coming else None
                for block in response.iter_content(1 << 16):
                    done += sink.write(block)
                    self.task.emit(Progress(name, done, total, "bytes"))


def trouble(error: "requests.RequestException") -> str:
    """Return the cause of a failed request in a few words. The log has the library's message."""
    import requests

    if error.response is not None:
        return f"it answered {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.Timeout):
        return "it didn't answer in time"
    if isinstance(error, requests.exceptions.SSLError):
        return "its certificate was refused (SSL_CERT_FILE names the ones to trust)"
    return "the connection failed"


def require_disk(folder: Path, needed: int, purpose: str) -> None:
    if (free := free_disk(folder)) < needed:
        raise HostError(
            f"{folder} has {free / GIB:.1f} GiB free, and {purpose} needs {needed / GIB:.1f} GiB.",
            "Free some space (rocmbuild clean), or move --work-dir, --cache-dir or --out.",
        )
