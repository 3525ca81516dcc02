"""Read the links on a page of a package index."""

from html.parser import HTMLParser


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = dict(attrs)
        if tag == "a" and (target := found.get("href")) and "data-yanked" not in found:
            self.targets.append(target)


def links(page: str) -> list[str]:
    """Return the target of each link on `page`, except those of yanked files."""
    parser = _Links()
    parser.feed(page)
    return parser.targets
