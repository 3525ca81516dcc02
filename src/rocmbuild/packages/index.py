"""A vendor's simple index: which files it has for a project."""

import time
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from msgspec import Struct
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from rocmbuild import files, owned
from rocmbuild.credentials import without_credentials
from rocmbuild.errors import FetchError
from rocmbuild.packages.download import PASSING_TROUBLE, Downloads, trouble
from rocmbuild.packages.pins import Pin, best_wheel, filename_of

# The time limit for a whole request, DNS included, so that a dead index is reported quickly.
_SECONDS = 10
# PyTorch's indexes answer 403 for a project that they don't have.
_ABSENT = (403, 404)


class Index(Struct, frozen=True):
    url: str
    downloads: Downloads
    cache: Path
    flag: str = "--torch-index"

    def projects(self) -> set[str]:
        return {canonicalize_name(filename_of(link)) for link in self._links("")}

    def releases(self, project: str, python: str) -> dict[Version, Pin]:
        """Return the best file for this machine of each version of `project`, oldest first."""
        links: dict[Version, dict[str, str]] = {}
        for link in self._links(f"{project}/"):
            name = filename_of(link)
            try:
                parse = parse_wheel_filename if name.endswith(".whl") else parse_sdist_filename
                links.setdefault(parse(name)[1], {})[name] = link
            except ValueError:
                continue  # A link to something else.
        found = {}
        for version, by_name in sorted(links.items()):
            wheels = [name for name in by_name if name.endswith(".whl")]
            if chosen := (best_wheel(wheels, python) if wheels else min(by_name)):
                url, fragment = urldefrag(by_name[chosen])
                sha256 = fragment.removeprefix("sha256=") if "sha256=" in fragment else ""
                found[version] = Pin(project, str(version), sha256, url, vendor=True)
        return found

    def _links(self, page: str) -> list[str]:
        # Imported late: a run with nothing to do doesn't need an HTML parser.
        from rocmbuild.packages import pages

        url, text = self._page(without_credentials(self.url) + page)
        return [urljoin(url, target) for target in pages.links(text)]

    def _page(self, url: str) -> tuple[str, str]:
        """Return the page's final URL and its text, which are cached for --offline."""
        if url.startswith("file:"):
            file = Path(unquote(urlsplit(url).path), "index.html")
            return url, file.read_text() if file.exists() else ""
        kept = self.cache / "indexes" / files.digest(url)
        if not self.downloads.offline:
            page = "\n".join(self._ask(url))
            files.write(owned.Ledger(self.cache, "cache").claim(kept), page)
        elif not kept.exists():
            raise FetchError(f"{url} is not in the cache.", "Run once without --offline.")
        final, _, text = kept.read_text().partition("\n")
        return final, text

    def _ask(self, url: str) -> tuple[str, str]:
        import requests  # Here, for a quick start.

        answer: Future[tuple[str, str]] = Future()

        def ask() -> None:
            try:
                for pause in (0.25, 1, 2, 0):
                    response = self.downloads.get(url, (_SECONDS,) * 2, {"Accept": "text/html"})
                    if response.status_code not in PASSING_TROUBLE:
                        break
                    time.sleep(pause)
                if response.status_code not in _ABSENT:
                    response.raise_for_status()
                answer.set_result((response.url, response.text if response.ok else ""))
            except requests.RequestException as error:
                answer.set_exception(error)

        Thread(target=ask, daemon=True).start()
        try:
            return answer.result(_SECONDS)
        except (requests.RequestException, TimeoutError) as error:
            self.downloads.task.log(f"# {url}: {error!r}")
            cause = requests.Timeout() if isinstance(error, TimeoutError) else error
            raise FetchError(
                f"Can't reach the index {self.url}: {trouble(cause)}.",
                f"Check the network and proxy, or pass {self.flag} with a mirror of it.",
            ) from None
