"""Read the links on a page of a package index."""

from html.parser import HTMLParser


class Page(HTMLParser):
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


def read(page: str) -> Page:
    found = Page()
    found.feed(page)
    return found
