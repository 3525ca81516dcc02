"""Parse the version of a rocmbuild vLLM wheel, such as 0.22.0+rocm7.2.gfx1151.b0123456789."""

import re
from typing import Literal, Self, cast

from msgspec import Struct

Flavour = Literal["", "stock", "custom"]
_LOCAL = re.compile(r"\+rocm(\d+\.\d+)((?:\.gfx[0-9a-f]+)+)(?:\.(stock|custom))?\.b([0-9a-f]{10})$")


class Label(Struct, frozen=True):
    rocm: str
    archs: tuple[str, ...]
    flavour: Flavour
    """Empty for a release with the built-in patches; custom for a git ref or a folder."""
    digest: str

    def __str__(self) -> str:
        parts = [f"rocm{self.rocm}", *self.archs, self.flavour, f"b{self.digest}"]
        return ".".join(filter(None, parts))

    @classmethod
    def of(cls, version: str) -> Self | None:
        """Return the label in `version`, or None for a wheel that rocmbuild didn't build."""
        if not (match := _LOCAL.search(version)):
            return None
        archs = tuple(match[2].split(".")[1:])
        return cls(match[1], archs, cast(Flavour, match[3] or ""), match[4])
