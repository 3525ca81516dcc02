"""A vendor's simple index: which files it has for a project."""

import contextlib
import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from msgspec import Struct
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from rocmbuild import files, network, owned
from rocmbuild.credentials import STARS, storable, without_credentials
from rocmbuild.errors import FetchError
from rocmbuild.network import BadStatus, HttpRequest, RequestFailed
from rocmbuild.packages.download import TAR, Downloads, NotCached, WrongContent
from rocmbuild.packages.pins import Pin, best_wheel, filename_of

# The time for an answer to begin is short, so that a dead index is reported quickly.
_SECONDS = 10
_PAGE_SECONDS = 300
_MOST_BYTES = 64 << 20
# PyTorch's indexes answer 403 for a project that they don't have.
_ABSENT = (403, 404)


class _Page(HTMLParser):
    """`targets` has the target of each link, except those of yanked files."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.asks_for_password = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = dict(attrs)
        if tag == "a" and (target := found.get("href")) and "data-yanked" not in found:
            self.targets.append(target)
        self.asks_for_password |= tag == "input" and (found.get("type") or "").lower() == "password"


class Index(Struct, frozen=True):
    url: str
    downloads: Downloads
    cache: Path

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
        folder, mark, query = without_credentials(self.url).partition("?")
        url = f"{folder}{page}{mark}{query}"
        if url.startswith("file:"):
            file = Path(unquote(urlsplit(url).path), "index.html")
            return _links_in(url, files.read_text(file, "page") if file.exists() else "")
        kept = self.cache / "indexes" / files.digest(storable(url))
        if self.downloads.offline:
            if not kept.exists():
                raise NotCached(url)
            final, _, text = kept.read_bytes().decode(errors="replace").partition("\n")
            return _links_in(final, text)
        final, text = self._ask(url)
        links = _links_in(final, text)
        # A refusal or a portal's page mustn't replace the page that --offline needs.
        if not kept.exists() or any(map(_is_package, links)):
            # A link's query may be a token, and offline no link is followed.
            text = re.sub(r"\?[^\s\"'<>#]+", f"?{STARS}", text)
            text = re.sub(r"(?<=://)[^\s\"'<>/]+@", "", f"{storable(final)}\n{text}")
            files.write(owned.Ledger(self.cache, "cache").claim(kept), text)
        return links

    def _ask(self, url: str) -> tuple[str, str]:
        """Return the page's final URL and its text."""
        network.refuse_login_in_clear(self.url)
        # A page gives the hashes, so only an index that the user named as http may come in clear.
        request = HttpRequest(
            url, _SECONDS, {"Accept": "text/html"}, None, network.is_in_clear(url)
        )
        try:
            final, content = self.downloads.session.read(request, _MOST_BYTES, _PAGE_SECONDS)
        except RequestFailed as error:
            if isinstance(error, BadStatus) and error.status in _ABSENT:
                return url, ""
            raise FetchError(
                f"Can't reach the index {self.url}: {error.cause}.",
                f"{error.fix} Or pass --torch-index with a mirror of the index.",
            ) from None
        return final, content.decode(errors="replace")


def _links_in(url: str, text: str) -> list[str]:
    page, links = _Page(), []
    page.feed(text)
    for target in page.targets:
        with contextlib.suppress(ValueError):  # A link that is no URL.
            links.append(urljoin(url, target))
    if page.asks_for_password and not any(map(_is_package, links)):
        raise WrongContent(url, "a page of an index")
    return links


def _is_package(link: str) -> bool:
    """Return whether `link` leads to a package's file, or to torch's page."""
    name = filename_of(link)
    return name == "torch" or name.endswith(".whl") or bool(TAR.search(name))
